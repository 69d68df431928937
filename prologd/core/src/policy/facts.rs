//! What the rules look at. It all comes from the controller or the node's name service, and none
//! from the user. Any of it may be known only in part.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::{EnumIter, IntoEnumIterator, IntoStaticStr};

use crate::groups::Groups;

/// What one condition of a rule is about.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    EnumIter,
    IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Fact {
    Partition,
    Account,
    /// The job's account and all above it.
    AccountTree,
    Qos,
    User,
    Group,
    /// On one node.
    Gpus,
    JobGpus,
}

impl Fact {
    /// Those that a rule gives as lists of names.
    pub fn named() -> impl Iterator<Item = Fact> {
        Fact::iter().filter(|fact| !matches!(fact, Fact::Gpus | Fact::JobGpus))
    }

    /// Its key in a rule. A count has `min_` or `max_` before this.
    pub fn key(self) -> &'static str {
        self.into()
    }

    pub fn in_words(self) -> &'static str {
        match self {
            Fact::AccountTree => "parent accounts",
            Fact::Qos => "QOS",
            Fact::Group => "groups",
            Fact::Gpus => "GPUs on one node",
            Fact::JobGpus => "GPUs on all nodes",
            _ => self.key(),
        }
    }

    /// Slurm keeps accounts and QOS in lower case, however they were typed.
    pub fn normalise(self, name: &str) -> String {
        match self {
            Fact::Account | Fact::AccountTree | Fact::Qos => name.to_ascii_lowercase(),
            _ => name.to_owned(),
        }
    }
}

/// Whether a condition holds for a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holds {
    Yes,
    No,
    NotKnown,
}

/// A number of GPUs, with both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Count {
    pub min: u32,
    pub max: u32,
}

impl Default for Count {
    fn default() -> Count {
        Count::at_least(0)
    }
}

impl Count {
    pub fn exactly(number: u32) -> Count {
        Count {
            min: number,
            max: number,
        }
    }

    pub fn at_least(min: u32) -> Count {
        Count { min, max: u32::MAX }
    }

    pub(super) fn is_within(self, wanted: Count) -> Holds {
        if wanted.min <= self.min && self.max <= wanted.max {
            Holds::Yes
        } else if self.max < wanted.min || wanted.max < self.min {
            Holds::No
        } else {
            Holds::NotKnown
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Names {
    known: Vec<String>,
    are_all: bool,
}

/// By default, nothing is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RuleFacts {
    names: BTreeMap<Fact, Names>,
    pub gpus: Count,
    pub job_gpus: Count,
}

impl RuleFacts {
    /// The job has these names, and may have more.
    pub fn add_some(&mut self, fact: Fact, names: &[impl AsRef<str>]) {
        let known = &mut self.names.entry(fact).or_default().known;
        known.extend(names.iter().map(|name| fact.normalise(name.as_ref())));
    }

    /// The job has these names, and no others than those that were added before.
    pub fn add_all(&mut self, fact: Fact, names: &[impl AsRef<str>]) {
        self.add_some(fact, names);
        self.names.entry(fact).or_default().are_all = true;
    }

    pub fn add_groups(&mut self, groups: &Groups) {
        if groups.are_all {
            self.add_all(Fact::Group, &groups.known);
        } else {
            self.add_some(Fact::Group, &groups.known);
        }
    }

    /// An empty name is a job with no account, which is in no tree.
    pub fn add_account(&mut self, account: &str) {
        self.add_all(Fact::Account, &[account]);
        match account {
            "" => self.add_all(Fact::AccountTree, &[account]),
            _ => self.add_some(Fact::AccountTree, &[account]),
        }
    }

    pub(super) fn has_any(&self, fact: Fact, wanted: &[String]) -> Holds {
        match self.names.get(&fact) {
            Some(names) if wanted.iter().any(|name| names.known.contains(name)) => Holds::Yes,
            Some(names) if names.are_all => Holds::No,
            Some(_) | None => Holds::NotKnown,
        }
    }
}
