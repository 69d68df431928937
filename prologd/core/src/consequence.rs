//! The one table that says what follows from a problem: a job runs, fails or is requeued, or the
//! node drains.

use gpu_mode_job::plugin_args::OnNodeFault;
use gpu_mode_job::verdict::Stop;

use crate::cause::{Cause, Kind};

/// What is running when a problem is met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    Prolog,
    BatchStep,
    /// Any other step.
    Step,
    Epilog,
    Reconcile,
}

/// `None` if the problem is only told and logged.
pub fn consequence(cause: Cause, caller: Caller, setting: OnNodeFault) -> Option<Stop> {
    let drain = Some(Stop::Drain(cause.to_string()));
    let drain_or = |instead| match setting {
        OnNodeFault::Drain => drain.clone(),
        OnNodeFault::FailJob => instead,
    };
    match (caller, cause.kind()) {
        // Users start steps, so nothing that a step finds may drain the node.
        (Caller::BatchStep | Caller::Step, Kind::RefusedAnywhere) => Some(Stop::Fail),
        (Caller::BatchStep | Caller::Step, _) => Some(Stop::Requeue),
        (_, Kind::FailedRestore) => drain,
        (Caller::Prolog, Kind::RefusedAnywhere) => Some(Stop::Fail),
        (Caller::Prolog, Kind::RefusedHere) => Some(Stop::Requeue),
        (Caller::Prolog, Kind::NoAnswer | Kind::GpuFault) => drain_or(Some(Stop::Requeue)),
        (Caller::Reconcile, Kind::GpuFault) => drain_or(None),
        // `reconcile` sets only a mode that this GPU has taken before, so the GPU has gone bad.
        (Caller::Reconcile, _) if cause == Cause::NotSupported => drain_or(None),
        (Caller::Reconcile, _) if cause == Cause::PrologSkipped => Some(Stop::Requeue),
        // After an epilog, the daemon restores at its next chance.
        (Caller::Reconcile | Caller::Epilog, _) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For a prolog, a step, an epilog and `reconcile`.
    fn row(cause: Cause, setting: OnNodeFault) -> [&'static str; 4] {
        let callers = [
            Caller::Prolog,
            Caller::Step,
            Caller::Epilog,
            Caller::Reconcile,
        ];
        callers.map(|caller| match consequence(cause, caller, setting) {
            None => "-",
            Some(Stop::Fail) => "fail",
            Some(Stop::Requeue) => "requeue",
            Some(Stop::Drain(_)) => "drain",
        })
    }

    #[test]
    fn each_kind_of_cause_has_its_consequences() {
        for (cause, expected) in [
            (Cause::Policy, ["fail", "fail", "-", "-"]),
            (Cause::Forgotten, ["requeue", "requeue", "-", "-"]),
            (Cause::PrologSkipped, ["requeue", "requeue", "-", "requeue"]),
            (Cause::NotSupported, ["requeue", "requeue", "-", "drain"]),
            (Cause::Daemon, ["drain", "requeue", "-", "-"]),
            (Cause::GpuLost, ["drain", "requeue", "-", "drain"]),
            (Cause::Ledger, ["drain", "requeue", "-", "drain"]),
            (Cause::RestoreFailed, ["drain", "requeue", "drain", "drain"]),
        ] {
            assert_eq!(row(cause, OnNodeFault::Drain), expected, "{cause:?}");
        }
    }

    #[test]
    fn nothing_that_a_step_finds_drains() {
        for cause in Cause::all() {
            for caller in [Caller::BatchStep, Caller::Step] {
                let stop = consequence(cause, caller, OnNodeFault::Drain);
                assert!(!stop.unwrap().is_drain(), "{cause:?}");
            }
        }
    }

    #[test]
    fn with_fail_job_only_a_failed_restore_drains() {
        for cause in Cause::all() {
            let drains = row(cause, OnNodeFault::FailJob).contains(&"drain");
            assert_eq!(drains, cause == Cause::RestoreFailed, "{cause:?}");
        }
    }
}
