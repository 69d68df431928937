//! `gpu-mode unset-gpu`: the task hook runs this when a task can open a GPU that was not set for
//! its job.
//!
//! The GPUs that were set are then not known to be the job's, so they go back at once. As for any
//! step, nothing here drains a node.

use gpu_mode_job::cause::Cause;
use gpu_mode_job::device_check::unset_gpu_cause;

use gpu_mode_core::allocation::uncertain;
use gpu_mode_core::owner::RunId;
use gpu_mode_core::policy::Source;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::Request;

use crate::exit::Exit;
use crate::surroundings::Surroundings;
use crate::{due, give_mode, late_refusal};

/// The job and step are Slurm's, and the minor number is what the task hook found.
#[derive(clap::Args)]
pub struct UnsetGpu {
    job_id: u32,
    step_id: u32,
    minor: u32,
}

pub fn run(on: &dyn Surroundings, found: &UnsetGpu) -> Exit {
    let jobs = on.jobs();
    // Every task of the step comes here, and the first settles it.
    let verdict = jobs.read(found.job_id);
    let Some(verdict) = verdict.filter(|verdict| verdict.status().device_check.is_some()) else {
        return Exit::Done;
    };
    let problem = Problem::new(Cause::Uncertain, unset_gpu_cause(found.minor));
    let (text, grant) = (problem.to_string(), late_refusal::grant_of(on, &verdict));
    let is_only_a_steps = grant.is_some_and(|grant| grant.source == Source::Step);
    if is_only_a_steps && !verdict.status().has_default {
        give_mode::put_on_record(on, &verdict, grant, &problem);
        jobs.change_or_assume(&verdict, &|verdict| {
            verdict.take_back_steps_mode(found.step_id, &text)
        });
    } else {
        late_refusal::refuse_for_task(on, &verdict, found.step_id, &problem);
    }
    // If this fails, the epilog tries again.
    on.have_done(&Request::Release(RunId::from(verdict.facts())));
    Exit::Tell(text)
}

/// `gpu-mode untold-gpus`: a task has GPUs, although its job's prolog was told of none. The controller
/// does not know which they are either.
pub fn untold_gpus(on: &dyn Surroundings, job_id: u32, step_id: u32) -> Exit {
    let has_nvidia = on.stored_node().is_some_and(|node| node.has_nvidia());
    let Some(verdict) = on.jobs().read(job_id).filter(|_| has_nvidia) else {
        return Exit::Done;
    };
    let status = verdict.status();
    if !status.is_due_mode() && !due::may_have_default(on, &verdict, None) {
        return Exit::Done;
    }
    let problem = uncertain(
        "Slurm told the prolog of none, as it can just after a restart of the controller",
    )
    .advise("submit it again");
    // A step that has named a mode fails alone, and only the first task refuses a job.
    if !status.is_stage && status.owed().is_none() {
        late_refusal::refuse_for_task(on, &verdict, step_id, &problem);
    }
    Exit::Tell(problem.to_string())
}
