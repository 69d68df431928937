//! Which jobs are on this node, and which GPUs they leave idle. The verdicts and slurmstepd tell
//! that, so the controller is asked only about a job that they leave in doubt.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use gpu_mode_core::allocation::Allocation;
use gpu_mode_core::gpu::Position;
use gpu_mode_core::node::Node;
use gpu_mode_core::owner::RunId;
use gpu_mode_hooks::System;
use gpu_mode_job::verdict::{Known, Verdict};
use gpu_mode_slurm::controller::commands::{Commands, TimeLimits};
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

/// Those of these jobs that are still on this node.
pub fn still_here(system: &dyn System, jobs: &BTreeSet<u32>) -> io::Result<BTreeSet<u32>> {
    if jobs.is_empty() {
        return Ok(BTreeSet::new());
    }
    let node = named_node(system)?;
    let slurm = system.slurm(None, TimeLimits::NO_WAITING)?;
    queries::still_on(&*slurm, &node.name, jobs)
}

/// The node's jobs, each with its GPUs. A job that has `None` may be on any.
struct Occupants {
    node: Node,
    jobs: BTreeMap<u32, Option<Vec<Position>>>,
    /// Every step has answered, so no other job has a process here.
    is_complete: bool,
}

fn positions_by(node: &Node, verdict: &Verdict) -> Option<Vec<Position>> {
    let gpus = verdict.gpus();
    let is_known = match gpus.known {
        Known::Exactly => true,
        Known::FromProlog => node.is_ordinary() || gpus.positions.is_empty(),
        Known::NotAtAll => false,
    };
    let allocation = node.allocation_of(gpus).ok().filter(|_| is_known)?;
    Some(allocation.positions)
}

impl Occupants {
    /// A job has a process and no verdict if it started before gpu-mode was switched on.
    fn find(system: &dyn System, slurm: &dyn Commands) -> io::Result<Occupants> {
        let node =
            setup::for_admin(system.run_dir(), &stored_node(system)?).map_err(io::Error::other)?;
        let with_processes = queries::with_processes_on(slurm, &node.name)?;
        let is_complete = with_processes.is_some();
        let mut jobs =
            BTreeMap::from_iter(with_processes.into_iter().flatten().map(|id| (id, None)));
        for verdict in system.jobs().live() {
            jobs.insert(verdict.facts().job_id, positions_by(&node, &verdict));
        }
        Ok(Occupants {
            node,
            jobs,
            is_complete,
        })
    }

    /// The whole GPUs that no job has, even in part.
    fn idle_gpus(self) -> Allocation {
        let mut positions = self.node.layout.whole_positions();
        if !self.is_complete {
            positions.clear();
        }
        for taken in self.jobs.values() {
            match taken {
                Some(taken) if !self.node.no_consume => positions.retain(|at| !taken.contains(at)),
                Some(_) | None => positions.clear(),
            }
        }
        Allocation {
            layout: self.node.layout,
            positions,
            ..Allocation::default()
        }
    }
}

/// The GPUs that this node itself knows to be idle, once the jobs that are `over` have let go.
pub fn known_idle_gpus(system: &dyn System, over: &[RunId]) -> io::Result<Allocation> {
    let slurm = system.slurm(None, TimeLimits::NO_WAITING)?;
    let mut occupants = Occupants::find(system, &*slurm)?;
    for run in over {
        if system.jobs().read_run(run.job_id, run.run).is_some() {
            occupants.jobs.remove(&run.job_id);
        }
    }
    Ok(occupants.idle_gpus())
}

/// The GPUs that a selftest may take. The controller is asked for those of a job that has left no
/// record of them.
pub fn gpus_free_to_test(system: &dyn System) -> io::Result<Allocation> {
    let slurm = system.slurm(None, TimeLimits::NO_WAITING)?;
    let mut occupants = Occupants::find(system, &*slurm)?;
    let node = &occupants.node;
    let sees_every_job = node.prolog_at_allocation && !node.disabled;
    if !sees_every_job && queries::has_any_job(&*slurm, &node.name)? {
        return Err(io::Error::other(
            "this node has jobs, and our prolog does not run when a job is allocated; drain the \
             node and wait for them to end",
        ));
    }
    for (job_id, taken) in occupants.jobs.iter_mut().filter(|(_, it)| it.is_none()) {
        let gres = queries::job_gres(&*slurm, *job_id, &node.name).ok();
        *taken = gres.filter(|it| it.part.is_none()).map(|it| it.gpus);
    }
    Ok(occupants.idle_gpus())
}
