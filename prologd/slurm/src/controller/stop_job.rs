//! Does what a refused job's verdict owes. It goes by what the controller shows, so it can be
//! repeated at any time.

use std::io;
use std::time::Duration;

use gpu_mode_job::stopping::Caller;
use gpu_mode_job::text::message;
use gpu_mode_job::verdict::{Facts, Owed, Verdict};

use crate::controller::admin_comment::OurLine;
use crate::controller::commands::{self, Commands, output, persist};
use crate::controller::listing::{Listing, Prologs, QueuedJob};
use crate::controller::other_nodes::{self, Needs};

const MAX_REQUEUES: u32 = 2;
/// For a notice to reach a running script's output before the cancel does.
const BEFORE_CANCEL: Duration = Duration::from_millis(500);

/// When Slurm is being told, and on what kind of node.
#[derive(Clone, Copy, Debug)]
pub struct Occasion {
    pub caller: Caller,
    /// Without `PrologFlags=Alloc`, it is a step's launch that starts a prolog.
    pub has_alloc: bool,
    /// It does not for a job that can be due no mode.
    pub batch_step_reads_comment: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// This run of the job has ended.
    Nothing,
    /// A task is about to fail with the reason, and the job with it.
    LeaveToTask,
    /// The prolog is about to fail, on which Slurm holds or cancels the job.
    LeaveToSlurm,
    Requeue,
    Cancel,
}

/// Whether the controller shows the verdict's own run as running. While this node was down, Slurm
/// may have started another.
fn is_running(job: &QueuedJob, facts: &Facts) -> bool {
    job.is_running
        && facts
            .restarts
            .is_none_or(|restarts| restarts == job.run - 1)
}

/// Whether no line of a batch script has run, and the batch step is sure to learn of the refusal
/// first.
fn script_is_still_to_come(listing: &Listing, node: &str, occasion: Occasion) -> bool {
    let Some(batch_host) = &listing.leader.batch_host else {
        return false;
    };
    let reads_this_verdict = batch_host == node && listing.own.id == listing.leader.id;
    let will_read_comment =
        |least| listing.own.prologs >= least && occasion.batch_step_reads_comment;
    match occasion.caller {
        Caller::BatchStep => true,
        Caller::Prolog => reads_this_verdict || will_read_comment(Prologs::NotShown),
        Caller::Step | Caller::Other => will_read_comment(Prologs::Running),
    }
}

/// Whether a step is being launched for a job of `salloc` or `srun` that has only this node.
/// Cancelling that job would kill the command of `salloc`, which would then exit with 0.
fn is_one_failing_step(job: &QueuedJob, occasion: Occasion) -> bool {
    let is_launching = occasion.caller == Caller::Step
        || (occasion.caller == Caller::Prolog && !occasion.has_alloc);
    let is_heterogeneous = job.address.contains('+');
    is_launching && job.batch_host.is_none() && job.nodes == 1 && !is_heterogeneous
}

/// How many times we have requeued the job, up to and including this run.
fn requeue_number(job: &QueuedJob) -> Option<u32> {
    match &job.comment.ours {
        // Another node, or an earlier attempt, has decided for this run.
        Some(line) if line.run == job.run => Some(line.requeue).filter(|number| *number > 0),
        Some(line) => Some(line.requeue.saturating_add(1)).filter(|number| *number <= MAX_REQUEUES),
        None => Some(1),
    }
}

fn decide(listing: &Listing, facts: &Facts, owed: Owed, occasion: Occasion) -> Action {
    let job = &listing.own;
    if !is_running(job, facts) {
        return Action::Nothing;
    }
    if owed.is_drain() && occasion.caller == Caller::Prolog {
        return Action::LeaveToSlurm;
    }
    if is_one_failing_step(job, occasion) {
        return Action::LeaveToTask;
    }
    if !script_is_still_to_come(listing, &facts.node, occasion) {
        return Action::Cancel;
    }
    // The components of a heterogeneous job are placed together, so no one node can tell if there
    // is room elsewhere.
    let can_move =
        job.may_be_requeued && facts.het_leader.is_none() && requeue_number(job).is_some();
    if owed == Owed::Requeue && can_move {
        Action::Requeue
    } else {
        Action::LeaveToTask
    }
}

