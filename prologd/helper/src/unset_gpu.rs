//! `gpu-mode unset-gpu`: the task hook runs this when a task can open a GPU that was not set for its job.
//!
//! The GPUs that were set are then not known to be the job's, so they go back at once. As for any step, nothing here
//! drains a node.

use std::path::Path;

use gpu_mode_common::RUN_DIR;
use gpu_mode_common::device_check::unset_gpu_cause;
use gpu_mode_common::jobs::Jobs;
use gpu_mode_common::verdict::{Outcome, Verdict, default_missed};

use crate::{Ending, aftermath, grant};
use gpu_mode_shared::client::Control;
use gpu_mode_shared::ledger::{Ledger, RunId};
use gpu_mode_shared::policy::{Grant, Source};
use gpu_mode_shared::problem::Cause;
use gpu_mode_shared::protocol::Request;

/// The job and step are Slurm's, and the minor number is what the task hook found.
#[derive(clap::Args)]
pub struct UnsetGpu {
    job_id: u32,
    step_id: u32,
    minor: u32,
}

/// The job's mode, and who chose it. A job that was thought to have no GPU is not in the ledger.
fn grant_of(verdict: &Verdict) -> Option<Grant> {
    let ledger = Ledger::load(Path::new(RUN_DIR)).unwrap_or_default();
    let held = ledger.get(RunId::of(verdict)).map(|holding| holding.grant);
    held.or(verdict.named.map(|mode| Grant {
        mode,
        source: Source::Option,
    }))
}

pub fn run(found: &UnsetGpu) -> Ending {
    let jobs = Jobs::default();
    // Every task of the step comes here, and the first settles it.
    let Some(mut verdict) = jobs
        .read(found.job_id)
        .filter(|verdict| verdict.device_check.is_some())
    else {
        return Ending::Done;
    };
    let problem = Cause::Uncertain.says(unset_gpu_cause(found.minor));
    let grant = grant_of(&verdict);
    match grant.map(|grant| grant.source) {
        Some(Source::Option) => {}
        Some(Source::Step) => {
            verdict.named = None;
            verdict.notices.clear();
            verdict.refused_step = Some((found.step_id, problem.text.clone()));
        }
        _ => verdict.notices = vec![default_missed(&problem.text)],
    }
    verdict.go_without(problem.text.clone());
    let stored = jobs.write(&verdict);
    jobs.retell(found.job_id);
    grant::put_on_record(&verdict, grant, &problem);

    // If this fails, the epilog tries again.
    let _ =
        Control::open().and_then(|mut daemon| daemon.ask(&Request::Release(RunId::of(&verdict))));
    if matches!(verdict.outcome, Outcome::Refused(_)) {
        aftermath::end_job_soon(&verdict, &problem, stored.is_ok());
    }
    Ending::Trouble(problem)
}
