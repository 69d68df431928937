//! A step that is about to start on this node, and what its job's verdict leaves open for it.

use crate::verdict::{Known, Verdict};

/// `SLURM_BATCH_SCRIPT` in slurm.h.
pub const BATCH_STEP_ID: u32 = 0xffff_fffb;
/// `SLURM_EXTERN_CONT` in slurm.h.
pub const EXTERN_STEP_ID: u32 = 0xffff_fffc;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Step {
    pub job_id: u32,
    pub step_id: u32,
    pub uid: u32,
    /// The job's nodes. Only the batch step is sure to be told.
    pub nodes: u32,
    /// For a batch step, the names of those nodes, and of all other components' too.
    pub node_list: String,
    pub has_gpus: bool,
    /// The modes in the step's environment. The user can forge them, so they can only ask for a
    /// mode or stop the step.
    pub job_mode: Option<String>,
    pub step_mode: Option<String>,
    /// Its slurmstepd has the [stage lock](crate::jobs::Jobs::join_stage) for `step_mode`.
    pub holds_stage_lock: bool,
    /// It has been waiting for the prologs of the job's other nodes.
    pub has_waited: bool,
}

/// What a batch step asks the controller before its script starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    /// An earlier run may have left its reason in the job's `AdminComment`.
    EarlierRefusal,
    /// The job has no mode here or no GPU, so the helper first sees whether it may have both elsewhere.
    ModeElsewhere,
    /// The script may start only if no other node has refused the job.
    OtherNodes,
}

fn is_named(value: &str, verdict: &Verdict) -> bool {
    value
        .parse()
        .is_ok_and(|mode| Some(mode) == verdict.status().named)
}

impl Step {
    pub fn is_script(&self) -> bool {
        self.step_id == BATCH_STEP_ID
    }

    pub fn names_mode(&self) -> bool {
        self.job_mode.is_some() || self.step_mode.is_some()
    }

    /// The job's own mode, if its prolog has missed it. That can happen only without
    /// `PrologFlags=Alloc`; elsewhere the variable may be another component's.
    pub fn unmet_job_mode(&self, verdict: &Verdict) -> Option<&str> {
        let value = self.job_mode.as_deref()?;
        let is_met = is_named(value, verdict) && !verdict.status().is_stage;
        (verdict.gpus().without_alloc && !is_met).then_some(value)
    }

    /// The step's own mode, unless it is in force and cannot be taken away under the step.
    pub fn unmet_step_mode(&self, verdict: &Verdict) -> Option<&str> {
        let value = self.step_mode.as_deref()?;
        let will_last = self.holds_stage_lock || !verdict.status().is_stage;
        (!is_named(value, verdict) || !will_last).then_some(value)
    }

    pub fn has_unmet_mode(&self, verdict: &Verdict) -> bool {
        self.unmet_job_mode(verdict).is_some() || self.unmet_step_mode(verdict).is_some()
    }

    /// Whether the verdict lets the job run, in the modes that this step names.
    pub fn is_allowed_by(&self, verdict: &Verdict) -> bool {
        verdict.status().refusal().is_none()
            && !verdict.awaits_mode()
            && !self.has_unmet_mode(verdict)
    }

    /// Slurm tells the prolog of no GPU if it has scheduled the job after a restart of the
    /// controller, and before the node has registered again.
    pub fn has_gpus_unknown_to_prolog(&self, verdict: &Verdict) -> bool {
        let gpus = verdict.gpus();
        self.has_gpus && gpus.positions.is_empty() && gpus.known != Known::NotAtAll
    }

    /// `None` if the controller is not asked.
    pub fn question(&self, verdict: &Verdict) -> Option<Question> {
        let is_due_mode = verdict.status().is_due_mode();
        let is_heterogeneous = verdict.facts().het_leader.is_some();
        // Without PrologFlags=Alloc, the other nodes have had no prolog yet.
        let has_other_nodes = (self.nodes > 1 || is_heterogeneous) && !verdict.gpus().without_alloc;
        let has_gpus = !verdict.gpus().positions.is_empty();
        if !self.is_script() {
            None
        } else if self.has_waited || (has_other_nodes && has_gpus && is_due_mode) {
            Some(Question::OtherNodes)
        } else if is_heterogeneous || (has_other_nodes && (has_gpus || is_due_mode)) {
            Some(Question::ModeElsewhere)
        } else if verdict.facts().restarts > Some(0) && is_due_mode {
            Some(Question::EarlierRefusal)
        } else {
            None
        }
    }

    /// As the plugin passes it to the helper.
    pub fn to_words(&self) -> [String; 10] {
        [
            self.job_id.to_string(),
            self.step_id.to_string(),
            self.uid.to_string(),
            self.nodes.to_string(),
            self.node_list.clone(),
            self.has_gpus.to_string(),
            self.job_mode.clone().unwrap_or_default(),
            self.step_mode.clone().unwrap_or_default(),
            self.holds_stage_lock.to_string(),
            self.has_waited.to_string(),
        ]
    }

