//! `gpu-mode prolog`: gets the job its mode, or has it stopped, and leaves the verdict that its
//! steps will read.
//!
//! Each run goes on from the stored verdict, so a second one finishes whatever the first was killed
//! in.

use gpu_mode_core::cause::Cause;
use gpu_mode_core::consequence::Caller;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::Request;
use gpu_mode_job::NODE_FILE;
use gpu_mode_job::exit::Exit;
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::plugin_args::OnNodeFault;
use gpu_mode_job::verdict::{State, Verdict, requested_mode};

use crate::grant::{Denial, ModeRequest};
use crate::system::System;
use crate::{due, refusal, start_mps};

/// The plugin passes its argument `on_node_fault`. A `Prolog=` script goes by what slurmd has read.
pub fn run(system: &dyn System, from_plugin: Option<OnNodeFault>) -> Exit {
    let Some(mut request) = request_of_job(system) else {
        return Exit::NoJob;
    };
    if from_plugin.is_none() && system.stored_node().is_some_and(|node| node.disabled) {
        return Exit::Done;
    }
    let _at_work = system.jobs().prolog_lock();
    let result = grant(&mut request);
    finish(request, result, from_plugin)
}

/// Settles the verdict of a prolog that has panicked or could not run, unless it got that far.
pub fn after_failure(
    system: &dyn System,
    problem: Problem,
    from_plugin: Option<OnNodeFault>,
) -> Exit {
    let Some(mut request) = request_of_job(system) else {
        return Exit::NoJob;
    };
    let _ = take_up_verdict(&mut request);
    let status = request.verdict.status();
    let result = if status.state == State::Running || status.stop().is_some() {
        Ok(())
    } else {
        check_value(system).and(Err(problem))
    };
    finish(request, result.map_err(Denial::from), from_plugin)
}

fn request_of_job(system: &dyn System) -> Option<ModeRequest<'_>> {
    let verdict = Verdict::from_prolog(&|name| system.variable(name))?;
    Some(ModeRequest {
        system,
        verdict,
        asked: None,
        is_stage: false,
        allocation: None,
    })
}

/// The plugin, or an earlier run of this hook, may have begun the verdict.
fn take_up_verdict(request: &mut ModeRequest<'_>) -> Result<(), Problem> {
    let jobs = request.system.jobs();
    jobs.prepare()?;
    request.verdict = jobs.begin(&request.verdict)?;
    request.asked = refusal::named_grant(&request.verdict);
    request.is_stage = request.verdict.status().is_stage;
    Ok(())
}

fn grant(request: &mut ModeRequest<'_>) -> Result<(), Denial> {
    let system = request.system;
    take_up_verdict(request)?;
    if request.verdict.status().stop().is_some() {
        return Ok(());
    }
    restore_earlier_run(system, &request.verdict);
    check_value(system)?;
    if request.verdict.status().refusal().is_some() {
        // An admin has put the GPUs back before the job has started.
        return Err(Problem::overtaken().into());
    }
    if request.asked.is_none() && has_no_use_for_daemon(system, &request.verdict) {
        system
            .jobs()
            .change_or_assume(&request.verdict, &Verdict::run_without_mode);
        return Ok(());
    }
    request.run()?;
    start_mps::remove_displaced(system, &request.verdict);
    if request.verdict.status().in_force == Some(JobMode::Mps) {
        system.mps().announce(request.verdict.facts())?;
    }
    Ok(())
}

/// Refuses a job that was denied its mode, and tells Slurm of any refusal. The hook fails if the
/// node is to drain, or if Slurm cannot be told and failing is allowed.
fn finish(
    request: ModeRequest<'_>,
    result: Result<(), Denial>,
    from_plugin: Option<OnNodeFault>,
) -> Exit {
    let (system, known) = (request.system, &request.verdict);
    let setting = || {
        from_plugin
            .or_else(|| Some(system.stored_node()?.on_node_fault()))
            .unwrap_or_default()
    };
    let verdict = match result {
        Ok(()) => known.clone(),
        Err(Denial::ByHelper(problem)) if is_unconcerned(&request, &problem) => system
            .jobs()
            .change_or_assume(known, &Verdict::run_without_mode),
        Err(denial) => refusal::refuse_job(system, known, &denial, Caller::Prolog, setting()),
    };
    let (Some(refused), Some(stop)) = (verdict.status().refusal(), verdict.status().stop()) else {
        return Exit::Done;
    };
    let reason = refused.text.clone();
    if !stop.fails_hook_if_untold(setting()) {
        refusal::keep_trying_to_tell_slurm(system, &verdict);
        return Exit::Tell(reason);
    }
    match refusal::tell_slurm(system, &verdict, Caller::Prolog) {
        _ if stop.is_drain() => Exit::NodeFault(reason),
        Ok(_) => Exit::Tell(reason),
        Err(error) => Exit::NodeFault(format!(
            "the controller cannot be told ({error}) that the job is refused: {reason}"
        )),
    }
}

/// A job that is due no change runs in spite of a problem of ours.
fn is_unconcerned(request: &ModeRequest<'_>, problem: &Problem) -> bool {
    problem.cause != Cause::BadValue
        && request.verdict.status().refusal().is_none()
        && !due::may_be_due_change(
            request.system,
            &request.verdict,
            request.allocation.as_ref(),
        )
}

/// The user can forge the variable that carries `--gpu-mode`.
fn check_value(system: &dyn System) -> Result<(), Problem> {
    let value = requested_mode(&|name| system.variable(name));
    value.map(drop).map_err(Problem::from)
}

/// An earlier run's epilog never got through. If this does not either, the daemon sees the new
/// run's verdict.
fn restore_earlier_run(system: &dyn System, verdict: &Verdict) {
    let status = verdict.status();
    if status.daemon_may_hold && status.request == 0 {
        system.have_done(&Request::Restore {
            job_id: verdict.facts().job_id,
            admin: None,
        });
    }
}

/// For a job that named no mode. Where slurmd's GRES list was not recorded, reading it may fail or
/// hang for every job anew, so only a job that may be due a change waits for that.
fn has_no_use_for_daemon(system: &dyn System, verdict: &Verdict) -> bool {
    let is_recorded = system.run_dir().join(NODE_FILE).exists();
    verdict.gpus().positions.is_empty()
        || (!is_recorded && !due::may_be_due_change(system, verdict, None))
}
