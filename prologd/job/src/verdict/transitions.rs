//! Every way in which a verdict can change.

use super::{Gpus, Refusal, State, Stop, Verdict};
use crate::device_check::DeviceCheck;
use crate::mode::JobMode;

/// What a job has been given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Granted {
    /// The mode that was asked for, if any.
    pub named: Option<JobMode>,
    /// The mode that the job then has is a step's, which a later step may replace.
    pub is_stage: bool,
    pub in_force: Option<JobMode>,
    pub device_check: Option<DeviceCheck>,
    pub notices: Vec<String>,
}

/// The job was refused, or its GPUs were put back, while an answer was on its way.
#[derive(Debug, PartialEq, Eq)]
pub struct Superseded;

impl Verdict {
    /// From here on, neither a request that is under way nor its answer counts.
    pub fn overtake_requests(&mut self) {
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
        self.status.is_stage = answer.is_stage;
        self.status.named = answer.named.or(self.status.named);
        self.status.has_default |= answer.in_force.is_some() && self.status.named.is_none();
        self.status.in_force = answer.in_force;
        self.status.device_check = answer.device_check.clone();
        self.status.notices = answer.notices.clone();
        Ok(())
    }

    /// A step's request was turned down, and the daemon says that the GPUs are as they were
    /// `before` it.
    pub fn keep_mode(&mut self, before: &Verdict) {
        if self.awaits(before.status.request.wrapping_add(1)) {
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
    pub fn refuse_job(&mut self, text: &str, stop: Stop) {
        self.overtake_requests();
        self.withdraw_mode();
        let keeps_first = match self.status.stop() {
            None => false,
            Some(first) => first.is_drain() || !stop.is_drain(),
        };
        if !keeps_first {
            self.status.state = State::Refused(Refusal {
                text: text.to_owned(),
                stop: Some(stop),
            });
        }
    }

    /// No step is bound to the mode that steps have named, so the job is again one that named none.
    /// Its GPUs stay as they are.
    pub fn end_stage(&mut self) {
        self.status.named = None;
        self.status.is_stage = false;
    }

    /// A step was given its mode on the wrong GPUs. Its job is again one that is due none.
    pub fn take_back_steps_mode(&mut self) {
        self.end_stage();
        self.withdraw_mode();
        self.overtake_requests();
    }

    /// The GPUs are losing their mode. The job goes on, but its later steps are refused if it is due
    /// one.
    pub fn revoke(&mut self, what_happened: &str) {
        let is_due = self.status.is_due_mode() || self.awaits_mode();
        self.overtake_requests();
        self.withdraw_mode();
        if is_due && self.status.refusal().is_none() {
            let text = format!("{what_happened}; submit it again");
            self.status.state = State::Refused(Refusal { text, stop: None });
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
        assert_eq!(verdict.status.refusal().unwrap().stop, None);
    }

    #[test]
    fn no_mode_is_told_while_a_step_changes_it() {
        let before = with_default();
        let mut verdict = before.clone();
        verdict.begin_request(P2P);
        assert_eq!(verdict.status.in_force, None);

        let mut revoked = verdict.clone();
        revoked.revoke("put back");
        revoked.keep_mode(&before);
        assert_eq!(revoked.status.in_force, None);

        verdict.keep_mode(&before);
        assert_eq!(verdict.status.in_force, EXCLUSIVE);
    }

    #[test]
    fn the_first_refusal_stands_unless_a_drain_follows() {
        let mut verdict = with_default();
        for (text, stop, expected) in [
            ("a", Stop::Requeue, "a"),
            ("b", Stop::Fail, "a"),
            ("c", Stop::Drain("gpu_lost".into()), "c"),
            ("d", Stop::Drain("gpu_hung".into()), "c"),
        ] {
            verdict.refuse_job(text, stop);
            verdict.revoke("put back");
            verdict.run_without_mode();
            assert_eq!(verdict.status.refusal().unwrap().text, expected);
        }
    }
}