/// Excludes this node from a job that it has requeued, if it was cut short before it could. The job
/// cannot start again before this node's epilog ends.
///
/// Only the node that the comment names has found that the job can do without it.
fn finish_requeue(slurm: &dyn Commands, job: &QueuedJob, node: &str) -> io::Result<()> {
    let is_ours =
        |line: &&OurLine| line.requeue > 0 && line.message.starts_with(&message(node, ""));
    match job.comment.line_of(job.run - 1).filter(is_ours) {
        Some(line) if !job.is_running => {
            other_nodes::exclude_if_unchanged(slurm, job, node, line.excluded)
        }
        Some(_) | None => Ok(()),
    }
}

/// Writes our line, unless this run has one. The first node's reason stands.
fn write_line(slurm: &dyn Commands, job: &QueuedJob, line: &OurLine) -> io::Result<()> {
    if job.comment.line_of(job.run).is_some() {
        return Ok(());
    }
    job.update(slurm, "AdminComment", &job.comment.with(line))
}

/// For a run that is not requeued.
fn comment(slurm: &dyn Commands, job: &QueuedJob, message: &str) -> io::Result<()> {
    let line = OurLine {
        message: message.to_owned(),
        run: job.run,
        ..OurLine::default()
    };
    write_line(slurm, job, &line)
}

/// Prints the message on the job's terminal or in its output, if anything of the job is listening
/// yet.
fn notify(slurm: &dyn Commands, job: &QueuedJob, message: &str) {
    let _ = slurm.run("scontrol", &["notify", &job.id.to_string(), message]);
}

fn cancel(slurm: &dyn Commands, job: &QueuedJob, message: &str) -> io::Result<()> {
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
    job: &QueuedJob,
    verdict: &Verdict,
    message: &str,
) -> io::Result<Action> {
    let needs = Needs::fetch(slurm, job, verdict)?;
    let Some(nodes) = needs.exclusion(slurm, &verdict.facts().node)? else {
        comment(slurm, job, message)?;
        return Ok(Action::LeaveToTask);
    };
    let line = OurLine {
        message: message.to_owned(),
        run: job.run,
        requeue: requeue_number(job).unwrap_or(MAX_REQUEUES),
        excluded: needs.excluded_count(),
    };
    write_line(slurm, job, &line)?;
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
    occasion: Occasion,
) -> io::Result<Action> {
    let listing = Listing::fetch(slurm, verdict.facts())?;
    let job = &listing.leader;
    let action = decide(&listing, verdict.facts(), owed, occasion);
    match action {
        Action::Nothing if owed == Owed::Requeue => {
            finish_requeue(slurm, job, &verdict.facts().node)?
        }
        Action::Nothing => {}
        Action::LeaveToTask => comment(slurm, job, message)?,
        Action::LeaveToSlurm => {
            notify(slurm, job, message);
            comment(slurm, job, message)?;
        }
        Action::Requeue => return requeue(slurm, job, verdict, message),
        Action::Cancel => {
            // A comment that cannot be written must not keep the job running.
            let commented = comment(slurm, job, message);
            cancel(slurm, job, message)?;
            commented?;
        }
    }
    Ok(action)
}

fn cancel_if_running(slurm: &dyn Commands, verdict: &Verdict, message: &str) -> io::Result<Action> {
    let listing = Listing::fetch(slurm, verdict.facts())?;
    if !is_running(&listing.own, verdict.facts()) {
        return Ok(Action::Nothing);
    }
    let _ = comment(slurm, &listing.leader, message);
    cancel(slurm, &listing.leader, message)?;
    Ok(Action::Cancel)
}

fn stop(
    slurm: &dyn Commands,
    verdict: &Verdict,
    owed: Owed,
    message: &str,
    occasion: Occasion,
) -> io::Result<Action> {
    let first_attempt = attempt(slurm, verdict, owed, message, occasion);
    if first_attempt.is_ok() {
        return first_attempt;
    }
    let later_attempt = persist(slurm, &|| attempt(slurm, verdict, owed, message, occasion));
    let caller = occasion.caller;
    let ends_anyway = caller == Caller::BatchStep || (caller == Caller::Prolog && owed.is_drain());
    match later_attempt {
        // A controller that has restarted has forgotten the launch of a batch step that it had
        // deferred.
        Ok(Action::LeaveToTask) if !ends_anyway => {
            persist(slurm, &|| cancel_if_running(slurm, verdict, message))
        }
        // The job can be neither requeued nor given its comment.
        Err(_) if !ends_anyway => cancel_if_running(slurm, verdict, message),
        result => result,
    }
}

