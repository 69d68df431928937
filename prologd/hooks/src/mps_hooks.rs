//! When a job's MPS daemon is started, checked and removed, and what follows if it does not work.
//! Nothing here drains a node.

use gpu_mode_core::gpu::{GpuId, Uuid};
use gpu_mode_core::owner::OwnerId;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::util::join;
use gpu_mode_job::cause::Cause;
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::mps::{BY_MINOR, BY_POSITION};
use gpu_mode_job::stopping::EXTERN_STEP_ID;
use gpu_mode_job::verdict::{Known, Verdict};
use gpu_mode_slurm::node::Node;

use crate::exit::Exit;
use crate::surroundings::Surroundings;
use crate::tell_slurm;
use crate::{give_mode, late_refusal};

/// The ids are Slurm's.
#[derive(clap::Args)]
pub struct MpsStep {
    job_id: u32,
    step_id: u32,
}

fn records_are_lost() -> Problem {
    Problem::new(
        Cause::Mps,
        "this node has lost its records of the job's GPUs",
    )
    .advise("submit the job again")
}

/// The job's GPUs in NVML's order, which is that of their PCI addresses.
fn held_gpus(on: &dyn Surroundings, verdict: &Verdict) -> Result<Vec<GpuId>, Problem> {
    let ledger = on.ledger()?;
    let holding = ledger
        .get(OwnerId::Job(verdict.facts().into()))
        .filter(|_| verdict.gpus().known == Known::Exactly);
    let mut gpus: Vec<GpuId> = holding
        .ok_or_else(records_are_lost)?
        .gpu_ids()
        .into_iter()
        .cloned()
        .collect();
    gpus.sort_by_key(|gpu| gpu.pci.0.to_ascii_uppercase());
    Ok(gpus)
}

/// What the plugin needs to name a task's GPUs by UUID. Without a device cgroup, a position is
/// NVML's index.
fn ready_answer(node: &Node, verdict: &Verdict, gpus: &[GpuId]) -> Result<String, Problem> {
    let (kind, numbers): (_, Vec<u32>) = if node.layout.confined {
        (BY_MINOR, gpus.iter().map(|gpu| gpu.minor.0).collect())
    } else {
        let mut positions = node.allocation_of(verdict.gpus())?.positions;
        positions.sort();
        (
            BY_POSITION,
            positions.iter().map(|position| position.0).collect(),
        )
    };
    let pairs = numbers
        .iter()
        .zip(gpus)
        .map(|(number, gpu)| format!("{number}={}", gpu.uuid));
    Ok(format!("{kind}{}", join(pairs, ",")))
}

fn serve(on: &dyn Surroundings, verdict: &Verdict, step_id: u32) -> Result<String, Problem> {
    let (node, gpus) = (
        on.stored_node().ok_or_else(records_are_lost)?,
        held_gpus(on, verdict)?,
    );
    let uuids: Vec<Uuid> = gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
    on.ensure_mps(verdict.facts(), step_id, &uuids)?;
    ready_answer(&node, verdict, &gpus)
}

/// Starts the daemon before any task does. Returns the verdict if that has refused the job.
pub fn start(on: &dyn Surroundings, verdict: &Verdict) -> Option<Verdict> {
    if verdict.status().in_force != Some(JobMode::Mps) {
        return None;
    }
    let problem = serve(on, verdict, EXTERN_STEP_ID).err()?;

    Some(late_refusal::refuse_job(on, verdict, &problem))
}

/// Every task of a step comes here. The first settles it, and the others find its answer.
fn before_task(on: &dyn Surroundings, verdict: &Verdict, step_id: u32) -> String {
    let status = verdict.status();
    if let Some(refused) = status
        .refused_steps
        .iter()
        .find(|step| step.step_id == step_id)
    {
        return refused.text.clone();
    }
    if status.in_force != Some(JobMode::Mps) {
        return Problem::overtaken().to_string();
    }
    let problem = match serve(on, verdict, step_id) {
        Ok(answer) => return answer,
        Err(problem) => problem,
    };
    let text = problem.to_string();
    give_mode::put_on_record(on, verdict, late_refusal::grant_of(on, verdict), &problem);
    on.jobs()
        .change_or_assume(verdict, &|verdict| verdict.refuse_step(step_id, &text));
    text
}

/// `gpu-mode mps-step`, which the plugin runs in the extern step and before each task.
pub fn run(on: &dyn Surroundings, step: &MpsStep) -> Exit {
    let Some(verdict) = on.jobs().read(step.job_id) else {
        return Exit::Tell(records_are_lost().to_string());
    };
    if step.step_id != EXTERN_STEP_ID {
        return Exit::Tell(before_task(on, &verdict, step.step_id));
    }
    // The refusal may be that of a first run, which was killed.
    let verdict = start(on, &verdict).unwrap_or(verdict);
    if verdict.status().owed().is_some() {
        // Slurm takes the prolog to last until the extern step has started.
        let _ = tell_slurm::keep_trying_to_stop_job(on, &verdict);
    }
    Exit::Done
}

/// For a job that is over. What cannot be removed is left to `reconcile`.
pub fn remove(on: &dyn Surroundings, job_id: u32) {
    if !on.jobs_with_mps().contains(&job_id) {
        return;
    }
    let removed = on.remove_mps(job_id);
    if let Err(error) = removed {
        on.log_error(job_id, &format!("cannot remove its MPS folder: {error}"));
    }
}
