//! `gpu-mode unset-gpu`: the task hook runs this when a task can open a GPU that was not set for
//! its job.
//!
//! The GPUs that were set are then not known to be the job's, so they go back at once. As for any
//! step, nothing here drains a node.

use gpu_mode_common::cause::Cause;
use gpu_mode_common::device_check::unset_gpu_cause;
use gpu_mode_common::verdict::{Verdict, default_missed};
use gpu_mode_shared::owner::{OwnerId, RunId};
use gpu_mode_shared::policy::{Grant, Source};
use gpu_mode_shared::problem::Problem;
use gpu_mode_shared::protocol::Request;

use crate::exit::Exit;
use crate::surroundings::Surroundings;
use crate::{give_mode, late_refusal};

/// The job and step are Slurm's, and the minor number is what the task hook found.
#[derive(clap::Args)]
pub struct UnsetGpu {
    job_id: u32,
    step_id: u32,
    minor: u32,
}

/// The job's mode, and who chose it. A job that was thought to have no GPU is not in the ledger.
fn grant_of(on: &dyn Surroundings, verdict: &Verdict) -> Option<Grant> {
    let ledger = on.ledger().unwrap_or_default();
    let holding = ledger.get(OwnerId::Job(verdict.facts().into()));
    let named = verdict.status().named.map(|mode| Grant {
        mode,
        source: Source::Option,
    });
    holding.map(|holding| holding.grant()).or(named)
}

pub fn run(on: &dyn Surroundings, found: &UnsetGpu) -> Exit {
    let jobs = on.jobs();
    // Every task of the step comes here, and the first settles it.
    let verdict = jobs.read(found.job_id);
    let Some(verdict) = verdict.filter(|verdict| verdict.status().device_check.is_some()) else {
        return Exit::Done;
    };
    let problem = Problem::new(Cause::Uncertain, unset_gpu_cause(found.minor));
    let (text, grant) = (problem.to_string(), grant_of(on, &verdict));
    match grant.map(|grant| grant.source) {
        Some(Source::Option) => {
            late_refusal::refuse_for_task(on, &verdict, found.step_id, &problem);
        }
        Some(Source::Step) => {
            give_mode::put_on_record(on, &verdict, grant, &problem);
            jobs.change_or_assume(&verdict, &|verdict| {
                verdict.take_back_steps_mode(found.step_id, &text)
            });
        }
        _ => {
            give_mode::put_on_record(on, &verdict, grant, &problem);
            jobs.change_or_assume(&verdict, &|verdict| {
                verdict.run_without_mode(Some(default_missed(&text)))
            });
        }
    }
    // If this fails, the epilog tries again.
    on.have_done(&Request::Release(RunId::from(verdict.facts())));
    Exit::Tell(text)
}
