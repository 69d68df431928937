//! What the admin commands ask the controller about this node, which the daemon cannot.

use std::collections::BTreeSet;
use std::io;

use gpu_mode_core::allocation::Allocation;
use gpu_mode_core::gpu::Position;
use gpu_mode_core::node::Node;
use gpu_mode_hooks::System;
use gpu_mode_job::verdict::Known;
use gpu_mode_slurm::controller::commands::{Commands, TimeLimits};
use gpu_mode_slurm::controller::job_gres::JobGres;
use gpu_mode_slurm::controller::queries;
use gpu_mode_slurm::slurmd::setup;

fn stored_node(system: &dyn System) -> io::Result<Node> {
    system.stored_node().ok_or_else(|| {
        io::Error::other("slurmd has not started with the plugin; run `gpu-mode doctor`")
    })
}

/// The stored node, with Slurm's name for it.
pub fn named_node(system: &dyn System) -> io::Result<Node> {
    setup::completed(&stored_node(system)?).map_err(io::Error::other)
}

/// The jobs that are on this node, by their processes or by the controller.
pub fn running(system: &dyn System) -> io::Result<BTreeSet<u32>> {
    let node = named_node(system)?;
    queries::jobs_on(&*system.slurm(None, TimeLimits::NO_WAITING)?, &node.name)
}

/// `None` if the job may be on any GPU: it has a share, is just starting or ending, or its text
/// hides its GPUs.
fn positions_of(
    system: &dyn System,
    slurm: &dyn Commands,
    node: &Node,
    job_id: u32,
) -> io::Result<Option<Vec<Position>>> {
    let verdict = system.jobs().read(job_id);
    if let Some(verdict) = verdict {
        let is_known = match verdict.gpus().known {
            Known::Exactly => true,
            Known::FromProlog => node.is_ordinary(),
            Known::NotAtAll => false,
        };
        if is_known {
            let allocation = node
                .allocation_of(verdict.gpus())
                .map_err(io::Error::other)?;
            return Ok(Some(allocation.positions));
        }
    }
    Ok(match queries::job_gres(slurm, job_id, &node.name) {
        Ok(JobGres {
            gpus, part: None, ..
        }) => Some(gpus),
        Ok(_) | Err(_) => None,
    })
}

/// The whole GPUs that no job has, even in part.
pub fn idle_gpus(system: &dyn System) -> io::Result<Allocation> {
    let node =
        setup::for_admin(system.run_dir(), &stored_node(system)?).map_err(io::Error::other)?;
    let slurm = system.slurm(None, TimeLimits::NO_WAITING)?;
    // A node's GresUsed would be one call, but for GPUs with no type it gives a count and no
    // positions.
    let jobs = queries::jobs_on(&*slurm, &node.name)?;
    if node.no_consume && !jobs.is_empty() {
        return Ok(Allocation::default());
    }
    let mut positions = node.layout.whole_positions();
    for job_id in jobs {
        let Some(taken) = positions_of(system, &*slurm, &node, job_id)? else {
            return Ok(Allocation::default());
        };
        positions.retain(|position| !taken.contains(position));
    }
    Ok(Allocation {
        layout: node.layout,
        positions,
        ..Allocation::default()
    })
}
