//! Every way in which a verdict can change. docs/architecture.md says who makes each.

use super::{Gpus, Owed, Refusal, RefusedStep, State, Verdict};
use crate::cause::Cause;
use crate::consequence::{Asker, Consequence, OnNodeFault, consequence};
use crate::device_check::DeviceCheck;
use crate::mode::JobMode;

/// Far more than a job has steps starting at once on one node. Each task reads them all.
const REFUSED_STEPS_KEPT: usize = 128;

/// What a job has been given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Granted {
    /// The mode that was asked for, if any.
    pub named: Option<JobMode>,
    /// It was asked for by a step that holds the stage lock.
    pub is_stage: bool,
    pub in_force: Option<JobMode>,
    pub device_check: Option<DeviceCheck>,
    pub notices: Vec<String>,
}

/// The job was refused, or its GPUs were put back, while an answer was on its way.
#[derive(Debug, PartialEq, Eq)]
pub struct Superseded;

impl Owed {
    /// What follows from a problem. `None` if it does not stop the job.
    pub fn after(cause: Cause, asker: Asker, setting: OnNodeFault) -> Option<Owed> {
        match consequence(cause, asker, setting) {
            Consequence::GoOn | Consequence::FailStep => None,
            Consequence::FailJob => Some(Owed::Fail),
            Consequence::Requeue => Some(Owed::Requeue),
            Consequence::Drain => Some(Owed::Drain(cause)),
        }
    }

    /// Whether a prolog has to fail if it cannot tell the controller of this, so that Slurm stops
    /// the job. What a user has typed never drains a node.
    pub fn fails_hook_if_untold(self, setting: OnNodeFault) -> bool {
        match self {
            Owed::Fail => false,
            Owed::Requeue => setting == OnNodeFault::Drain,
            Owed::Drain(_) => true,
        }
    }
}

impl Verdict {
    fn overtake_requests(&mut self) {
        self.status.request = self.status.request.wrapping_add(1);
    }

    fn withdraw_mode(&mut self) {
        self.status.in_force = None;
        self.status.device_check = None;
    }

    /// Whether the answer to this request would still count.
    pub fn awaits(&self, request: u32) -> bool {
        self.status.request == request && self.status.refusal().is_none()
    }

    /// The daemon still has GPUs of an earlier run with this job id, or may have.
    pub fn inherit_holding(&mut self) {
        self.status.daemon_may_hold = true;
    }

    /// The helper has found out which GPUs are the job's.
    pub fn learn_gpus(&mut self, gpus: Gpus) {
        self.gpus = gpus;
    }

    /// The helper is about to ask the daemon. If that may change the mode, no task is told of one
    /// meanwhile.
    pub fn begin_request(&mut self, asked: Option<JobMode>) {
        self.overtake_requests();
        self.status.daemon_may_hold = true;
        if asked.is_some() && asked != self.status.in_force {
            self.withdraw_mode();
        }
    }

    /// The daemon has answered that its ledger has nothing under this job id.
    pub fn nothing_is_held(&mut self, request: u32) {
        if self.awaits(request) {
            self.status.daemon_may_hold = false;
        }
    }

    /// Lets tasks start with the answer to a request.
    pub fn grant(&mut self, request: u32, answer: &Granted) -> Result<(), Superseded> {
        if !self.awaits(request) {
            return Err(Superseded);
        }
        self.status.state = State::Running;
        self.status.is_stage |= answer.is_stage;
        self.status.named = answer.named.or(self.status.named);
        self.status.has_default |= answer.in_force.is_some() && self.status.named.is_none();
        self.status.in_force = answer.in_force;
        self.status.device_check = answer.device_check.clone();
        self.status.notices = answer.notices.clone();
        Ok(())
    }

    /// A step's request was turned down, and the daemon says that the GPUs are as they were
    /// `before` it.
    pub fn keep_mode(&mut self, request: u32, before: &Verdict) {
        if self.awaits(request) && request == before.status.request.wrapping_add(1) {
            self.status.named = before.status.named;
            self.status.is_stage = before.status.is_stage;
            self.status.in_force = before.status.in_force;
            self.status.device_check = before.status.device_check.clone();
        }
    }

    /// Lets a job start that is due no change.
    pub fn run_without_mode(&mut self) {
        if self.status.state == State::Pending && self.status.named.is_none() {
            self.overtake_requests();
            self.status.state = State::Running;
        }
    }

