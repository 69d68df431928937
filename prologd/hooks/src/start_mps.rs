//! When a job's MPS daemon is started, checked and removed, and what follows if it does not work.
//! Nothing here drains a node.

use gpu_mode_core::cause::Cause;
use gpu_mode_core::consequence::Caller;
use gpu_mode_core::gpu::{GpuId, Uuid};
use gpu_mode_core::node::Node;
use gpu_mode_core::owner::OwnerId;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::util::join;
use gpu_mode_job::exit::Exit;
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::mps::{BY_MINOR, BY_POSITION};
use gpu_mode_job::plugin_args::OnNodeFault;
use gpu_mode_job::verdict::{Known, Verdict};

use crate::refusal;
use crate::system::System;

fn records_are_lost() -> Problem {
    Problem::new(
        Cause::Mps,
        "this node has lost its records of the job's GPUs",
    )
    .advise("submit the job again")
}

/// The job's GPUs in NVML's order, which is that of their PCI addresses.
fn held_gpus(system: &dyn System, verdict: &Verdict) -> Result<Vec<GpuId>, Problem> {
    let ledger = system.ledger()?;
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
fn numbered_gpus(node: &Node, verdict: &Verdict, gpus: &[GpuId]) -> Result<String, Problem> {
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

/// Makes sure that the job has a daemon that answers. Returns its GPUs, for the plugin.
pub fn serve(system: &dyn System, verdict: &Verdict) -> Result<String, Problem> {
    let (node, gpus) = (
        system.stored_node().ok_or_else(records_are_lost)?,
        held_gpus(system, verdict)?,
    );
    let uuids: Vec<Uuid> = gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
    system.mps().ensure(verdict.facts(), &uuids)?;
    numbered_gpus(&node, verdict, &gpus)
}

/// Starts the daemon before any task does, and refuses the job if that fails.
pub fn in_extern_step(system: &dyn System, job_id: u32) -> Exit {
    let Some(mut verdict) = system.jobs().read(job_id) else {
        return Exit::Done;
    };
    if verdict.status().in_force == Some(JobMode::Mps) {
        if let Err(problem) = serve(system, &verdict) {
            verdict = refusal::refuse_job(
                system,
                &verdict,
                &problem.into(),
                Caller::Prolog,
                OnNodeFault::FailJob,
            );
        }
    }
    // The refusal may be that of a first run of this hook, which was killed.
    refusal::keep_trying_to_tell_slurm(system, &verdict);
    Exit::Done
}

/// For a job that is over. What cannot be removed is left to `reconcile`.
pub fn remove(system: &dyn System, job_id: u32) {
    if !system.mps().jobs().contains(&job_id) {
        return;
    }
    let removed = system.mps().remove(job_id);
    if let Err(error) = removed {
        system.log_error(job_id, &format!("cannot remove its MPS folder: {error}"));
    }
}
