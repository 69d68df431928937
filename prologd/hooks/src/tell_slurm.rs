//! Tells the controller what a refusal or a node fault calls for, within the time that the caller
//! has.

use std::io;
use std::time::Duration;

use gpu_mode_core::audit::Record;
use gpu_mode_core::problem::Problem;
use gpu_mode_job::consequence::{Asker, Consequence, OnNodeFault, consequence};
use gpu_mode_job::stopping::Caller;
use gpu_mode_job::verdict::{Facts, Verdict};
use gpu_mode_slurm::controller::COMMAND_LIMIT;
use gpu_mode_slurm::controller::commands::{self, TimeLimits};
use gpu_mode_slurm::controller::stop_job::{self, Action, Occasion};
use gpu_mode_slurm::node::Node;

use crate::due;
use crate::surroundings::Surroundings;

/// A job cannot start while the controller is away, so waiting for it costs the job nothing.
pub(crate) const BEFORE_JOB_LIMITS: TimeLimits = limits(3600, 3700);
/// In a prolog whose `PrologEpilogTimeout` is not known.
const UNKNOWN_NODE_LIMITS: TimeLimits = limits(40, 60);
/// What is still owed after this stays in the verdict, for the next task or `reconcile`.
const LATER_LIMITS: TimeLimits = limits(10, 30);
/// A batch script that has waited this long is told what for.
pub(crate) const BRIEF_LIMITS: TimeLimits = limits(10, 3700);
const BETWEEN_TRIES: Duration = Duration::from_secs(5);
/// For starting the hook and ending it.
const HOOK_MARGIN: Duration = Duration::from_secs(2);

const fn limits(waiting_secs: u64, total_secs: u64) -> TimeLimits {
    TimeLimits {
        waiting: Duration::from_secs(waiting_secs),
        total: Duration::from_secs(total_secs),
    }
}

/// A hook that overruns `PrologEpilogTimeout` drains the node.
fn within_hook_timeout(
    on: &dyn Surroundings,
    node: Option<&Node>,
    usual: TimeLimits,
) -> TimeLimits {
    let Some(seconds) = node.and_then(|node| node.prolog_timeout_secs) else {
        return usual;
    };
    let left = Duration::from_secs(seconds).saturating_sub(on.age() + HOOK_MARGIN);
    TimeLimits {
        waiting: usual.waiting.min(left - COMMAND_LIMIT.min(left / 4)),
        total: usual.total.min(left),
    }
}

/// A prolog that has refused a job, and could not tell the controller, has lasted longer than this.
pub(crate) fn long_prolog(node: Option<&Node>) -> Duration {
    let timeout = node.and_then(|node| node.prolog_timeout_secs);
    let timeout = timeout.map_or(Duration::MAX, Duration::from_secs);
    BEFORE_JOB_LIMITS.waiting.min(timeout) / 2
}

/// Does what a refused job's verdict owes. A failure is in the system log too.
pub fn stop_job(on: &dyn Surroundings, verdict: &Verdict, caller: Caller) -> io::Result<Action> {
    let (job, node) = (verdict.facts(), on.stored_node());
    let usual = match (caller, &node) {
        (Caller::Prolog, Some(_)) => BEFORE_JOB_LIMITS,
        (Caller::Prolog, None) => UNKNOWN_NODE_LIMITS,
        (Caller::BatchStep | Caller::Step | Caller::Other, _) => LATER_LIMITS,
    };
    let is_awaited = verdict.status().named.is_some()
        || job.het_leader.is_some()
        || due::may_have_default(on, verdict, None);
    let occasion = Occasion {
        caller,
        has_alloc: node.as_ref().is_none_or(|node| node.prolog_at_allocation),
        batch_step_reads_comment: is_awaited,
    };
    let slurm = on.slurm(Some(job), within_hook_timeout(on, node.as_ref(), usual));
    let result = slurm.and_then(|slurm| stop_job::stop_job(&*slurm, verdict, occasion));
    if let Err(error) = &result {
        on.log_error(
            job.job_id,
            &format!("cannot stop the refused job yet: {error}"),
        );
    }
    result
}

/// For a prolog that must not fail. If it cannot tell the controller, it goes on trying until it has
/// become a [`long_prolog`], after which a script on another node asks this one itself.
pub(crate) fn keep_trying_to_stop_job(
    on: &dyn Surroundings,
    verdict: &Verdict,
) -> io::Result<Action> {
    let (job, node) = (verdict.facts(), on.stored_node());
    let is_alone = job.het_leader.is_none()
        && on
            .variable("SLURM_JOB_NUM_NODES")
            .is_some_and(|count| count == "1");
    let has_alloc = node.as_ref().is_some_and(|node| node.prolog_at_allocation);
    // Slurm counts a job's time in whole seconds.
    let age_needed = long_prolog(node.as_ref()) + Duration::from_secs(1);
    let deadline = on.now() + age_needed.saturating_sub(on.age());
    loop {
        let result = stop_job(on, verdict, Caller::Prolog);
        if result.is_ok() || is_alone || !has_alloc || on.now() >= deadline {
            return result;
        }
        on.sleep(BETWEEN_TRIES.min(deadline.saturating_duration_since(on.now())));
    }
}

/// The problem of the first record whose cause drains the node.
pub fn reason_to_drain(records: &[Record], asker: Asker, setting: OnNodeFault) -> Option<Problem> {
    let mut problems = records
        .iter()
        .filter_map(|record| Some(Problem::new(record.cause?, record.reason.clone()?)));
    problems.find(|problem| consequence(problem.cause, asker, setting) == Consequence::Drain)
}

pub fn drain(
    on: &dyn Surroundings,
    job: Option<&Facts>,
    node: &str,
    reason: &Problem,
) -> io::Result<()> {
    let slurm = on.slurm(job, TimeLimits::NO_WAITING)?;
    commands::drain(&*slurm, node, reason.cause, &reason.to_string())
}
