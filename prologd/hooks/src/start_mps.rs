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
use gpu_mode_job::mps::{BY_MINOR, BY_POSITION};
use gpu_mode_job::plugin_args::OnNodeFault;
use gpu_mode_job::verdict::{Known, Verdict};

use crate::mps::{JobsDaemon, does_not_start, keeper};
use crate::refusal;
use crate::system::{RealSystem, System};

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

/// Makes sure that the job has a daemon. Returns its GPUs, for the plugin.
pub fn serve(system: &dyn System, verdict: &Verdict) -> Result<String, Problem> {
    let (node, gpus) = (
        system.stored_node().ok_or_else(records_are_lost)?,
        held_gpus(system, verdict)?,
    );
    let uuids: Vec<Uuid> = gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
    system.mps().ensure(verdict.facts(), &uuids)?;
    numbered_gpus(&node, verdict, &gpus)
}

/// `keep-mps`. Without a daemon, CUDA would silently run without MPS, so a job that cannot get a new
/// one is stopped.
pub fn keep(daemon: &JobsDaemon) -> Exit {
    let Err(error) = keeper::run(daemon) else {
        return Exit::Done;
    };
    let system: &dyn System = &RealSystem::default();
    if let Some(verdict) = system.jobs().read(daemon.job_id) {
        let denial = does_not_start(error).into();
        let caller = Caller::Reconcile;
        let verdict = refusal::refuse_job(system, &verdict, &denial, caller, OnNodeFault::FailJob);
        // If this fails, the next step or `reconcile` tells Slurm.
        let _ = refusal::tell_slurm(system, &verdict, caller);
    }
    Exit::Done
}

/// For a prolog that has just been given its GPUs. An earlier job whose epilog was skipped has lost
/// them to it, and that job's MPS server would keep it out.
pub fn remove_displaced(system: &dyn System, new: &Verdict) {
    for job_id in system.mps().jobs() {
        let Ok(ledger) = system.ledger() else { return };
        let is_displaced = |old: Verdict| {
            let positions = Vec::from_iter(old.gpus().positions.split(','));
            let holding = ledger.get(OwnerId::Job(old.facts().into()));
            holding.is_none_or(|it| it.gpus.len() < positions.len())
                && new
                    .gpus()
                    .positions
                    .split(',')
                    .any(|it| positions.contains(&it))
        };
        let is_over = match system.jobs().read(job_id) {
            Some(old) => job_id != new.facts().job_id && is_displaced(old),
            None => !ledger.has_job(job_id),
        };
        if is_over {
            remove(system, job_id);
        }
    }
}

/// For a job that is over. What cannot be removed is left to `reconcile`.
pub fn remove(system: &dyn System, job_id: u32) {
    if !system.mps().jobs().contains(&job_id) {
        return;
    }
    if let Err(error) = system.mps().remove(job_id) {
        system.log_error(job_id, &format!("cannot remove its MPS folder: {error}"));
    }
}
