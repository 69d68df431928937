//! The site's rules: which mode a job gets by default, and which it may ask for.

mod facts;
mod rule;

use std::collections::BTreeSet;

use gpu_mode_job::mode::JobMode;
use serde::{Deserialize, Serialize};

use crate::cause::Cause;
use crate::problem::Problem;
use crate::util::join;

pub use facts::{Count, Fact, RuleFacts};
pub use rule::{Coverage, Rule, USUALLY_ALLOWED};

/// Who chose a mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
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
    pub mode: JobMode,
    pub source: Source,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// `None` is `keep`.
    pub baseline: Option<JobMode>,
    pub rules: Vec<Rule>,
}

/// A rule that may be the first to apply to a job.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// Counted from 1. `None` stands for no rule at all.
    pub number: Option<u32>,
    /// What would have to be known to be sure of it.
    pub open_facts: Vec<Fact>,
    /// What it gives a job that names no mode.
    pub default: Option<Grant>,
    pub allow: Vec<JobMode>,
    pub message: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    Give(Option<Grant>),
    Refuse(Problem),
    /// The rules that may apply do not agree.
    DependsOn(BTreeSet<Fact>),
}

impl Decision {
    /// It makes no difference to a job whether a rule or the baseline gives it a mode.
    fn agrees_with(&self, other: &Decision) -> bool {
        match (self, other) {
            (Decision::Give(Some(one)), Decision::Give(Some(other))) => one.mode == other.mode,
            _ => self == other,
        }
    }
}

impl Candidate {
    fn decide(&self, asked: Option<Grant>) -> Decision {
        match asked {
            None => Decision::Give(self.default),
            Some(grant) if self.allow.contains(&grant.mode) => Decision::Give(asked),
            Some(grant) => Decision::Refuse(self.refusal(grant.mode)),
        }
    }

    fn refusal(&self, mode: JobMode) -> Problem {
        let by_rule = self
            .number
            .map(|number| format!(" (rule {number})"))
            .unwrap_or_default();
        let why = self
            .message
            .as_ref()
            .map(|message| format!(": {message}"))
            .unwrap_or_default();
        let allowed = match &self.allow[..] {
            [] => "none; drop --gpu-mode".to_owned(),
            modes => join(modes, ", "),
        };
        let problem = Problem::new(
            Cause::Policy,
            format!("the site does not allow {mode} for this job{by_rule}{why}"),
        );
        Problem {
            rule: self.number,
            ..problem.advise(format!("allowed here: {allowed}"))
        }
    }
}

impl Policy {
    pub fn has_default(&self) -> bool {
        self.baseline.is_some() || self.rules.iter().any(|rule| rule.default.is_some())
    }

    pub fn may_allow(&self, mode: JobMode) -> bool {
        USUALLY_ALLOWED.contains(&mode) || self.rules.iter().any(|rule| rule.allow.contains(&mode))
    }

    pub fn has_condition(&self, fact: Fact) -> bool {
        self.rules.iter().any(|rule| rule.has_condition(fact))
    }

    fn candidate(&self, number: Option<u32>, rule: &Rule, open_facts: Vec<Fact>) -> Candidate {
        let grant = |source| move |mode| Grant { mode, source };
        let default = rule
            .default
            .map(grant(Source::Rule))
            .or(self.baseline.map(grant(Source::Baseline)));
        Candidate {
            number,
            open_facts,
            default,
            allow: rule.allow.clone(),
            message: rule.message.clone(),
        }
    }

