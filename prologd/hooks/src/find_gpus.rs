//! Which of slurmd's positions are the job's: from the prolog's environment where that can be
//! believed, and otherwise from the controller.

use gpu_mode_core::allocation::{Allocation, Device, uncertain};
use gpu_mode_core::cause::Cause;
use gpu_mode_core::node::Node;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::util::join;
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::verdict::{Facts, Gpus, Known, Verdict};
use gpu_mode_slurm::controller::commands::TimeLimits;
use gpu_mode_slurm::controller::queries;

use crate::due;
use crate::system::System;

const HETEROGENEOUS_LIMIT: &str = "heterogeneous jobs can name a mode only with PrologFlags=Alloc";
const HETEROGENEOUS_ADVICE: &str = "tell your admin if you need one";

/// The job's GPUs, and what that adds to its verdict. There are none if it would take a call to the
/// controller, and the job has no use for the answer.
pub fn find(
    system: &dyn System,
    node: &Node,
    verdict: &Verdict,
    named: Option<JobMode>,
) -> Result<(Allocation, Gpus), Problem> {
    let told = node.gpus_as_told(verdict);
    if told.known == Known::Exactly || !node.has_nvidia() {
        return Ok((node.allocation_of(&told)?, told));
    }
    let may_have_default = || match system.daemons_policy() {
        Ok(policy) => policy.has_default(),
        Err(_) => due::may_have_default(system, verdict, None),
    };
    if named.is_some() || due::may_meet_leftovers(system, verdict, None) || may_have_default() {
        return ask_controller(system, node, verdict.facts(), told);
    }
    Ok((Allocation::default(), told))
}

/// Takes other vendors' GPUs out of an allocation. Returns what a job that has named a mode is told
/// of those, or of having no GPU at all.
pub fn keep_nvidia(
    allocation: &mut Allocation,
    asked: Option<JobMode>,
) -> Result<Option<String>, Problem> {
    let count = allocation.positions.len();
    let layout = &allocation.layout;
    allocation
        .positions
        .retain(|at| layout.device(*at) != Ok(Device::Foreign));
    match asked {
        None => Ok(None),
        Some(mode) if count == 0 => Ok(Some(format!(
            "--gpu-mode={mode} has no effect, as the job has no GPU on this node; ask for some \
             with --gpus-per-node=N"
        ))),
        Some(_) if allocation.positions.len() == count => Ok(None),
        Some(JobMode::P2p) => Ok(Some(
            "the job has GPUs that are not NVIDIA's and have no compute mode, so none was set there"
                .to_owned(),
        )),
        Some(mode) => Err(Problem::new(
            Cause::NotNvidia,
            format!("the job has GPUs that are not NVIDIA's and have no {mode} mode"),
        )
        .advise("drop --gpu-mode")),
    }
}

/// Without `PrologFlags=Alloc`, a step starts a later component's prolog, with the first
/// component's mode or none. Returns the notice for a component that may have named one.
pub fn check_heterogeneous(node: &Node, verdict: &Verdict) -> Result<Option<String>, Problem> {
    let facts = verdict.facts();
    let Some(leader) = facts.het_leader.filter(|_| !node.prolog_at_allocation) else {
        return Ok(None);
    };
    if verdict.status().named.is_some() {
        return Err(
            Problem::new(Cause::Uncertain, HETEROGENEOUS_LIMIT).advise(HETEROGENEOUS_ADVICE)
        );
    }
    let notice = format!(
        "any --gpu-mode of this component was not applied: {HETEROGENEOUS_LIMIT}; \
         {HETEROGENEOUS_ADVICE}"
    );
    Ok(Some(notice).filter(|_| leader != facts.job_id))
}

/// The job's GPUs by the controller's word, and what that adds to the verdict.
fn ask_controller(
    system: &dyn System,
    node: &Node,
    job: &Facts,
    told: Gpus,
) -> Result<(Allocation, Gpus), Problem> {
    let slurm = system.slurm(None, TimeLimits::THROUGH_A_RESTART)?;
    let gres = queries::job_gres(&*slurm, job.job_id, &job.node).map_err(uncertain)?;
    let Some(part) = gres.part else {
        let positions = join(&gres.gpus, ",");
        let cuda_devices = if positions == told.positions {
            told.cuda_devices
        } else {
            String::new()
        };
        let gpus = Gpus {
            positions,
            cuda_devices,
            known: Known::Exactly,
            ..told
        };
        return Ok((node.allocation_of(&gpus)?, gpus));
    };
    // The controller does not say which GPU a share is on. Unless the prolog can be believed, it
    // may be on any: even where gres.conf shares only some GPUs, the controller can spread the
    // shares over all.
    let mut allocation = node.allocation_of(&told)?;
    // A prolog is told of one type only.
    let is_on_one_type =
        node.gres.types.len() <= 1 || (gres.share_items == 1 && gres.gpus.is_empty());
    if !node.prolog_at_allocation || !is_on_one_type || allocation.positions.is_empty() {
        allocation.positions = node.layout.whole_positions();
        allocation.uuids.clear();
    }
    allocation.part = allocation.part.or(Some(part));
    Ok((allocation, told))
}
