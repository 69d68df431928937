//! Does what a refused job's verdict owes. It goes by what the controller shows, so it can be
//! repeated at any time.

use std::io;
use std::time::Duration;

use gpu_mode_common::stopping::Caller;
use gpu_mode_common::text::message;
use gpu_mode_common::verdict::{Owed, Verdict};

use crate::commands::{self, Commands, output, persist};
use crate::stop::admin_comment::Line;
use crate::stop::job::{Job, Listing};
use crate::stop::other_nodes::Needs;

const MAX_REQUEUES: u32 = 2;
/// For a notice to reach a running script's output before the cancel does.
const BEFORE_CANCEL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// The job has ended or was requeued.
    Nothing,
    /// The batch step has yet to start, and will fail with the reason.
    LeaveToBatchStep,
    /// Each task of the job reads this verdict, and one is about to fail with the reason.
    LeaveToTask,
    /// The prolog is about to fail, on which Slurm holds or cancels the job.
    LeaveToSlurm,
    Requeue,
    Cancel,
}

/// Whether no line of a batch script has run, and the batch step is sure to learn of the refusal
/// first.
fn script_is_still_to_come(listing: &Listing, node: &str, caller: Caller) -> bool {
    let Some(batch_host) = &listing.leader.batch_host else {
        return false;
    };
    let reads_this_verdict = batch_host == node && listing.own.id == listing.leader.id;
    match caller {
        Caller::BatchStep => true,
        Caller::Prolog => reads_this_verdict || listing.own.is_in_prolog,
        Caller::Step | Caller::Other => listing.own.is_in_prolog,
    }
}

/// Whether a step is being launched for a job of `salloc` or `srun` that has only this node.
/// Cancelling that job would kill the command of `salloc`, which would then exit with 0.
fn is_one_failing_step(listing: &Listing, caller: Caller) -> bool {
    let job = &listing.own;
    let is_launching = caller == Caller::Step || (caller == Caller::Prolog && !job.is_in_prolog);
    let is_heterogeneous = job.address.contains('+');
    is_launching && job.batch_host.is_none() && job.has_one_node && !is_heterogeneous
}

/// How many times we have requeued the job, up to and including this run.
fn requeue_number(job: &Job) -> Option<u32> {
    match &job.comment.ours {
        // Another node, or an earlier attempt, has decided for this run.
        Some(line) if line.run == job.run => Some(line.requeue).filter(|number| *number > 0),
        Some(line) => Some(line.requeue.saturating_add(1)).filter(|number| *number <= MAX_REQUEUES),
        None => Some(1),
    }
}

fn decide(listing: &Listing, verdict: &Verdict, owed: Owed, caller: Caller) -> Action {
    let (facts, job) = (verdict.facts(), &listing.own);
    if !job.is_running {
        return Action::Nothing;
    }
    if owed == Owed::Drain && caller == Caller::Prolog {
        return Action::LeaveToSlurm;
    }
    if is_one_failing_step(listing, caller) {
        return Action::LeaveToTask;
    }
    if !script_is_still_to_come(listing, &facts.node, caller) {
        return Action::Cancel;
    }
    // The components of a heterogeneous job are placed together, so no one node can tell if there
    // is room elsewhere.
    let can_move =
        job.may_be_requeued && facts.het_leader.is_none() && requeue_number(job).is_some();
    if owed == Owed::Requeue && can_move {
        Action::Requeue
    } else {
        Action::LeaveToBatchStep
    }
}

/// The job's `ExcNodeList` with this node in it. `None` if it has this node already, or cannot do
/// without it.
fn exclusion(slurm: &dyn Commands, job: &Job, verdict: &Verdict) -> io::Result<Option<String>> {
    Needs::fetch(slurm, job, verdict)?.exclusion(slurm, &verdict.facts().node)
}

/// Excludes this node from a job that was requeued for it. The job cannot start again before this
/// node's epilog ends.
fn finish_requeue(slurm: &dyn Commands, job: &Job, verdict: &Verdict) -> io::Result<()> {
    let last_run = job.comment.line_of(job.run - 1);
    if last_run.is_none_or(|line| line.requeue == 0) {
        return Ok(());
    }
    match exclusion(slurm, job, verdict)? {
        Some(nodes) => job.update(slurm, "ExcNodeList", &nodes),
        None => Ok(()),
    }
}

