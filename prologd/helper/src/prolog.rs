//! `gpu-mode prolog`: gets the job its mode, or has it stopped, and leaves the verdict that its
//! tasks will read.
//!
//! Each run goes on from the stored verdict, so a second one finishes whatever the first was killed
//! in.

use gpu_mode_common::cause::Cause;
use gpu_mode_common::consequence::{Asker, OnNodeFault};
use gpu_mode_common::mode::JobMode;
use gpu_mode_common::stopping::Caller;
use gpu_mode_common::verdict::{Owed, State, Verdict, default_missed, requested_mode};
use gpu_mode_shared::allocation::Allocation;
use gpu_mode_shared::gpu::Inventory;
use gpu_mode_shared::policy::{Grant, Source};
use gpu_mode_shared::problem::Problem;
use gpu_mode_shared::protocol::Request;

use crate::exit::Exit;
use crate::give_mode::{self, Denial, ModeRequest};
use crate::mps_hooks;
use crate::surroundings::Surroundings;
use crate::tell_slurm::{self, StartedBy};

const NOT_CHECKED: &str = "this job's GPUs could not be checked for an earlier job's mode";

/// The plugin's arguments.
struct HookSettings {
    is_disabled: bool,
    started_by: StartedBy,
    on_node_fault: OnNodeFault,
}

impl HookSettings {
    /// The plugin passes `on_node_fault`. A `Prolog=` script goes by what slurmd read.
    fn load(on: &dyn Surroundings, from_plugin: Option<OnNodeFault>) -> HookSettings {
        if let Some(on_node_fault) = from_plugin {
            return HookSettings {
                is_disabled: false,
                started_by: StartedBy::plugin(on),
                on_node_fault,
            };
        }
        let node = on.stored_node();
        HookSettings {
            is_disabled: node.as_ref().is_some_and(|node| node.disabled),
            started_by: StartedBy::Other,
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
    finish(on, &verdict, settings.started_by)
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

/// Settles the verdict of a prolog that has panicked.
pub fn after_crash(on: &dyn Surroundings, problem: &Problem) -> Exit {
    let Some(fresh) = Verdict::from_prolog(&|name| on.variable(name)) else {
        return Exit::NoJob;
    };
    let verdict = on.jobs().begin(&fresh).unwrap_or(fresh);
    let verdict = deny(
        on,
        &verdict,
        None,
        &problem.clone().into(),
        OnNodeFault::default(),
    );
    finish(on, &verdict, StartedBy::Other)
}

fn asked_by(verdict: &Verdict) -> Option<Grant> {
    let mode = verdict.status().named?;
    Some(Grant {
        mode,
        source: Source::Option,
    })
}

/// Returns the verdict as it stands afterwards.
fn settle(on: &dyn Surroundings, verdict: Verdict, setting: OnNodeFault) -> Verdict {
    restore_earlier_run(on, &verdict);
    if let Err(junk) = requested_mode(&|name| on.variable(name)) {
        return deny(
            on,
            &verdict,
            None,
            &Problem::new(Cause::BadValue, junk.to_string()).into(),
            setting,
        );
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
            .change_or_assume(&verdict, &|verdict| verdict.run_without_mode(None));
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
    let has_capture = on.run_dir().join(gpu_mode_common::NODE_FILE).exists();
    !has_capture
        && on.ledger().is_ok_and(|ledger| ledger.holdings.is_empty())
        && !on.site_has_default()
}

/// Stores what follows from a denial, and puts it on record.
fn deny(
    on: &dyn Surroundings,
    verdict: &Verdict,
    allocation: Option<&Allocation>,
    denial: &Denial,
    setting: OnNodeFault,
) -> Verdict {
    let (problem, asked) = (denial.problem(), asked_by(verdict));
    let has_asked = asked.is_some() || problem.cause == Cause::BadValue;
    let asker = if has_asked {
        Asker::JobWithMode
    } else {
        Asker::JobWithoutMode
    };
    let owed = Owed::after(problem.cause, asker, setting);
    let notice = match owed {
        Some(_) => None,
        None => notice_for(on, verdict, allocation, problem),
    };
    let concerns_the_job = owed.is_some() || notice.is_some();
    if matches!(denial, Denial::Helpers(_)) && concerns_the_job {
        give_mode::put_on_record(on, verdict, asked, problem);
    }
    on.jobs().change_or_assume(verdict, &|verdict| match owed {
        Some(owed) => verdict.refuse_job(&problem.to_string(), owed),
        None => verdict.run_without_mode(notice.clone()),
    })
}

/// What a job that named no mode has to know of a problem. Only the daemon knows which jobs have a
/// default.
fn notice_for(
    on: &dyn Surroundings,
    verdict: &Verdict,
    allocation: Option<&Allocation>,
    problem: &Problem,
) -> Option<String> {
    let has_leftovers = match allocation {
        Some(allocation) => {
            let minors = allocation.likely_minors(Inventory::load(on.run_dir()).as_ref());
            on.ledger().unwrap_or_default().has_leftovers_for(
                verdict.facts().into(),
                allocation.part,
                &minors,
            )
        }
        None => has_ended_holdings(on),
    };
    if has_leftovers {
        return Some(format!(
            "an earlier job's mode may still be on this job's GPUs: {problem}"
        ));
    }
    let is_in_doubt = allocation.is_none() && give_mode::may_meet_leftovers(on, verdict);
    let missed = on
        .site_has_default()
        .then(|| default_missed(&problem.to_string()));
    match missed {
        Some(missed) if is_in_doubt => Some(format!("{NOT_CHECKED}, and {missed}")),
        None if is_in_doubt => Some(format!("{NOT_CHECKED}: {problem}")),
        missed => missed,
    }
}

/// Whether any GPU of this node is still in the mode of a job that is over.
fn has_ended_holdings(on: &dyn Surroundings) -> bool {
    let (ledger, jobs) = (on.ledger().unwrap_or_default(), on.jobs());
    ledger
        .holdings
        .iter()
        .any(|holding| !holding.guest && holding.is_over(&jobs))
}

/// Tells Slurm what is owed, and fails the hook if that is a drain.
fn finish(on: &dyn Surroundings, verdict: &Verdict, started_by: StartedBy) -> Exit {
    let Some(refusal) = verdict.status().refusal() else {
        return Exit::Done;
    };
    let _ = tell_slurm::stop_job(on, verdict, Caller::Prolog, started_by);
    match refusal.owed {
        Some(Owed::Drain(_)) => Exit::NodeFault(refusal.text.clone()),
        _ => Exit::Tell(refusal.text.clone()),
    }
}
