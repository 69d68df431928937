//! What the running slurmd knows of this node. It is captured when slurmd starts, because the files on disk may
//! change afterwards while slurmd goes on with what it read.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use gpu_mode_common::jobs::Jobs;
use gpu_mode_common::verdict::Verdict;
use gpu_mode_common::{NODE_FILE, RUN_DIR, files};
use serde::{Deserialize, Serialize};

use super::conf::Conf;
use super::controller::Controller;
use super::gres_list::GresList;
use super::slurmd::{self, Slurmd};
use super::{hostlist, plugstack};
use crate::allocation::{Allocation, Device, Layout, Part, uncertain};
use crate::gpu::{Position, Uuid};
use crate::problem::Problem;
use crate::util::{run_path, short_hostname};

/// From this release on slurmd restarts to reload, which runs the capture again. Before, no hook tells of a reload.
const RELOAD_RESTARTS: (u32, u32) = (23, 11);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub slurmd: Slurmd,
    pub release: (u32, u32),
    pub slurm_conf: PathBuf,
    pub gres: GresList,
    pub layout: Layout,
    pub prolog_at_allocation: bool,
    pub run_in_job: bool,
    /// The plugin's arguments, for a helper that a `Prolog=` script starts.
    pub disabled: bool,
    pub fail_job: bool,
    /// The configuration files, with their change times in nanoseconds.
    stamps: Vec<(PathBuf, Option<u64>)>,
    /// The files have changed, and slurmd may or may not have reloaded them.
    pub in_doubt: bool,
}

fn stamp(path: &Path) -> Option<u64> {
    std::fs::metadata(path).ok().map(|metadata| metadata.ctime() as u64 * 1_000_000_000 + metadata.ctime_nsec() as u64)
}

fn restart_slurmd(why: impl std::fmt::Display) -> Problem {
    uncertain(format!("{why}; an admin must restart slurmd"))
}

impl Node {
    /// Learns what a slurmd started now would know.
    pub fn read(slurmd: Slurmd, slurm_conf: &Path) -> Result<Node, Problem> {
        let conf = Conf::read(slurm_conf)?;
        let cgroup = Conf::beside(slurm_conf, "cgroup.conf")?;
        let gres_conf = Conf::beside(slurm_conf, "gres.conf")?;
        let files = [&conf, &cgroup, &gres_conf].into_iter().flat_map(|conf| &conf.files);
        let stamps = files.map(|path| (path.clone(), stamp(path))).collect();
        let gres = slurmd.gres_list(slurm_conf).map_err(restart_slurmd)?;
        let plugins = plugstack::read(&plugstack::path(slurm_conf, &conf));
        let args = plugins.iter().find(|entry| entry.is_ours()).map(plugstack::Entry::args);
        let alias = || Controller::beside(Some(&slurmd.program), Some(slurm_conf)).ok()?.own_node_name();
        Ok(Node {
            name: slurmd.node_name().or_else(alias).unwrap_or_else(short_hostname),
            release: slurmd::release_of(&slurmd.program, slurm_conf)?,
            slurm_conf: slurm_conf.to_owned(),
            layout: gres.layout(conf.confines_devices(&cgroup)),
            prolog_at_allocation: conf.prolog_at_allocation(),
            run_in_job: conf.lists("PrologFlags", &["RunInJob"]),
            disabled: args.as_ref().is_some_and(|args| args.disabled),
            fail_job: args.is_some_and(|args| args.on_node_fault == "fail-job"),
            in_doubt: false,
            slurmd,
            gres,
            stamps,
        })
    }

    pub fn store(&self) -> std::io::Result<()> {
        Jobs::default().prepare()?;
        files::replace(&run_path(NODE_FILE), &serde_json::to_vec(self)?, 0o644)
    }

    pub fn load(run_dir: &Path) -> Option<Node> {
        serde_json::from_slice(&files::read_trusted(&run_dir.join(NODE_FILE)).ok()??).ok()
    }

    pub fn stored() -> Option<Node> {
        Node::load(Path::new(RUN_DIR))
    }

    /// Whether slurmd may have read other files than the capture did.
    fn may_have_reloaded(&self) -> bool {
        self.release < RELOAD_RESTARTS && self.stamps.iter().any(|(path, then)| stamp(path) != *then)
    }

    pub fn same_setup(&self, other: &Node) -> bool {
        (&self.gres, &self.layout, self.prolog_at_allocation)
            == (&other.gres, &other.layout, other.prolog_at_allocation)
    }

    /// Captures now what was missed at slurmd's start, which is right only if no file has changed since.
    fn capture_late(slurm_conf: &Path) -> Result<Node, Problem> {
        let missed = || restart_slurmd("slurmd's GRES list was not captured when it started");
        let (pid, slurmd) = Slurmd::ancestor().ok_or_else(missed)?;
        let started = slurmd::start_time(pid).ok_or_else(missed)?;
        let node = Node::read(slurmd, slurm_conf)?;
        // Start times are rounded to a tick.
        let newer = |changed: u64| UNIX_EPOCH + Duration::from_nanos(changed) > started + Duration::from_millis(20);
        if node.stamps.iter().any(|(_, changed)| changed.is_some_and(newer)) {
            return Err(missed());
        }
        let _ = node.store();
        Ok(node)
    }

    /// The node as slurmd has it now. It is looked at again only from `outside_job`, where no cgroup hides GPUs.
    pub fn current(slurm_conf: &Path, outside_job: bool) -> Result<Node, Problem> {
        let Some(mut node) = Node::stored() else { return Node::capture_late(slurm_conf) };
        if outside_job && !node.in_doubt && node.may_have_reloaded() {
            let now = Node::read(node.slurmd.clone(), &node.slurm_conf)?;
            node = if now.same_setup(&node) { now } else { Node { in_doubt: true, ..node } };
            let _ = node.store();
        }
        if node.in_doubt {
            return Err(restart_slurmd("the node's GPU set-up was edited after slurmd started"));
        }
        Ok(node)
    }

    /// Whether the prolog's environment can be believed, so that a job costs no call to the controller.
    pub fn is_ordinary(&self) -> bool {
        self.prolog_at_allocation && self.gres.types.len() <= 1 && !self.gres.has_sharing
    }

    /// What the positions and UUIDs in a verdict amount to.
    pub fn allocation_of(&self, verdict: &Verdict) -> Result<Allocation, Problem> {
        let numbers =
            if verdict.positions.is_empty() { Some(Vec::new()) } else { hostlist::numbers(&verdict.positions) };
        let numbers = numbers.ok_or_else(|| restart_slurmd("SLURM_JOB_GPUS is not understood"))?;
        let positions: Vec<Position> = numbers.into_iter().map(Position).collect();
        let devices = positions.iter().map(|at| self.layout.device(*at)).collect::<Result<Vec<_>, _>>()?;
        let names: Vec<&str> = verdict.cuda_devices.split(',').collect();
        let mig =
            devices.iter().any(|it| matches!(it, Device::Mig(_))) || names.iter().any(|it| it.starts_with("MIG-"));
        let named = names.len() == positions.len() && names.iter().all(|name| name.starts_with("GPU-"));
        Ok(Allocation {
            layout: self.layout.clone(),
            uuids: names.iter().filter(|_| named).map(|name| Uuid((*name).to_owned())).collect(),
            positions,
            part: mig.then_some(Part::Mig),
        })
    }
}
