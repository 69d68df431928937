//! `gpu-mode prolog`: gets the job its mode, or has it stopped, and leaves the verdict that its
//! tasks will read.
//!
//! Each run goes on from the stored verdict, so a second one finishes whatever the first was killed
//! in.

use gpu_mode_core::allocation::Allocation;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::Request;
use gpu_mode_job::cause::Cause;
use gpu_mode_job::consequence::{Asker, OnNodeFault};
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::stopping::Caller;
use gpu_mode_job::verdict::{Owed, State, Verdict, requested_mode};

use crate::due;
use crate::exit::Exit;
use crate::give_mode::{self, Denial, ModeRequest, asked_by};
use crate::mps_hooks;
use crate::surroundings::Surroundings;
use crate::tell_slurm;

/// The plugin's arguments.
struct HookSettings {
    is_disabled: bool,
    on_node_fault: OnNodeFault,
}

impl HookSettings {
    /// The plugin passes `on_node_fault`. A `Prolog=` script goes by what slurmd read.
    fn load(on: &dyn Surroundings, from_plugin: Option<OnNodeFault>) -> HookSettings {
        if let Some(on_node_fault) = from_plugin {
            return HookSettings {
                is_disabled: false,
                on_node_fault,
            };
        }
        let node = on.stored_node();
        HookSettings {
            is_disabled: node.as_ref().is_some_and(|node| node.disabled),
            on_node_fault: node.map(|node| node.on_node_fault()).unwrap_or_default(),
        }
    }
}

pub fn run(on: &dyn Surroundings, from_plugin: Option<OnNodeFault>) -> Exit {
    let Some(fresh) = Verdict::from_prolog(&|name| on.variable(name)) else {
        return Exit::NoJob;
    };
    let settings = HookSettings::load(on, from_plugin);
    if settings.is_disabled {
        return Exit::Done;
    }
    let jobs = on.jobs();
    let _at_work = jobs.prolog_lock();
    let verdict = match jobs.prepare().and_then(|()| jobs.begin(&fresh)) {
        Ok(verdict) if verdict.status().owed().is_some() => verdict,
        Ok(verdict) => settle(on, verdict, settings.on_node_fault),
        Err(error) => deny(on, &fresh, None, &error.into(), settings.on_node_fault),
    };
    let verdict = start_mps_in_job(on, &verdict).unwrap_or(verdict);
    finish(on, &verdict, settings.on_node_fault)
}

/// With `PrologFlags=RunInJob`, the extern step has started before the prolog, and so has found no
/// mode.
fn start_mps_in_job(on: &dyn Surroundings, verdict: &Verdict) -> Option<Verdict> {
    verdict
        .status()
        .in_force
        .filter(|mode| *mode == JobMode::Mps)?;
    on.stored_node().filter(|node| node.run_in_job)?;
    mps_hooks::start(on, verdict)
}

/// Settles the verdict of a prolog that has panicked or could not run, unless it got that far.
pub fn after_failure(on: &dyn Surroundings, problem: &Problem, setting: OnNodeFault) -> Exit {
    let Some(fresh) = Verdict::from_prolog(&|name| on.variable(name)) else {
        return Exit::NoJob;
    };
    let mut verdict = on.jobs().begin(&fresh).unwrap_or(fresh);
    if verdict.status().state != State::Running && verdict.status().owed().is_none() {
        let problem = junk_value(on).unwrap_or_else(|| problem.clone());
        verdict = deny(on, &verdict, None, &problem.into(), setting);
    }
    finish(on, &verdict, setting)
}

fn junk_value(on: &dyn Surroundings) -> Option<Problem> {
    let junk = requested_mode(&|name| on.variable(name)).err()?;
    Some(Problem::new(Cause::BadValue, junk.to_string()))
}

