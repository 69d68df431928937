//! Refuses a job: puts that on record and in the verdict, and tells the controller within the time
//! that the caller has.

use std::io;
use std::time::Duration;

use gpu_mode_core::audit::Record;
use gpu_mode_core::cause::Cause;
use gpu_mode_core::consequence::{Caller, consequence};
use gpu_mode_core::node::Node;
use gpu_mode_core::owner::{Owner, OwnerId};
use gpu_mode_core::policy::{Grant, Source};
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::Request;
use gpu_mode_job::plugin_args::OnNodeFault;
use gpu_mode_job::verdict::{Facts, Known, Stop, Verdict};
use gpu_mode_slurm::controller::COMMAND_LIMIT;
use gpu_mode_slurm::controller::commands::{self, TimeLimits};
use gpu_mode_slurm::controller::stop_job::{Action, RefusedJob};

use crate::due;
use crate::grant::Denial;
use crate::system::System;

/// A job cannot start while the controller is away, so waiting for it costs the job nothing.
const PROLOG_LIMITS: TimeLimits = TimeLimits::of_seconds(3600, 3700);
/// In a prolog whose `PrologEpilogTimeout` is not known.
const UNKNOWN_NODE_LIMITS: TimeLimits = TimeLimits::of_seconds(40, 60);
const BETWEEN_TRIES: Duration = Duration::from_secs(5);
/// For starting the hook and ending it.
const HOOK_MARGIN: Duration = Duration::from_secs(2);

/// The mode that the job has named.
pub(crate) fn named_grant(verdict: &Verdict) -> Option<Grant> {
    let mode = verdict.status().named?;
    Some(Grant {
        mode,
        source: Source::Option,
    })
}

/// The job's mode, and who chose it. A job that has not got as far as a set is not in the ledger.
pub(crate) fn grant_of(system: &dyn System, verdict: &Verdict) -> Option<Grant> {
    let ledger = system.ledger().unwrap_or_default();
    let holding = ledger.get(OwnerId::Job(verdict.facts().into()));
    holding
        .map(|holding| holding.grant())
        .or(named_grant(verdict))
}

/// Sends the helper's own finding to the daemon's audit log, or failing that to the system log.
pub(crate) fn put_on_record<'a>(
    system: &dyn System,
    job: &Facts,
    grant: Option<Grant>,
    denial: &'a Denial,
) -> &'a Problem {
    let problem = match denial {
        Denial::ByHelper(problem) => problem,
        Denial::ByDaemon { problem, .. } => return problem,
    };
    let record = Record::denial(&Owner::Job(job.into()), grant, problem);
    if problem.cause == Cause::Daemon
        || system.ask_daemon(&Request::Record(record.clone())).is_err()
    {
        system.log_record(&record);
    }
    problem
}

/// Returns the refused verdict, even if it cannot be stored. Slurm is still to be told.
pub(crate) fn refuse_job(
    system: &dyn System,
    verdict: &Verdict,
    denial: &Denial,
    caller: Caller,
    setting: OnNodeFault,
) -> Verdict {
    let problem = put_on_record(system, verdict.facts(), grant_of(system, verdict), denial);
    let stop = consequence(problem.cause, caller, setting).unwrap_or(Stop::Fail);
    system.jobs().change_or_assume(verdict, &|verdict| {
        verdict.refuse_job(&problem.to_string(), stop.clone())
    })
}

pub(crate) fn prolog_skipped(system: &dyn System) -> Problem {
    if system.stored_node().is_some_and(|node| node.run_in_job) {
        return Problem::new(
            Cause::PrologSkipped,
            "PrologFlags=RunInJob skips gpu-mode's prolog",
        )
        .advise("an admin must add its Prolog= and Epilog= lines");
    }
    Problem::new(
        Cause::PrologSkipped,
        "gpu-mode's prolog did not run for this job",
    )
    .advise("an admin must run `gpu-mode doctor` on this node")
}

/// For when no prolog of the job is at work. If none has settled the verdict, the job is refused,
/// unless it is due no change.
pub fn settle_without_prolog(system: &dyn System, verdict: Verdict, caller: Caller) -> Verdict {
    if !verdict.awaits_mode() {
        return verdict;
    }
    if !due::may_be_due_change(system, &verdict, None) {
        return system
            .jobs()
            .change_or_assume(&verdict, &Verdict::run_without_mode);
    }
    let problem = match verdict.gpus().known {
        Known::NotAtAll => prolog_skipped(system),
        Known::FromProlog | Known::Exactly => Problem::new(
            Cause::PrologSkipped,
            "the prolog was cut short before this job had its mode",
        )
        .advise("submit it again"),
    };
    refuse_job(
        system,
        &verdict,
        &problem.into(),
        caller,
        OnNodeFault::default(),
    )
}

