//! Has Slurm stop a refused job.
//!
//! A failing prolog would drain the node, so a refusal goes through the controller instead. The
//! refusing node writes the reason into the job's `AdminComment`. A job of `salloc` or `srun` is
//! then cancelled. A batch job is requeued, or its batch step reads the reason and fails with it.
//! All of that goes by what the controller shows, so it can be repeated at any time.

use std::io;
use std::time::Duration;

use gpu_mode_core::consequence::Caller;
use gpu_mode_core::hostlist;
use gpu_mode_job::text::message;
use gpu_mode_job::verdict::{Facts, Stop};

use crate::controller::admin_comment::OurLine;
use crate::controller::commands::{self, Commands, output, persist};
use crate::controller::listing::{Listing, Prologs, QueuedJob};
use crate::controller::squeue;

const MAX_REQUEUES: u32 = 2;
/// For a notice to reach a running script's output before the cancel does.
const BEFORE_CANCEL: Duration = Duration::from_millis(500);

/// A job that this node has refused.
pub struct RefusedJob<'a> {
    pub facts: &'a Facts,
    /// Why, and what to do.
    pub reason: &'a str,
    pub stop: &'a Stop,
    pub caller: Caller,
    /// Without `PrologFlags=Alloc`, it is a step's launch that starts a prolog.
    pub has_alloc: bool,
    /// Its batch step waits for all prologs and reads our comment, unless the job can be due no mode.
    pub script_waits: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// This run of the job has ended.
    Nothing,
    /// A step is about to fail with the reason, and the job with it.
    LeaveToStep,
    /// The prolog is about to fail, on which Slurm holds or cancels the job.
    LeaveToSlurm,
    Requeue,
    Cancel,
}

/// How many times we have requeued the job, up to and including this run. `None` if this run is not
/// to be requeued.
fn requeue_number(job: &QueuedJob) -> Option<u32> {
    match &job.comment.ours {
        // Another node, or an earlier attempt, has decided for this run.
        Some(line) if line.run == job.run => Some(line.requeue).filter(|number| *number > 0),
        Some(line) => Some(line.requeue.saturating_add(1)).filter(|number| *number <= MAX_REQUEUES),
        None => Some(1),
    }
}

/// Adds a node to a pending job's `ExcNodeList`. Slurm then judges whether the job can run elsewhere,
/// and holds it if not.
fn exclude(slurm: &dyn Commands, job: &QueuedJob, node: &str) -> io::Result<()> {
    // Slurm 22.05 has no name for this field, so the job's listing cannot have it.
    let rows = squeue::rows(slurm, ["%A", "%x"], job.id)?;
    let row = rows.iter().find(|[id, _]| *id == job.id.to_string());
    match row.map_or("", |[_, excluded]| excluded) {
        "" => job.update(slurm, "ExcNodeList", node),
        nodes if hostlist::contains(nodes, node) == Some(true) => Ok(()),
        others => job.update(slurm, "ExcNodeList", &format!("{others},{node}")),
    }
}