/// Writes our line, unless this run has one. The first node's reason stands.
fn comment(slurm: &dyn Commands, job: &Job, message: &str, requeue: u32) -> io::Result<()> {
    if job.comment.line_of(job.run).is_some() {
        return Ok(());
    }
    let line = Line {
        message: message.to_owned(),
        run: job.run,
        requeue,
    };
    job.update(slurm, "AdminComment", &job.comment.with(&line))
}

/// Prints the message on the job's terminal or in its output, if anything of the job is listening
/// yet.
fn notify(slurm: &dyn Commands, job: &Job, message: &str) {
    let _ = slurm.run("scontrol", &["notify", &job.id.to_string(), message]);
}

fn cancel(slurm: &dyn Commands, job: &Job, message: &str) -> io::Result<()> {
    notify(slurm, job, message);
    if job.batch_host.is_some() {
        let _ = slurm.pause(BEFORE_CANCEL);
    }
    // All of a heterogeneous job, but one element of an array.
    let whole_job = job.address.split('+').next().unwrap_or_default();
    output(slurm, "scancel", &[whole_job]).map(drop)
}

/// The job is never held, so nothing is left for an admin to release if this is cut short.
fn requeue(
    slurm: &dyn Commands,
    job: &Job,
    verdict: &Verdict,
    message: &str,
) -> io::Result<Action> {
    let Some(nodes) = exclusion(slurm, job, verdict)? else {
        comment(slurm, job, message, 0)?;
        return Ok(Action::LeaveToBatchStep);
    };
    comment(
        slurm,
        job,
        message,
        requeue_number(job).unwrap_or(MAX_REQUEUES),
    )?;
    // `incomplete` spares a job that its user has just cancelled.
    output(slurm, "scontrol", &["requeue", "incomplete", &job.address])?;
    job.update(slurm, "ExcNodeList", &nodes)?;
    Ok(Action::Requeue)
}

fn attempt(
    slurm: &dyn Commands,
    verdict: &Verdict,
    owed: Owed,
    message: &str,
    caller: Caller,
) -> io::Result<Action> {
    let listing = Listing::fetch(slurm, verdict.facts())?;
    let job = &listing.leader;
    let action = decide(&listing, verdict, owed, caller);
    match action {
        Action::Nothing if owed == Owed::Requeue => finish_requeue(slurm, job, verdict)?,
        Action::Nothing => {}
        Action::LeaveToBatchStep | Action::LeaveToTask => comment(slurm, job, message, 0)?,
        Action::LeaveToSlurm => {
            notify(slurm, job, message);
            comment(slurm, job, message, 0)?;
        }
        Action::Requeue => return requeue(slurm, job, verdict, message),
        Action::Cancel => {
            // A comment that cannot be written must not keep the job running.
            let commented = comment(slurm, job, message, 0);
            cancel(slurm, job, message)?;
            commented?;
        }
    }
    Ok(action)
}

fn cancel_if_running(slurm: &dyn Commands, verdict: &Verdict, message: &str) -> io::Result<Action> {
    let listing = Listing::fetch(slurm, verdict.facts())?;
    if !listing.own.is_running {
        return Ok(Action::Nothing);
    }
    let _ = comment(slurm, &listing.leader, message, 0);
    cancel(slurm, &listing.leader, message)?;
    Ok(Action::Cancel)
}

fn stop(
    slurm: &dyn Commands,
    verdict: &Verdict,
    owed: Owed,
    message: &str,
    caller: Caller,
) -> io::Result<Action> {
    let first_attempt = attempt(slurm, verdict, owed, message, caller);
    if first_attempt.is_ok() {
        return first_attempt;
    }
    let later_attempt = persist(slurm, &|| attempt(slurm, verdict, owed, message, caller));
    let ends_anyway =
        caller == Caller::BatchStep || (caller == Caller::Prolog && owed == Owed::Drain);
    match later_attempt {
        // A controller that has restarted has forgotten the launch of a batch step that it had
        // deferred.
        Ok(Action::LeaveToBatchStep) if !ends_anyway => {
            persist(slurm, &|| cancel_if_running(slurm, verdict, message))
        }
        // The job can be neither requeued nor given its comment.
        Err(_) if !ends_anyway => cancel_if_running(slurm, verdict, message),
        result => result,
    }
}