/// A hook that overruns `PrologEpilogTimeout` drains the node.
fn within_hook_timeout(system: &dyn System, node: Option<&Node>, usual: TimeLimits) -> TimeLimits {
    let Some(seconds) = node.and_then(|node| node.prolog_timeout_secs) else {
        return usual;
    };
    let left = Duration::from_secs(seconds).saturating_sub(system.age() + HOOK_MARGIN);
    TimeLimits {
        waiting: usual.waiting.min(left - COMMAND_LIMIT.min(left / 4)),
        total: usual.total.min(left),
    }
}

/// A prolog that has refused a job, and could not tell the controller, has lasted longer than this.
pub(crate) fn long_prolog(node: Option<&Node>) -> Duration {
    let timeout = node.and_then(|node| node.prolog_timeout_secs);
    let timeout = timeout.map_or(Duration::MAX, Duration::from_secs);
    PROLOG_LIMITS.waiting.min(timeout) / 2
}

/// Has Slurm stop the job, if its verdict says so. A failure is in the system log too, and the next
/// step or `reconcile` tries again.
pub fn tell_slurm(system: &dyn System, verdict: &Verdict, caller: Caller) -> io::Result<Action> {
    let (job, status) = (verdict.facts(), verdict.status());
    let (Some(refusal), Some(stop)) = (status.refusal(), status.stop()) else {
        return Ok(Action::Nothing);
    };
    let node = system.stored_node();
    let refused = RefusedJob {
        facts: job,
        reason: &refusal.text,
        stop,
        caller,
        has_alloc: node.as_ref().is_none_or(|node| node.prolog_at_allocation),
        script_waits: !verdict.gpus().positions.is_empty()
            && (status.named.is_some()
                || job.het_leader.is_some()
                || due::may_have_default(system, verdict, None)),
    };
    let limits = match (caller, &node) {
        (Caller::Prolog, Some(_)) => PROLOG_LIMITS,
        (Caller::Prolog, None) => UNKNOWN_NODE_LIMITS,
        _ => TimeLimits::IN_A_STEP,
    };
    let slurm = system.slurm(
        Some(job),
        within_hook_timeout(system, node.as_ref(), limits),
    );
    let result = slurm.and_then(|slurm| refused.tell_controller(&*slurm));
    result.inspect_err(|error| {
        system.log_error(
            job.job_id,
            &format!("cannot stop the refused job yet: {error}"),
        )
    })
}

/// For a prolog that must not fail. If it cannot tell the controller, it goes on trying until it has
/// become a [`long_prolog`], after which a script on another node asks this one itself.
pub(crate) fn keep_trying_to_tell_slurm(system: &dyn System, verdict: &Verdict) {
    let node = system.stored_node();
    let is_alone = verdict.facts().het_leader.is_none()
        && system.variable("SLURM_JOB_NUM_NODES").as_deref() == Some("1");
    let has_other_prologs =
        !is_alone && node.as_ref().is_some_and(|node| node.prolog_at_allocation);
    // Slurm counts a job's time in whole seconds.
    let age_needed = long_prolog(node.as_ref()) + Duration::from_secs(1);
    system.wait_until(
        age_needed.saturating_sub(system.age()),
        BETWEEN_TRIES,
        &mut || tell_slurm(system, verdict, Caller::Prolog).is_ok() || !has_other_prologs,
    );
}

/// The problems in these records.
pub fn problems_in(records: &[Record]) -> impl Iterator<Item = Problem> {
    records
        .iter()
        .filter_map(|record| Some(Problem::new(record.cause?, record.reason.clone()?)))
}

pub fn drains(problem: &Problem, caller: Caller, setting: OnNodeFault) -> bool {
    consequence(problem.cause, caller, setting).is_some_and(|stop| stop.is_drain())
}

pub fn drain(
    system: &dyn System,
    job: Option<&Facts>,
    node: &str,
    reason: &Problem,
) -> io::Result<()> {
    let slurm = system.slurm(job, TimeLimits::NO_WAITING)?;
    commands::drain(
        &*slurm,
        node,
        &reason.cause.to_string(),
        &reason.to_string(),
    )
}
