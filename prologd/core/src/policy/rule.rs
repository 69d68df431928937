//! One `[[rule]]`, and which jobs it applies to.

use std::collections::{BTreeMap, BTreeSet};

use gpu_mode_job::mode::JobMode;
use serde::{Deserialize, Serialize};

use super::facts::{Count, Fact, Holds, RuleFacts};

/// What a job may name where no rule says otherwise.
pub const USUALLY_ALLOWED: [JobMode; 2] = [JobMode::P2p, JobMode::Exclusive];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    /// For each of these facts, the job must have one of the names.
    pub names: BTreeMap<Fact, Vec<String>>,
    pub gpus: Count,
    pub job_gpus: Count,
    pub default: Option<JobMode>,
    pub allow: Vec<JobMode>,
    /// The site's own words for a job that this rule refuses.
    pub message: Option<String>,
}

/// A rule with no keys, which is also what a job gets that no rule applies to.
impl Default for Rule {
    fn default() -> Rule {
        Rule {
            names: BTreeMap::new(),
            gpus: Count::default(),
            job_gpus: Count::default(),
            default: None,
            allow: USUALLY_ALLOWED.to_vec(),
            message: None,
        }
    }
}

impl Rule {
    /// `None` if the rule does not apply. Otherwise it does, unless one of these facts turns out
    /// against it.
    pub(super) fn open_facts(&self, job: &RuleFacts) -> Option<Vec<Fact>> {
        let named = self
            .names
            .iter()
            .map(|(fact, names)| (*fact, job.has_any(*fact, names)));
        let counted = [
            (Fact::Gpus, job.gpus.is_within(self.gpus)),
            (Fact::JobGpus, job.job_gpus.is_within(self.job_gpus)),
        ];
        let mut open = Vec::new();
        for (fact, holds) in named.chain(counted) {
            match holds {
                Holds::Yes => {}
                Holds::No => return None,
                Holds::NotKnown => open.push(fact),
            }
        }
        Some(open)
    }

    pub fn has_condition(&self, fact: Fact) -> bool {
        match fact {
            Fact::Gpus => self.gpus != Count::default(),
            Fact::JobGpus => self.job_gpus != Count::default(),
            _ => self.names.contains_key(&fact),
        }
    }

    /// The GPUs on one node and in all that a job of this rule can have. It has at least one, and
    /// no more on a node than in all.
    fn possible_counts(&self) -> [Count; 2] {
        let on_node = Count {
            min: self.gpus.min.max(1),
            max: self.gpus.max.min(self.job_gpus.max),
        };
        let in_all = Count {
            min: self.job_gpus.min.max(on_node.min),
            max: self.job_gpus.max,
        };
        [on_node, in_all]
    }

    pub fn fits_no_count(&self) -> bool {
        self.possible_counts()
            .iter()
            .any(|count| count.min > count.max)
    }
}

/// The jobs that a rule applies to, in a form that is quick to compare with later rules.
pub struct Coverage {
    names: BTreeMap<Fact, BTreeSet<String>>,
    counts: [Count; 2],
}

impl Coverage {
    pub fn of(rule: &Rule) -> Coverage {
        let as_set =
            |(fact, names): (&Fact, &Vec<String>)| (*fact, names.iter().cloned().collect());
        Coverage {
            names: rule.names.iter().map(as_set).collect(),
            counts: [rule.gpus, rule.job_gpus],
        }
    }

    /// Whether this has every job that `later` applies to.
    pub fn covers(&self, later: &Rule) -> bool {
        let has_counts = later
            .possible_counts()
            .iter()
            .zip(self.counts)
            .all(|(theirs, ours)| theirs.is_within(ours) == Holds::Yes);
        has_counts
            && self
                .names
                .iter()
                .all(|(fact, ours)| has_names(*fact, ours, later))
    }
}

fn has_names(fact: Fact, ours: &BTreeSet<String>, later: &Rule) -> bool {
    let has_all_of = |fact| {
        later
            .names
            .get(&fact)
            .is_some_and(|theirs| theirs.iter().all(|name| ours.contains(name)))
    };
    has_all_of(fact) || (fact == Fact::AccountTree && has_all_of(Fact::Account))
}