/// Tells Slurm what the verdict owes. It waits for a controller that is away for as long as `slurm`
/// allows.
pub fn stop_job(slurm: &dyn Commands, verdict: &Verdict, occasion: Occasion) -> io::Result<Action> {
    let (Some(refusal), Some(owed)) = (verdict.status().refusal(), verdict.status().owed()) else {
        return Ok(Action::Nothing);
    };
    let node = &verdict.facts().node;
    let message = message(node, &refusal.text);
    let drained = match owed {
        Owed::Drain(cause) => persist(slurm, &|| {
            commands::drain(slurm, node, cause, &refusal.text)
        }),
        Owed::Fail | Owed::Requeue => Ok(()),
    };
    let action = stop(slurm, verdict, owed, &message, occasion)?;
    drained?;
    Ok(action)
}

#[cfg(test)]
mod tests {
    use super::Action::{Cancel, LeaveToSlurm, LeaveToTask, Nothing, Requeue};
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

    fn occasion(caller: Caller) -> Occasion {
        Occasion {
            caller,
            has_alloc: true,
            batch_step_reads_comment: true,
        }
    }

    fn action(facts: &Facts, job: QueuedJob, owed: Owed, occasion: Occasion) -> Action {
        decide(
            &Listing {
                own: job.clone(),
                leader: job,
                components: Vec::new(),
            },
            facts,
            owed,
            occasion,
        )
    }

    fn on(node: &str, job: QueuedJob, owed: Owed, caller: Caller) -> Action {
        action(
            &Facts {
                node: node.into(),
                ..Facts::default()
            },
            job,
            owed,
            occasion(caller),
        )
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
            action(&facts, later, Owed::Requeue, occasion(Caller::Other)),
            Nothing
        );
    }

    #[test]
    fn what_a_task_will_do_depends_on_the_batch_step_and_on_alloc() {
        let (facts, prolog) = (Facts::default(), occasion(Caller::Prolog));
        let not_awaited = Occasion {
            batch_step_reads_comment: false,
            ..prolog
        };
        assert_eq!(action(&facts, batch(), Owed::Fail, not_awaited), Cancel);

        let salloc = QueuedJob {
            batch_host: None,
            nodes: 1,
            prologs: Prologs::Ended,
            ..batch()
        };
        assert_eq!(
            action(
                &facts,
                salloc,
                Owed::Fail,
                Occasion {
                    has_alloc: false,
                    ..prolog
                }
            ),
            LeaveToTask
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
        let drain = Owed::Drain(gpu_mode_job::cause::Cause::GpuLost);
        let ended = QueuedJob {
            is_running: false,
            ..batch()
        };
        for (node, job, owed, caller, expected) in [
            ("n2", batch(), Owed::Fail, Caller::Prolog, LeaveToTask),
            ("n2", batch(), Owed::Fail, Caller::Other, LeaveToTask),
            ("n1", started(), Owed::Fail, Caller::Prolog, LeaveToTask),
            ("n1", started(), Owed::Requeue, Caller::BatchStep, Requeue),
            ("n2", started(), Owed::Requeue, Caller::Prolog, Cancel),
            ("n1", started(), Owed::Fail, Caller::Other, Cancel),
            ("n1", salloc(), Owed::Requeue, Caller::Prolog, Cancel),
            ("n1", salloc(), drain, Caller::Prolog, LeaveToSlurm),
            ("n1", started(), drain, Caller::Other, Cancel),
            (
                "n1",
                alone(Prologs::Running),
                Owed::Fail,
                Caller::Prolog,
                Cancel,
            ),
            (
                "n1",
                alone(Prologs::Ended),
                Owed::Fail,
                Caller::Step,
                LeaveToTask,
            ),
            (
                "n1",
                alone(Prologs::Ended),
                Owed::Fail,
                Caller::Other,
                Cancel,
            ),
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
            (3, "[run 2, requeue 2]", LeaveToTask),
            (2, "[run 2, requeue 2]", Requeue),
            (2, "[run 2]", LeaveToTask),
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
                    Owed::Requeue,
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
            on("n1", no_requeue, Owed::Requeue, Caller::Prolog),
            LeaveToTask
        );
    }
}