impl RefusedJob<'_> {
    fn message(&self) -> String {
        message(&self.facts.node, self.reason)
    }

    /// Whether the controller shows this very run as running. While this node was down, Slurm may
    /// have started another.
    fn is_running(&self, job: &QueuedJob) -> bool {
        job.is_running
            && self
                .facts
                .restarts
                .is_none_or(|restarts| restarts == job.run - 1)
    }

    /// Whether no line of a batch script has run, and the batch step is sure to learn of the refusal
    /// first.
    fn script_is_still_to_come(&self, listing: &Listing) -> bool {
        let Some(batch_host) = &listing.leader.batch_host else {
            return false;
        };
        let reads_this_verdict =
            *batch_host == self.facts.node && listing.own.id == listing.leader.id;
        let will_read_comment = |least| listing.own.prologs >= least && self.script_waits;
        match self.caller {
            Caller::BatchStep => true,
            Caller::Prolog => reads_this_verdict || will_read_comment(Prologs::NotShown),
            Caller::Step | Caller::Epilog | Caller::Reconcile => {
                will_read_comment(Prologs::Running)
            }
        }
    }

    /// Whether a step is being launched for a job of `salloc` or `srun` that has only this node.
    /// Cancelling that job would kill the command of `salloc`, which would then exit with 0.
    fn is_one_failing_step(&self, job: &QueuedJob) -> bool {
        let is_launching =
            self.caller == Caller::Step || (self.caller == Caller::Prolog && !self.has_alloc);
        let is_heterogeneous = job.address.contains('+');
        is_launching && job.batch_host.is_none() && job.nodes == 1 && !is_heterogeneous
    }

    /// A heterogeneous job is requeued as a whole, and each component has an `ExcNodeList` of its own.
    fn can_move(&self, job: &QueuedJob) -> bool {
        let needs_this_node =
            hostlist::contains(&job.required_nodes, &self.facts.node) == Some(true);
        job.may_be_requeued && self.facts.het_leader.is_none() && !needs_this_node
    }

    fn decide(&self, listing: &Listing) -> Action {
        let job = &listing.own;
        if !self.is_running(job) {
            Action::Nothing
        } else if self.stop.is_drain() && self.caller == Caller::Prolog {
            Action::LeaveToSlurm
        } else if self.is_one_failing_step(job) {
            Action::LeaveToStep
        } else if !self.script_is_still_to_come(listing) {
            Action::Cancel
        } else if *self.stop == Stop::Requeue && self.can_move(job) && requeue_number(job).is_some()
        {
            Action::Requeue
        } else {
            Action::LeaveToStep
        }
    }

    /// Writes our line, unless this run has one: the first node's reason stands.
    fn comment(
        &self,
        slurm: &dyn Commands,
        job: &QueuedJob,
        requeue: Option<u32>,
    ) -> io::Result<()> {
        if job.comment.line_of(job.run).is_some() {
            return Ok(());
        }
        let line = OurLine {
            message: self.message(),
            run: job.run,
            requeue: requeue.unwrap_or(0),
        };
        job.update(slurm, "AdminComment", &job.comment.with(&line))
    }

    /// Prints the reason on the job's terminal or in its output, if anything of the job is listening
    /// yet.
    fn notify(&self, slurm: &dyn Commands, job: &QueuedJob) {
        let _ = slurm.run(
            "scontrol",
            &["notify", &job.id.to_string(), &self.message()],
        );
    }

    fn cancel(&self, slurm: &dyn Commands, job: &QueuedJob) -> io::Result<()> {
        // A comment that cannot be written must not keep the job running.
        let _ = self.comment(slurm, job, None);
        self.notify(slurm, job);
        if job.batch_host.is_some() {
            let _ = slurm.pause(BEFORE_CANCEL);
        }
        // All of a heterogeneous job, but one element of an array.
        let whole_job = job.address.split('+').next().unwrap_or_default();
        output(slurm, "scancel", &[whole_job]).map(drop)
    }

    fn attempt(&self, slurm: &dyn Commands) -> io::Result<Action> {
        let listing = Listing::fetch(slurm, self.facts)?;
        let (job, action) = (&listing.leader, self.decide(&listing));
        let was_requeued = job
            .comment
            .line_of(job.run - 1)
            .is_some_and(|line| line.requeue > 0);
        match action {
            // Another node has requeued the job, or an attempt of ours that was then cut short.
            Action::Nothing
                if was_requeued
                    && !job.is_running
                    && *self.stop == Stop::Requeue
                    && self.can_move(job) =>
            {
                exclude(slurm, job, &self.facts.node)?;
            }
            Action::Nothing => {}
            Action::LeaveToStep => self.comment(slurm, job, None)?,
            Action::LeaveToSlurm => {
                self.notify(slurm, job);
                self.comment(slurm, job, None)?;
            }
            Action::Requeue => {
                self.comment(slurm, job, requeue_number(job))?;
                // `incomplete` spares a job that its user has just cancelled.
                output(slurm, "scontrol", &["requeue", "incomplete", &job.address])?;
                exclude(slurm, job, &self.facts.node)?;
            }
            Action::Cancel => self.cancel(slurm, job)?,
        }
        Ok(action)
    }

    fn cancel_if_running(&self, slurm: &dyn Commands) -> io::Result<Action> {
        let listing = Listing::fetch(slurm, self.facts)?;
        if !self.is_running(&listing.own) {
            return Ok(Action::Nothing);
        }
        self.cancel(slurm, &listing.leader)?;
        Ok(Action::Cancel)
    }

    fn attempt_again(&self, slurm: &dyn Commands) -> io::Result<Action> {
        let ends_anyway = self.caller == Caller::BatchStep
            || (self.caller == Caller::Prolog && self.stop.is_drain());
        match persist(slurm, || self.attempt(slurm)) {
            // A controller that has restarted has forgotten the launch of a batch step that
            // `PrologFlags=DeferBatch` had put off, so no step would fail the job.
            Ok(Action::LeaveToStep) if !ends_anyway => {
                persist(slurm, || self.cancel_if_running(slurm))
            }
            // The job can be neither requeued nor given its comment.
            Err(_) if !ends_anyway => self.cancel_if_running(slurm),
            result => result,
        }
    }

    /// It waits for a controller that is away for as long as `slurm` allows.
    pub fn tell_controller(&self, slurm: &dyn Commands) -> io::Result<Action> {
        let drained = match self.stop {
            Stop::Drain(cause) => persist(slurm, || {
                commands::drain(slurm, &self.facts.node, cause, self.reason)
            }),
            Stop::Fail | Stop::Requeue => Ok(()),
        };
        let action = self.attempt(slurm).or_else(|_| self.attempt_again(slurm))?;
        drained.map(|()| action)
    }
}

#[cfg(test)]
mod tests {
    use super::Action::{Cancel, LeaveToSlurm, LeaveToStep, Nothing, Requeue};
    use super::*;
    use crate::controller::admin_comment::AdminComment;

