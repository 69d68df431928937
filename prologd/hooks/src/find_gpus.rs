//! Which of slurmd's positions are the job's: from the prolog's environment where that can be
//! believed, and otherwise from the controller.

use gpu_mode_core::allocation::{Allocation, uncertain};
use gpu_mode_core::problem::Problem;
use gpu_mode_core::util::join;
use gpu_mode_job::cause::Cause;
use gpu_mode_job::verdict::{Facts, Gpus, Known, Verdict};
use gpu_mode_slurm::controller::commands::TimeLimits;
use gpu_mode_slurm::controller::queries;
use gpu_mode_slurm::node::Node;

use crate::surroundings::Surroundings;

const HETEROGENEOUS_LIMIT: &str = "heterogeneous jobs can name a mode only with PrologFlags=Alloc";
const HETEROGENEOUS_ADVICE: &str = "tell your admin if you need one";

/// What the node's set-up says of the GPUs in the prolog's environment.
pub fn as_told(node: &Node, verdict: &Verdict) -> Gpus {
    let mut gpus = verdict.gpus().clone();
    if node.is_ordinary() {
        gpus.known = Known::Exactly;
    }
    gpus.without_alloc = !node.prolog_at_allocation && verdict.facts().het_leader.is_none();
    gpus
}

pub fn needs_controller(node: &Node, gpus: &Gpus) -> bool {
    node.has_nvidia() && gpus.known != Known::Exactly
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
pub fn ask_controller(
    on: &dyn Surroundings,
    node: &Node,
    job: &Facts,
    told: Gpus,
) -> Result<(Allocation, Gpus), Problem> {
    let slurm = on.slurm(None, TimeLimits::THROUGH_A_RESTART)?;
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