    /// In the file's order. The last applies if none of the others does, and with all facts known
    /// it is the only one.
    pub fn candidates(&self, job: &RuleFacts) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for (number, rule) in (1..).zip(&self.rules) {
            let Some(open_facts) = rule.open_facts(job) else {
                continue;
            };
            let is_sure = open_facts.is_empty();
            candidates.push(self.candidate(Some(number), rule, open_facts));
            if is_sure {
                return candidates;
            }
        }
        candidates.push(self.candidate(None, &Rule::default(), Vec::new()));
        candidates
    }

    /// Only a job that `asked` can be refused. A fact that is not known never decides for the job.
    pub fn decide(&self, job: &RuleFacts, asked: Option<Grant>) -> Decision {
        let candidates = self.candidates(job);
        let mut decisions = candidates
            .iter()
            .rev()
            .map(|candidate| candidate.decide(asked));
        let agreed = decisions
            .next()
            .filter(|last| decisions.all(|other| other.agrees_with(last)));
        agreed.unwrap_or_else(|| {
            Decision::DependsOn(
                candidates
                    .into_iter()
                    .flat_map(|it| it.open_facts)
                    .collect(),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use gpu_mode_job::mode::JobMode::{Exclusive, P2p, Prohibited};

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
        partition = "lab"
        account_tree = "Science"
        qos = "long"
        default = "exclusive"
        allow = "exclusive"
        [[rule]]
        account = "Chem"
        min_job_gpus = 2
        max_gpus = 4
        default = "p2p"
    "#;

    fn job(partition: &str, group: &str, gpus: u32) -> RuleFacts {
        let mut job = RuleFacts::default();
        job.add_all(Fact::Partition, &[partition]);
        job.add_all(Fact::User, &["1000"]);
        job.add_all(Fact::Group, &[group]);
        job.add_account("chem");
        (job.gpus, job.job_gpus) = (Count::exactly(gpus), Count::at_least(gpus));
        job
    }

    fn with(mut job: RuleFacts, fact: Fact, names: &[&str]) -> RuleFacts {
        job.add_all(fact, names);
        job
    }

    fn decide(job: &RuleFacts, asked: Option<JobMode>) -> String {
        let asked = asked.map(|mode| Grant {
            mode,
            source: Source::Option,
        });
        match Config::parse(SITE.as_bytes())
            .unwrap()
            .policy
            .decide(job, asked)
        {
            Decision::Give(grant) => {
                format!("{} by {:?}", grant.unwrap().mode, grant.unwrap().source)
            }
            Decision::Refuse(problem) => problem.to_string(),
            Decision::DependsOn(facts) => format!("{facts:?}"),
        }
    }

    #[test]
    fn the_first_rule_that_holds_gives_the_default_and_the_baseline_the_rest() {
        for (job, expected) in [
            (job("gpu", "", 2), "p2p by Rule"),
            (job("gpu", "", 4), "p2p by Rule"),
            (job("gpu", "", 5), "exclusive by Baseline"),
            (job("teach", "", 2), "exclusive by Baseline"),
        ] {
            assert_eq!(decide(&job, None), expected, "{job:?}");
        }
    }

    #[test]
    fn prohibited_needs_a_rule_and_a_refusal_names_the_rule_and_what_is_allowed() {
        assert_eq!(
            decide(&job("gpu", "ops", 1), Some(Prohibited)),
            "prohibited by Option"
        );
        assert!(
            decide(&job("gpu", "", 5), Some(Prohibited))
                .ends_with("this job; allowed here: p2p, exclusive")
        );
        assert!(
            decide(&job("teach", "", 1), Some(P2p))
                .ends_with("(rule 2); allowed here: none; drop --gpu-mode")
        );
    }

    #[test]
    fn a_fact_is_needed_only_where_the_rules_that_may_apply_disagree() {
        let lab = || job("lab", "", 2);
        let below_science = || with(lab(), Fact::AccountTree, &["science", "root"]);
        for (job, asked, expected) in [
            (job("gpu", "", 1), None, "{JobGpus}"),
            (job("gpu", "", 1), Some(P2p), "p2p by Option"),
            (lab(), Some(Exclusive), "exclusive by Option"),
            (job("lab", "", 5), None, "exclusive by Baseline"),
            (lab(), Some(P2p), "{AccountTree, Qos}"),
            (below_science(), Some(P2p), "{Qos}"),
            (
                with(below_science(), Fact::Qos, &["short"]),
                Some(P2p),
                "p2p by Option",
            ),
            (
                with(below_science(), Fact::Qos, &["LONG"]),
                Some(P2p),
                "(rule 3); allowed here: exclusive",
            ),
            (
                with(lab(), Fact::AccountTree, &["root"]),
                Some(P2p),
                "p2p by Option",
            ),
        ] {
            let decision = decide(&job, asked);
            assert!(
                decision.ends_with(expected),
                "{job:?} {asked:?}: {decision}"
            );
        }
    }
}