    fn batch() -> QueuedJob {
        QueuedJob {
            is_running: true,
            prologs: Prologs::Running,
            batch_host: Some("n1".into()),
            run: 1,
            may_be_requeued: true,
            ..QueuedJob::default()
        }
    }

    fn refused<'a>(facts: &'a Facts, stop: &'a Stop, caller: Caller) -> RefusedJob<'a> {
        RefusedJob {
            facts,
            reason: "",
            stop,
            caller,
            has_alloc: true,
            script_waits: true,
        }
    }

    fn action(refused: RefusedJob<'_>, job: QueuedJob) -> Action {
        refused.decide(&Listing {
            own: job.clone(),
            leader: job,
            components: Vec::new(),
        })
    }

    fn on(node: &str, job: QueuedJob, stop: Stop, caller: Caller) -> Action {
        let facts = Facts {
            node: node.into(),
            ..Facts::default()
        };
        action(refused(&facts, &stop, caller), job)
    }

    #[test]
    fn a_later_run_on_other_nodes_is_left_alone() {
        let facts = Facts {
            restarts: Some(0),
            ..Facts::default()
        };
        let later = QueuedJob {
            run: 2,
            prologs: Prologs::Ended,
            ..batch()
        };
        assert_eq!(
            action(refused(&facts, &Stop::Requeue, Caller::Reconcile), later),
            Nothing
        );
    }

    #[test]
    fn what_a_step_will_do_depends_on_the_script_and_on_alloc() {
        let facts = Facts::default();
        let prolog = || refused(&facts, &Stop::Fail, Caller::Prolog);
        assert_eq!(
            action(
                RefusedJob {
                    script_waits: false,
                    ..prolog()
                },
                batch()
            ),
            Cancel
        );
        let salloc = QueuedJob {
            batch_host: None,
            nodes: 1,
            prologs: Prologs::Ended,
            ..batch()
        };
        assert_eq!(
            action(
                RefusedJob {
                    has_alloc: false,
                    ..prolog()
                },
                salloc
            ),
            LeaveToStep
        );
    }

    #[test]
    fn a_job_is_cancelled_unless_something_else_is_sure_to_stop_it() {
        let started = || QueuedJob {
            prologs: Prologs::Ended,
            ..batch()
        };
        let salloc = || QueuedJob {
            batch_host: None,
            ..batch()
        };
        let alone = |prologs| QueuedJob {
            nodes: 1,
            prologs,
            ..salloc()
        };
        let drain = || Stop::Drain("gpu_lost".into());
        let ended = QueuedJob {
            is_running: false,
            ..batch()
        };
        for (node, job, stop, caller, expected) in [
            ("n2", batch(), Stop::Fail, Caller::Prolog, LeaveToStep),
            ("n2", batch(), Stop::Fail, Caller::Reconcile, LeaveToStep),
            ("n1", started(), Stop::Fail, Caller::Prolog, LeaveToStep),
            ("n1", started(), Stop::Requeue, Caller::BatchStep, Requeue),
            ("n2", started(), Stop::Requeue, Caller::Prolog, Cancel),
            ("n1", started(), Stop::Fail, Caller::Reconcile, Cancel),
            ("n1", salloc(), Stop::Requeue, Caller::Prolog, Cancel),
            ("n1", salloc(), drain(), Caller::Prolog, LeaveToSlurm),
            ("n1", started(), drain(), Caller::Reconcile, Cancel),
            (
                "n1",
                alone(Prologs::Running),
                Stop::Fail,
                Caller::Prolog,
                Cancel,
            ),
            (
                "n1",
                alone(Prologs::Ended),
                Stop::Fail,
                Caller::Step,
                LeaveToStep,
            ),
            (
                "n1",
                alone(Prologs::Ended),
                Stop::Fail,
                Caller::Reconcile,
                Cancel,
            ),
            ("n1", ended, Stop::Fail, Caller::Prolog, Nothing),
        ] {
            assert_eq!(
                on(node, job.clone(), stop.clone(), caller),
                expected,
                "{node} {job:?} {stop:?} {caller:?}"
            );
        }
    }

    #[test]
    fn a_job_is_requeued_at_most_twice() {
        for (run, numbers, expected) in [
            (2, "[run 1, requeue 1]", Requeue),
            (3, "[run 2, requeue 2]", LeaveToStep),
            (2, "[run 2, requeue 2]", Requeue),
            (2, "[run 2]", LeaveToStep),
        ] {
            let comment = AdminComment::parse(&format!("gpu-mode: n1: no {numbers}"));
            assert_eq!(
                on(
                    "n1",
                    QueuedJob {
                        run,
                        comment,
                        ..batch()
                    },
                    Stop::Requeue,
                    Caller::Prolog
                ),
                expected,
                "{numbers}"
            );
        }
        let no_requeue = QueuedJob {
            may_be_requeued: false,
            ..batch()
        };
        assert_eq!(
            on("n1", no_requeue, Stop::Requeue, Caller::Prolog),
            LeaveToStep
        );
    }
}
