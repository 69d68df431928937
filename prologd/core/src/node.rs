//! What the running slurmd knows of this node. The helper learns that when slurmd starts, and stores
//! it in `node.json`.

use std::fmt;
use std::path::{Path, PathBuf};

use gpu_mode_job::device_check::DeviceCheck;
use gpu_mode_job::jobs::Jobs;
use gpu_mode_job::plugin_args::OnNodeFault;
use gpu_mode_job::verdict::{Gpus, Known, Verdict};
use gpu_mode_job::{NODE_FILE, RUN_DIR, files};
use serde::{Deserialize, Serialize};

use crate::allocation::{Allocation, Layout, uncertain};
use crate::cause::Cause;
use crate::gpu::Minor;
use crate::problem::Problem;
use crate::util::short_hostname;

/// The fields with a default are absent from what the first release stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    /// Empty, as is the GRES list, while it is not known which name the controller gave a `slurmd
    /// -F`.
    pub name: String,
    pub slurmd: Slurmd,
    pub release: Release,
    pub slurm_conf: PathBuf,
    pub gres: GresList,
    pub layout: Layout,
    pub prolog_at_allocation: bool,
    pub run_in_job: bool,
    /// The plugin's arguments, for a helper that a `Prolog=` script starts.
    pub disabled: bool,
    pub fail_job: bool,
    /// The configuration files, with their change times in nanoseconds.
    pub stamps: Vec<(PathBuf, Option<u64>)>,
    /// The files have changed, and slurmd may or may not have reloaded them.
    pub in_doubt: bool,
    /// The node's GPUs are `no_consume`, so Slurm keeps no job to those that its prolog is told of.
    #[serde(default)]
    pub no_consume: bool,
    /// The GPUs that Slurm hands out under another name than `gpu`, and that get no mode.
    #[serde(default)]
    pub other_gres: Vec<Minor>,
    /// Only to notice an edit by. [`Layout::confined`] goes by the plugins that slurmd has loaded.
    #[serde(default)]
    pub files_name_task_cgroup: Option<bool>,
    /// The GPUs that a device cgroup denies to slurmd itself.
    #[serde(default)]
    pub denied_to_slurmd: Option<Vec<Minor>>,
    /// After this long, Slurm kills a prolog and drains the node.
    #[serde(default)]
    pub prolog_timeout_secs: Option<u64>,
    #[serde(default)]
    pub containment: Option<Containment>,
    #[serde(default)]
    pub slurmd_id: Option<ProcessId>,
    /// Says why `slurmd -G` could have written to the node, if it could.
    #[serde(default)]
    pub unprotected: Option<String>,
}

/// What an MPS daemon needs of slurmd.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Containment {
    /// Its tasks would otherwise get neither a daemon nor the way to one.
    #[serde(rename = "plugin_has_mps")]
    pub has_plugin: bool,
}

/// A release of Slurm: its year and its month.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Release(pub u32, pub u32);

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}", self.0, self.1)
    }
}

/// How slurmd was started. This is stored, in a file that everyone can read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slurmd {
    pub program: PathBuf,
    /// Its command line. The first word counts too: under another name, Debian's slurmd skips
    /// autodetection.
    pub words: Vec<String>,
    /// Its `LD_LIBRARY_PATH`, without which the commands of a Slurm under a prefix may not start.
    #[serde(default)]
    pub library_path: Option<String>,
}

/// Tells one process from a later one with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    /// In ticks since the boot.
    pub started: u64,
}

/// The node's GPUs as `slurmd -G` prints them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GresList {
    /// The device files at each position. A MIG instance has several.
    pub files: Vec<Vec<String>>,
    /// The distinct GPU types.
    pub types: Vec<String>,
    /// The files that are also handed out as shards or `gres/mps`.
    pub shared_files: Vec<String>,
    pub has_sharing: bool,
}

/// Slurm's name for this node, or the host's own while that is not known.
pub fn node_name(run_dir: &Path) -> String {
    let name = Node::load(run_dir).map(|node| node.name);
    name.filter(|name| !name.is_empty())
        .unwrap_or_else(short_hostname)
}

