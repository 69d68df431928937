//! The one table that says what follows from a problem: a job runs, fails or is requeued, or the
//! node drains.

use crate::cause::{Cause, Kind};

/// Who met the problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Asker {
    /// The prolog of a job that is due a change, or may be.
    Job,
    /// A task or `reconcile`, which finds that the prolog has not given such a job its mode.
    JobAfterProlog,
    /// A step that names a mode. It runs inside the job, where the user can stop or starve it.
    Step,
    Epilog,
    Reconcile,
}

/// The site's setting `on_node_fault`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnNodeFault {
    #[default]
    Drain,
    FailJob,
}

impl OnNodeFault {
    pub fn name(self) -> &'static str {
        match self {
            OnNodeFault::Drain => "drain",
            OnNodeFault::FailJob => "fail-job",
        }
    }

    pub fn named(name: &str) -> Option<OnNodeFault> {
        let all = [OnNodeFault::Drain, OnNodeFault::FailJob];
        all.into_iter().find(|setting| setting.name() == name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Consequence {
    /// The problem is told and logged, and nothing is stopped.
    GoOn,
    FailStep,
    FailJob,
    /// A batch job is requeued without this node if that is possible. Otherwise the job fails.
    Requeue,
    Drain,
}

pub fn consequence(cause: Cause, asker: Asker, setting: OnNodeFault) -> Consequence {
    let drain_or = |instead| match setting {
        OnNodeFault::Drain => Consequence::Drain,
        OnNodeFault::FailJob => instead,
    };
    match (asker, cause.kind()) {
        (Asker::Step, _) => Consequence::FailStep,
        (Asker::JobAfterProlog, Kind::JobsRefusal) => Consequence::FailJob,
        (Asker::JobAfterProlog, _) => Consequence::Requeue,
        (_, Kind::FailedRestore) => Consequence::Drain,

        (Asker::Job, Kind::JobsRefusal) => Consequence::FailJob,
        (Asker::Job, Kind::NodesRefusal) => Consequence::Requeue,
        (Asker::Job, Kind::NoAnswer | Kind::GpuFault) => drain_or(Consequence::Requeue),

        (Asker::Reconcile, Kind::GpuFault) => drain_or(Consequence::GoOn),
        // `reconcile` sets only a mode that this GPU has taken before.
        (Asker::Reconcile, _) if cause == Cause::NotSupported => drain_or(Consequence::GoOn),

        // After an epilog, the daemon restores at its next chance.
        (Asker::Reconcile | Asker::Epilog, _) => Consequence::GoOn,
    }
}

#[cfg(test)]
mod tests {
    use super::Consequence::{Drain, FailJob, FailStep, GoOn, Requeue};
    use super::*;

    const ASKERS: [Asker; 4] = [Asker::Job, Asker::Step, Asker::Epilog, Asker::Reconcile];

    fn row(cause: Cause, setting: OnNodeFault) -> [Consequence; 4] {
        ASKERS.map(|asker| consequence(cause, asker, setting))
    }

    #[test]
    fn each_kind_of_cause_has_its_consequences() {
        for (cause, expected) in [
            (Cause::Policy, [FailJob, FailStep, GoOn, GoOn]),
            (Cause::Forgotten, [Requeue, FailStep, GoOn, GoOn]),
            (Cause::Internal, [Requeue, FailStep, GoOn, GoOn]),
            (Cause::NotSupported, [Requeue, FailStep, GoOn, Drain]),
            (Cause::Daemon, [Drain, FailStep, GoOn, GoOn]),
            (Cause::GpuLost, [Drain, FailStep, GoOn, Drain]),
            (Cause::Ledger, [Drain, FailStep, GoOn, Drain]),
            (Cause::RestoreFailed, [Drain, FailStep, Drain, Drain]),
        ] {
            assert_eq!(row(cause, OnNodeFault::Drain), expected, "{cause:?}");
        }
    }

    #[test]
    fn nothing_that_a_task_finds_drains() {
        for cause in Cause::ALL {
            let after_prolog = consequence(cause, Asker::JobAfterProlog, OnNodeFault::Drain);
            assert!([FailJob, Requeue].contains(&after_prolog), "{cause:?}");
            assert_eq!(
                consequence(cause, Asker::Step, OnNodeFault::Drain),
                FailStep
            );
        }
    }

    #[test]
    fn with_fail_job_only_a_failed_restore_drains() {
        for cause in Cause::ALL {
            let drains = row(cause, OnNodeFault::FailJob).contains(&Drain);
            assert_eq!(drains, cause == Cause::RestoreFailed, "{cause:?}");
        }
    }
}