    /// Stops the job. The first cause is kept, since it explains the others, but a drain is never
    /// lost.
    pub fn refuse_job(&mut self, text: &str, owed: Owed) {
        self.overtake_requests();
        self.withdraw_mode();
        let keeps_first = match self.status.owed() {
            None => false,
            Some(first) => first.is_drain() || !owed.is_drain(),
        };
        if !keeps_first {
            self.status.state = State::Refused(Refusal {
                text: text.to_owned(),
                owed: Some(owed),
            });
        }
    }

    /// Stops one step. The job goes on.
    pub fn refuse_step(&mut self, step_id: u32, text: &str) {
        self.overtake_requests();
        let steps = &mut self.status.refused_steps;
        if steps.len() >= REFUSED_STEPS_KEPT {
            steps.remove(0);
        }
        steps.push(RefusedStep {
            step_id,
            text: text.to_owned(),
        });
    }

    /// No step is bound to the mode that steps have named, so the job is again one that named none.
    /// Its GPUs stay as they are.
    pub fn end_stage(&mut self) {
        self.status.named = None;
        self.status.is_stage = false;
    }

    /// A step was given its mode on the wrong GPUs. Its job is again one that is due none.
    pub fn take_back_steps_mode(&mut self, step_id: u32, text: &str) {
        self.end_stage();
        self.withdraw_mode();
        self.refuse_step(step_id, text);
    }

    /// The GPUs are losing their mode. The job goes on, but its later steps are refused if it is due
    /// one.
    pub fn revoke(&mut self, what_happened: &str) {
        let is_due = self.status.is_due_mode() || self.awaits_mode();
        self.overtake_requests();
        self.withdraw_mode();
        if is_due && self.status.refusal().is_none() {
            let text = format!("{what_happened}; submit it again");
            self.status.state = State::Refused(Refusal { text, owed: None });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verdict::Facts;

    const P2P: Option<JobMode> = Some(JobMode::P2p);
    const EXCLUSIVE: Option<JobMode> = Some(JobMode::Exclusive);

    fn answer(in_force: Option<JobMode>) -> Granted {
        Granted {
            in_force,
            ..Granted::default()
        }
    }

    fn with_default() -> Verdict {
        let mut verdict = Verdict::without_prolog(Facts::default(), None);
        verdict.grant(0, &answer(EXCLUSIVE)).unwrap();
        verdict
    }

    #[test]
    fn an_answer_that_a_restore_has_overtaken_does_not_count() {
        for named in [None, P2P] {
            let mut verdict = Verdict::without_prolog(Facts::default(), named);
            verdict.begin_request(P2P);
            let request = verdict.status.request;
            verdict.revoke("put back");
            assert_eq!(verdict.grant(request, &answer(P2P)), Err(Superseded));
            assert_eq!(verdict.status.in_force, None);
        }
    }

    #[test]
    fn a_job_that_loses_its_default_gets_no_more_steps() {
        let mut verdict = with_default();
        verdict.begin_request(P2P);
        verdict.revoke("put back");
        assert_eq!(verdict.status.refusal().unwrap().owed, None);
    }

    #[test]
    fn no_mode_is_told_while_a_step_changes_it() {
        let before = with_default();
        let mut verdict = before.clone();
        verdict.begin_request(P2P);
        let request = verdict.status.request;
        assert_eq!(verdict.status.in_force, None);

        let mut revoked = verdict.clone();
        revoked.revoke("put back");
        revoked.keep_mode(request, &before);
        assert_eq!(revoked.status.in_force, None);

        verdict.keep_mode(request, &before);
        assert_eq!(verdict.status.in_force, EXCLUSIVE);
    }

    #[test]
    fn the_first_refusal_stands_unless_a_drain_follows() {
        let mut verdict = with_default();
        for (text, owed, expected) in [
            ("a", Owed::Requeue, "a"),
            ("b", Owed::Fail, "a"),
            ("c", Owed::Drain(Cause::GpuLost), "c"),
            ("d", Owed::Drain(Cause::GpuHung), "c"),
        ] {
            verdict.refuse_job(text, owed);
            verdict.revoke("put back");
            verdict.run_without_mode();
            assert_eq!(verdict.status.refusal().unwrap().text, expected);
        }
    }

    #[test]
    fn only_the_latest_refused_steps_are_kept() {
        let mut verdict = with_default();
        (0..1000).for_each(|step_id| verdict.refuse_step(step_id, "no"));
        let steps = &verdict.status.refused_steps;
        assert_eq!(
            (steps.len(), steps.last().unwrap().step_id),
            (REFUSED_STEPS_KEPT, 999)
        );
    }
}