/// Tells Slurm what the verdict owes. It waits for a controller that is away for as long as `slurm`
/// allows.
pub fn stop_job(slurm: &dyn Commands, verdict: &Verdict, caller: Caller) -> io::Result<Action> {
    let (Some(refusal), Some(owed)) = (verdict.status().refusal(), verdict.status().owed()) else {
        return Ok(Action::Nothing);
    };
    let node = &verdict.facts().node;
    let message = message(node, &refusal.text);
    let drained = match owed {
        Owed::Drain => persist(slurm, &|| commands::drain(slurm, node, &refusal.text)),
        Owed::Fail | Owed::Requeue => Ok(()),
    };
    let action = stop(slurm, verdict, owed, &message, caller)?;
    drained?;
    Ok(action)
}

#[cfg(test)]
mod tests {
    use gpu_mode_common::verdict::Facts;

    use super::Action::{Cancel, LeaveToBatchStep, LeaveToSlurm, LeaveToTask, Nothing, Requeue};
    use super::*;
    use crate::stop::admin_comment::AdminComment;

    fn batch() -> Job {
        Job {
            is_running: true,
            is_in_prolog: true,
            batch_host: Some("n1".into()),
            run: 1,
            may_be_requeued: true,
            ..Job::default()
        }
    }

    fn on(node: &str, job: Job, owed: Owed, caller: Caller) -> Action {
        let verdict = Verdict::without_prolog(
            Facts {
                node: node.into(),
                ..Facts::default()
            },
            None,
        );
        let listing = Listing {
            own: job.clone(),
            leader: job,
            has_prolog_running: false,
        };
        decide(&listing, &verdict, owed, caller)
    }

    #[test]
    fn a_job_is_cancelled_unless_something_else_is_sure_to_stop_it() {
        let started = || Job {
            is_in_prolog: false,
            ..batch()
        };
        let salloc = || Job {
            batch_host: None,
            ..batch()
        };
        let alone = |is_in_prolog| Job {
            has_one_node: true,
            is_in_prolog,
            ..salloc()
        };
        let ended = Job {
            is_running: false,
            ..batch()
        };
        for (node, job, owed, caller, expected) in [
            ("n2", batch(), Owed::Fail, Caller::Prolog, LeaveToBatchStep),
            ("n2", batch(), Owed::Fail, Caller::Other, LeaveToBatchStep),
            (
                "n1",
                started(),
                Owed::Fail,
                Caller::Prolog,
                LeaveToBatchStep,
            ),
            ("n1", started(), Owed::Requeue, Caller::BatchStep, Requeue),
            ("n2", started(), Owed::Requeue, Caller::Prolog, Cancel),
            ("n1", started(), Owed::Fail, Caller::Other, Cancel),
            ("n1", salloc(), Owed::Requeue, Caller::Prolog, Cancel),
            ("n1", salloc(), Owed::Drain, Caller::Prolog, LeaveToSlurm),
            ("n1", started(), Owed::Drain, Caller::Other, Cancel),
            ("n1", alone(true), Owed::Fail, Caller::Prolog, Cancel),
            ("n1", alone(false), Owed::Fail, Caller::Prolog, LeaveToTask),
            ("n1", alone(false), Owed::Fail, Caller::Other, Cancel),
            ("n1", ended, Owed::Fail, Caller::Prolog, Nothing),
        ] {
            assert_eq!(
                on(node, job.clone(), owed, caller),
                expected,
                "{node} {job:?} {owed:?} {caller:?}"
            );
        }
    }

    #[test]
    fn a_job_is_requeued_at_most_twice() {
        for (run, numbers, expected) in [
            (2, "[run 1, requeue 1]", Requeue),
            (3, "[run 2, requeue 2]", LeaveToBatchStep),
            (2, "[run 2, requeue 2]", Requeue),
            (2, "[run 2]", LeaveToBatchStep),
        ] {
            let comment = AdminComment::parse(&format!("gpu-mode: n1: no {numbers}"));
            assert_eq!(
                on(
                    "n1",
                    Job {
                        run,
                        comment,
                        ..batch()
                    },
                    Owed::Requeue,
                    Caller::Prolog
                ),
                expected,
                "{numbers}"
            );
        }
        let no_requeue = Job {
            may_be_requeued: false,
            ..batch()
        };
        assert_eq!(
            on("n1", no_requeue, Owed::Requeue, Caller::Prolog),
            LeaveToBatchStep
        );
    }
}