impl Node {
    pub fn store(&self, run_dir: &Path) -> std::io::Result<()> {
        Jobs::under(run_dir).prepare()?;
        files::replace(&run_dir.join(NODE_FILE), &serde_json::to_vec(self)?, 0o644)
    }

    pub fn load(run_dir: &Path) -> Option<Node> {
        serde_json::from_slice(&files::read_trusted(&run_dir.join(NODE_FILE)).ok()??).ok()
    }

    pub fn stored() -> Option<Node> {
        Node::load(Path::new(RUN_DIR))
    }

    pub fn on_node_fault(&self) -> OnNodeFault {
        if self.fail_job {
            OnNodeFault::FailJob
        } else {
            OnNodeFault::Drain
        }
    }

    /// Whether Slurm hands out any of NVIDIA's GPUs here.
    pub fn has_nvidia(&self) -> bool {
        self.layout.devices.iter().any(|it| it.minor().is_some())
    }

    pub fn known_name(&self) -> Option<&str> {
        Some(self.name.as_str()).filter(|name| !name.is_empty())
    }

    /// Whether `now`, read from the files as they are, leads jobs to the same GPUs.
    pub fn same_setup(&self, now: &Node) -> bool {
        let same_tasks = self.files_name_task_cgroup.is_none()
            || self.files_name_task_cgroup == now.files_name_task_cgroup;
        (
            &self.gres,
            &self.layout,
            self.prolog_at_allocation,
            self.no_consume,
        ) == (
            &now.gres,
            &now.layout,
            now.prolog_at_allocation,
            now.no_consume,
        ) && same_tasks
    }

    /// Whether the prolog's environment can be believed, so that a job costs no call to the
    /// controller.
    pub fn is_ordinary(&self) -> bool {
        self.prolog_at_allocation && self.gres.types.len() <= 1 && !self.gres.has_sharing
    }

    /// What the node's set-up says of the GPUs in the prolog's environment.
    pub fn gpus_as_told(&self, verdict: &Verdict) -> Gpus {
        let mut gpus = verdict.gpus().clone();
        if self.is_ordinary() {
            gpus.known = Known::Exactly;
        }
        gpus.without_alloc = !self.prolog_at_allocation && verdict.facts().het_leader.is_none();
        gpus
    }

    /// Fails on a node where no job's GPUs can be known.
    pub fn check_consumable(&self) -> Result<(), Problem> {
        if self.no_consume {
            return Err(uncertain(
                "this node's GPUs are no_consume, so Slurm gives each of them to any number of \
                 jobs",
            )
            .advise("an admin must take no_consume out of the node's Gres="));
        }
        Ok(())
    }

    pub fn check_can_give_mps(&self) -> Result<(), Problem> {
        if self.containment.is_some_and(|slurmd| slurmd.has_plugin) {
            return Ok(());
        }
        let text = "mps needs the plugin, which slurmd has not loaded";
        Err(Problem::new(Cause::Mps, text)
            .advise("an admin must have it in plugstack.conf, and restart slurmd"))
    }

    /// What the positions and UUIDs in a verdict amount to.
    pub fn allocation_of(&self, gpus: &Gpus) -> Result<Allocation, Problem> {
        self.check_consumable()?;
        self.layout.allocation_of(gpus)
    }

    /// What the tasks of a job are to check, if `set` are its GPUs and the node has device files
    /// for `present`.
    pub fn device_check(&self, set: &[Minor], present: &[Minor]) -> DeviceCheck {
        let mut check = DeviceCheck {
            set: set.iter().map(|minor| minor.0).collect(),
            needs_cgroup: self.layout.confined,
            ..DeviceCheck::default()
        };
        for minor in present.iter().filter(|minor| !set.contains(minor)) {
            let is_slurms = self.layout.has(*minor);
            // That a task cannot open a GPU which slurmd cannot open either says nothing of Slurm's
            // cgroups.
            let slurmd_can_open = self
                .denied_to_slurmd
                .as_ref()
                .is_some_and(|denied| !denied.contains(minor));
            if is_slurms {
                check.others.push(minor.0);
            } else if slurmd_can_open && !self.other_gres.contains(minor) {
                check.outside_slurm.push(minor.0);
            }
        }
        check
    }
}