    pub fn from_words(words: &[String]) -> Option<Step> {
        let mut words = words.iter();
        Some(Step {
            job_id: words.next()?.parse().ok()?,
            step_id: words.next()?.parse().ok()?,
            uid: words.next()?.parse().ok()?,
            nodes: words.next()?.parse().ok()?,
            node_list: words.next()?.clone(),
            has_gpus: words.next()?.parse().ok()?,
            job_mode: words.next().filter(|word| !word.is_empty()).cloned(),
            step_mode: words.next().filter(|word| !word.is_empty()).cloned(),
            holds_stage_lock: words.next()?.parse().ok()?,
            has_waited: words.next()?.parse().ok()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mode::JobMode;
    use crate::verdict::{Facts, Gpus, Granted, Stop};

    const P2P: Option<JobMode> = Some(JobMode::P2p);

    fn pending(named: Option<JobMode>) -> Verdict {
        Verdict::without_prolog(Facts::default(), named)
    }

    fn running(named: Option<JobMode>, is_stage: bool) -> Verdict {
        let mut verdict = pending(None);
        let answer = Granted {
            named,
            is_stage,
            ..Granted::default()
        };
        verdict.grant(0, &answer).unwrap();
        verdict
    }

    fn without_alloc(mut verdict: Verdict) -> Verdict {
        verdict.learn_gpus(Gpus {
            without_alloc: true,
            ..Gpus::default()
        });
        verdict
    }

    #[test]
    fn a_step_is_allowed_only_in_the_mode_that_was_asked_for() {
        let mut refused = running(P2P, false);
        refused.refuse_job("why", Stop::Fail);
        for (verdict, job_mode, step_mode, is_allowed) in [
            (running(P2P, false), Some("p2p"), None, true),
            (running(P2P, false), None, Some("shared"), true),
            (running(P2P, false), None, Some("exclusive"), false),
            (pending(P2P), None, None, false),
            (refused, None, None, false),
            (pending(None), None, None, true),
            (running(None, false), Some("p2p"), None, true),
            (running(None, false), None, Some("junk"), false),
            (
                without_alloc(running(None, false)),
                Some("p2p"),
                None,
                false,
            ),
            (without_alloc(running(P2P, false)), Some("p2p"), None, true),
            (without_alloc(running(P2P, true)), Some("p2p"), None, false),
        ] {
            let step = Step {
                job_mode: job_mode.map(Into::into),
                step_mode: step_mode.map(Into::into),
                ..Step::default()
            };
            assert_eq!(
                step.is_allowed_by(&verdict),
                is_allowed,
                "{verdict:?} {step:?}"
            );
        }
    }

    #[test]
    fn a_step_joins_a_stage_only_with_its_lock() {
        for holds_stage_lock in [true, false] {
            let step = Step {
                step_mode: Some("p2p".into()),
                holds_stage_lock,
                ..Step::default()
            };
            assert_eq!(step.is_allowed_by(&running(P2P, true)), holds_stage_lock);
        }
    }

    #[test]
    fn most_jobs_cost_no_call() {
        for (named, positions, het_leader, nodes, restarts, expected) in [
            (P2P, "0", None, 1, 0, None),
            (None, "", None, 8, 3, None),
            (P2P, "0", None, 1, 1, Some(Question::EarlierRefusal)),
            (P2P, "0", None, 2, 0, Some(Question::OtherNodes)),
            (P2P, "", None, 2, 0, Some(Question::ModeElsewhere)),
            (P2P, "0", Some(1), 1, 0, Some(Question::OtherNodes)),
            (None, "", Some(1), 1, 0, Some(Question::ModeElsewhere)),
        ] {
            let facts = Facts {
                het_leader,
                restarts: Some(restarts),
                ..Facts::default()
            };
            let script = Step {
                step_id: BATCH_STEP_ID,
                nodes,
                ..Step::default()
            };
            let mut verdict = Verdict::without_prolog(facts, named);
            verdict.learn_gpus(Gpus {
                positions: positions.into(),
                ..Gpus::default()
            });
            assert_eq!(script.question(&verdict), expected);
        }
    }

    #[test]
    fn a_step_reaches_the_helper_whole() {
        let step = Step {
            job_id: 1,
            step_id: 2,
            uid: 3,
            nodes: 4,
            node_list: "n[1-2],n4".into(),
            has_gpus: true,
            job_mode: None,
            step_mode: Some("--junk".into()),
            holds_stage_lock: false,
            has_waited: true,
        };
        assert_eq!(Step::from_words(&step.to_words()), Some(step));
    }
}