/// Returns the verdict as it stands afterwards.
fn settle(on: &dyn Surroundings, verdict: Verdict, setting: OnNodeFault) -> Verdict {
    restore_earlier_run(on, &verdict);
    if let Some(junk) = junk_value(on) {
        return deny(on, &verdict, None, &junk.into(), setting);
    }
    if let State::Refused(_) = verdict.status().state {
        // An admin has put the GPUs back before the job has started.
        return deny(on, &verdict, None, &Problem::overtaken().into(), setting);
    }
    let asked = asked_by(&verdict);
    let is_unconcerned = asked.is_none() && has_no_use_for_daemon(on, &verdict);
    if is_unconcerned {
        return on
            .jobs()
            .change_or_assume(&verdict, &Verdict::run_without_mode);
    }
    let mut request = ModeRequest::new(on, verdict, asked);
    match request.run() {
        Ok(()) => request.verdict,
        Err(denial) => deny(
            on,
            &request.verdict,
            request.allocation.as_ref(),
            &denial,
            setting,
        ),
    }
}

/// An earlier run's epilog never got through. If this does not either, the daemon sees the new
/// run's verdict.
fn restore_earlier_run(on: &dyn Surroundings, verdict: &Verdict) {
    let status = verdict.status();
    if status.daemon_may_hold && status.request == 0 {
        on.have_done(&Request::Restore {
            job_id: verdict.facts().job_id,
            admin: None,
        });
    }
}

/// For a job that named no mode. Where the capture is missing, it is not to wait for a `slurmd -G`
/// that may fail, or hang, for every job anew, unless it may have a default or find a GPU changed.
fn has_no_use_for_daemon(on: &dyn Surroundings, verdict: &Verdict) -> bool {
    if verdict.gpus().positions.is_empty() {
        return true;
    }
    let has_capture = on.run_dir().join(gpu_mode_job::NODE_FILE).exists();
    !has_capture && !due::may_be_due_change(on, verdict, None)
}

/// Stores what follows from a denial, and puts it on record. The daemon turns down only a job that is
/// due a change; after any other problem, one that is due none still runs.
fn deny(
    on: &dyn Surroundings,
    verdict: &Verdict,
    allocation: Option<&Allocation>,
    denial: &Denial,
    setting: OnNodeFault,
) -> Verdict {
    let problem = denial.problem();
    if let Denial::Helpers(_) = denial {
        let is_junk = problem.cause == Cause::BadValue;
        let is_revoked = verdict.status().refusal().is_some();
        if !is_junk && !is_revoked && !due::may_be_due_change(on, verdict, allocation) {
            return on
                .jobs()
                .change_or_assume(verdict, &Verdict::run_without_mode);
        }
        give_mode::put_on_record(on, verdict, asked_by(verdict), problem);
    }
    let owed = Owed::after(problem.cause, Asker::Job, setting).unwrap_or(Owed::Fail);
    on.jobs().change_or_assume(verdict, &|verdict| {
        verdict.refuse_job(&problem.to_string(), owed)
    })
}

/// Tells Slurm what is owed. The hook fails if that is a drain, or if Slurm cannot be told.
fn finish(on: &dyn Surroundings, verdict: &Verdict, setting: OnNodeFault) -> Exit {
    let Some(refusal) = verdict.status().refusal() else {
        return Exit::Done;
    };
    let can_fail = refusal
        .owed
        .is_some_and(|owed| owed.fails_hook_if_untold(setting));
    let told = if can_fail {
        tell_slurm::stop_job(on, verdict, Caller::Prolog)
    } else {
        tell_slurm::keep_trying_to_stop_job(on, verdict)
    };
    match (refusal.owed, told) {
        (Some(Owed::Drain(_)), _) => Exit::NodeFault(refusal.text.clone()),
        (_, Err(error)) if can_fail => Exit::NodeFault(format!(
            "the controller cannot be told ({error}) that the job is refused: {}",
            refusal.text
        )),
        _ => Exit::Tell(refusal.text.clone()),
    }
}
