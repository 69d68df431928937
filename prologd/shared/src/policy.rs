//! The site's rules: which mode a job gets by default, and which it may ask for.

use serde::{Deserialize, Serialize};

use crate::by_name;
use crate::owner::Job;
use crate::problem::Problem;
use crate::util::join;
use gpu_mode_common::cause::Cause;
use gpu_mode_common::mode::JobMode;

/// What a job may name where no rule says otherwise.
pub const USUALLY_ALLOWED: [JobMode; 2] = [JobMode::P2p, JobMode::Exclusive];

/// Who chose a mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Option,
    Step,
    Rule,
    Baseline,
    Admin,
}

impl Source {
    /// Whether somebody asked for the mode, as opposed to getting a default.
    pub fn is_named(self) -> bool {
        !matches!(self, Source::Rule | Source::Baseline)
    }
}

/// A mode, and who chose it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    #[serde(with = "by_name")]
    pub mode: JobMode,
    pub source: Source,
}

/// One `[[rule]]`. A condition that is `None` always holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub partition: Option<Vec<String>>,
    pub account: Option<Vec<String>>,
    pub user: Option<Vec<String>>,
    pub group: Option<Vec<String>>,
    pub min_gpus: u32,
    pub max_gpus: u32,
    pub default: Option<JobMode>,
    pub allow: Vec<JobMode>,
}

/// What the rules look at. It all comes from the controller or the node's name service, and none
/// from the user.
pub struct JobFacts<'a> {
    pub job: &'a Job,
    /// Names and numbers.
    pub groups: &'a [String],
    pub gpus: usize,
}

impl Rule {
    fn applies(&self, facts: &JobFacts<'_>) -> bool {
        let any = |list: &Option<Vec<String>>, test: &dyn Fn(&String) -> bool| {
            list.as_ref().is_none_or(|names| names.iter().any(test))
        };
        any(&self.partition, &|name| *name == facts.job.partition)
            && any(&self.account, &|name| {
                name.eq_ignore_ascii_case(&facts.job.account)
            })
            && any(&self.user, &|name| {
                *name == facts.job.user || *name == facts.job.uid.to_string()
            })
            && any(&self.group, &|name| facts.groups.contains(name))
            && (self.min_gpus as usize..=self.max_gpus as usize).contains(&facts.gpus)
    }

    /// Whether this rule applies to every job that `later` applies to.
    pub fn covers(&self, later: &Rule) -> bool {
        let wider = |ours: &Option<Vec<String>>, theirs: &Option<Vec<String>>| match (ours, theirs)
        {
            (None, _) => true,
            (Some(ours), Some(theirs)) => theirs.iter().all(|name| ours.contains(name)),
            (Some(_), None) => false,
        };
        wider(&self.partition, &later.partition)
            && wider(&self.account, &later.account)
            && wider(&self.user, &later.user)
            && wider(&self.group, &later.group)
            && self.min_gpus <= later.min_gpus.max(1)
            && self.max_gpus >= later.max_gpus
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// `None` is `keep`.
    pub baseline: Option<JobMode>,
    pub rules: Vec<Rule>,
}

impl Policy {
    pub fn has_default(&self) -> bool {
        self.baseline.is_some() || self.rules.iter().any(|rule| rule.default.is_some())
    }

    pub fn needs_groups(&self) -> bool {
        self.rules.iter().any(|rule| rule.group.is_some())
    }

    /// The mode that the job gets, if any. Only a job that `asked` can be refused.
    pub fn decide(
        &self,
        facts: &JobFacts<'_>,
        asked: Option<Grant>,
    ) -> Result<Option<Grant>, Problem> {
        let rule = self.rules.iter().find(|rule| rule.applies(facts));
        let Some(asked) = asked else {
            let by_rule = rule.and_then(|rule| rule.default).map(|mode| Grant {
                mode,
                source: Source::Rule,
            });
            return Ok(by_rule.or(self.baseline.map(|mode| Grant {
                mode,
                source: Source::Baseline,
            })));
        };
        let advice = match rule.map_or(&USUALLY_ALLOWED[..], |rule| &rule.allow) {
            allowed if allowed.contains(&asked.mode) => return Ok(Some(asked)),
            [] => "none; drop --gpu-mode".to_owned(),
            allowed => join(allowed, ", "),
        };
        Err(Problem::new(
            Cause::Policy,
            format!("the site does not allow {} for this job", asked.mode),
        )
        .advise(format!("allowed here: {advice}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    const SITE: &str = r#"
        baseline = "exclusive"
        [[rule]]
        group = "ops"
        user = [1000, "bob"]
        allow = "prohibited"
        [[rule]]
        partition = "teach"
        allow = []
        [[rule]]
        account = "Chem"
        min_gpus = 2
        max_gpus = 4
        default = "p2p"
    "#;

    fn decide(
        partition: &str,
        groups: &[&str],
        gpus: usize,
        asked: Option<JobMode>,
    ) -> Result<(JobMode, Source), String> {
        let job = Job {
            uid: 1000,
            account: "chem".into(),
            partition: partition.into(),
            ..Job::default()
        };
        let groups: Vec<String> = groups.iter().map(|name| (*name).into()).collect();
        let asked = asked.map(|mode| Grant {
            mode,
            source: Source::Option,
        });
        let policy = Config::parse(SITE.as_bytes()).unwrap().policy;
        let decision = policy.decide(
            &JobFacts {
                job: &job,
                groups: &groups,
                gpus,
            },
            asked,
        );
        decision
            .map(|grant| grant.map(|grant| (grant.mode, grant.source)).unwrap())
            .map_err(|problem| problem.to_string())
    }

    #[test]
    fn the_first_rule_that_holds_gives_the_default_and_the_baseline_the_rest() {
        assert_eq!(
            decide("gpu", &[], 2, None),
            Ok((JobMode::P2p, Source::Rule))
        );
        assert_eq!(
            decide("gpu", &[], 4, None),
            Ok((JobMode::P2p, Source::Rule))
        );
        for (partition, gpus) in [("gpu", 1), ("gpu", 5), ("teach", 2)] {
            assert_eq!(
                decide(partition, &[], gpus, None),
                Ok((JobMode::Exclusive, Source::Baseline))
            );
        }
    }

    #[test]
    fn prohibited_needs_a_rule_and_a_refusal_lists_what_is_allowed() {
        assert_eq!(
            decide("gpu", &["ops"], 1, Some(JobMode::Prohibited)),
            Ok((JobMode::Prohibited, Source::Option))
        );
        assert!(
            decide("gpu", &[], 1, Some(JobMode::Prohibited))
                .unwrap_err()
                .ends_with("here: p2p, exclusive")
        );
        assert!(
            decide("teach", &[], 1, Some(JobMode::P2p))
                .unwrap_err()
                .ends_with("none; drop --gpu-mode")
        );
    }
}
