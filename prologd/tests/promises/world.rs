//! The model's state, and the points at which a party can be killed or overtaken.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use fastrand::Rng;
use gpu_mode_core::audit::Record;
use gpu_mode_core::config::Config;
use gpu_mode_core::ledger::Ledger;
use gpu_mode_core::owner::OwnerId;
use gpu_mode_core::protocol::Request;
use gpu_mode_daemon::engine::Engine;
use gpu_mode_job::NODE_FILE;
use gpu_mode_job::jobs::Jobs;
use gpu_mode_job::mode::{ComputeMode, JobMode};
use gpu_mode_job::plugin_args::OnNodeFault;
use serde_json::json;
use tempfile::TempDir;

use crate::{actions, checks};

pub const NODES: usize = 3;
pub const GPUS: usize = 4;
/// The last GPU of one node is also handed out as shards, and that of another is split with MIG.
pub const NODE_WITH_SHARDS: usize = 1;
pub const NODE_WITH_MIG: usize = 2;
pub const LAST_GPU: usize = GPUS - 1;
const DEEPEST_OVERLAP: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Party {
    Daemon,
    Helper,
    /// With the helper that it has started.
    Plugin,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Lost,
    NotSupported,
    IgnoresSets,
    HangsBeforeSet,
    HangsAfterSet,
}

/// Its place in [`Node::gpus`] is its minor number, and its position for Slurm.
pub struct Gpu {
    pub mode: ComputeMode,
    pub found: ComputeMode,
    pub fault: Option<Fault>,
    /// Root has changed the mode, and gpu-mode has had no chance to notice.
    pub has_drifted: bool,
    /// What the audit log says of it, if anything.
    pub logged: Option<String>,
}

pub struct Node {
    pub gpus: Vec<Gpu>,
    pub engine: Option<Arc<Engine>>,
    /// The daemon's requests that are at work. A new daemon does not start until a killed one's are
    /// gone.
    pub requests_at_work: u32,
    pub has_to_recover: bool,
    /// They wait in the socket of a daemon that was stopped.
    pub late_requests: Vec<Request>,
    pub nvml_loads: bool,
    pub has_helper: bool,
    /// The jobs that have an MPS folder, each with the GPUs of its daemon if that is running.
    pub mps: BTreeMap<u32, Option<Vec<gpu_mode_core::gpu::Uuid>>>,
    /// The run that each of those folders was made for.
    pub mps_runs: BTreeMap<u32, u64>,
    pub mps_starts: bool,
    pub drain_reason: Option<String>,
    /// Something has happened here that may drain the node.
    pub has_been_harmed: bool,
    pub audit_log: Vec<Record>,
    pub system_log: Vec<Record>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hook {
    Due,
    AtWork,
    Done,
}

/// A job on one of its nodes.
#[derive(Clone, Debug)]
pub struct Place {
    pub node: usize,
    pub gpus: Vec<usize>,
    pub is_shard: bool,
    pub prolog: Hook,
    pub epilog: Hook,
    /// The running steps that have named a mode, with their stage locks.
    pub steps: Vec<(JobMode, Arc<std::fs::File>)>,
    pub tasks_starting: u32,
    /// A task has started, and Slurm has not yet ended the job's processes.
    pub has_processes: bool,
    /// A step has asked for a mode, which may have replaced a default.
    pub has_step_asked: bool,
    /// The owners that the node knew to be over when this job's prolog began.
    pub over_before_prolog: Vec<OwnerId>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JobState {
    Pending,
    Running,
    /// Its epilogs are due. Then it is gone, or pending again.
    Completing {
        is_requeued: bool,
    },
}

/// What the user has done to a running job with `scontrol hold` and `release`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hold {
    Never,
    Held,
    Released,
}

#[derive(Clone, Debug)]
pub struct Job {
    pub id: u32,
    pub named: Option<JobMode>,
    pub is_batch: bool,
    pub node_count: usize,
    pub state: JobState,
    pub places: Vec<Place>,
    /// Different for every run of every job.
    pub start_time: u32,
    pub restarts: u32,
    pub has_started: bool,
    /// By [`State::clock`].
    pub started_at: Duration,
    pub hold: Hold,
    /// A node has refused it, and the controller stayed away past every deadline.
    pub is_untold: bool,
    /// It may start in spite of a refusal, since every program that could have told Slurm was killed.
    pub is_excused: bool,
    pub comment: String,
    pub excluded: Vec<usize>,
    pub steps: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Controller {
    Up,
    AwayBriefly,
    AwayForLong,
}

pub struct State {
    pub rng: Rng,
    pub nodes: Vec<Node>,
    pub jobs: BTreeMap<u32, Job>,
    pub controller: Controller,
    pub clock: Duration,
    pub starts: u32,
    /// Nothing is killed or overtaken.
    pub is_calm: bool,
    pub depth: u32,
    pub story: Vec<String>,
    pub counts: BTreeMap<String, usize>,
}

pub struct Shared {
    state: Mutex<State>,
    folder: TempDir,
    began: Instant,
    pub config: Config,
    pub on_node_fault: OnNodeFault,
}

#[derive(Clone)]
pub struct World(pub Arc<Shared>);

pub fn name_of(node: usize) -> String {
    format!("n{node}")
}

pub fn is_mig(node: usize, gpu: usize) -> bool {
    (node, gpu) == (NODE_WITH_MIG, LAST_GPU)
}

fn new_node(node: usize, rng: &mut Rng) -> Node {
    let new_gpu = |gpu| {
        let any_mode = rng.choice(ComputeMode::ALL).unwrap();
        let mode = if is_mig(node, gpu) {
            ComputeMode::Default
        } else {
            any_mode
        };
        Gpu {
            mode,
            found: mode,
            fault: None,
            has_drifted: false,
            logged: Some(mode.nvml_name().into()),
        }
    };
    Node {
        gpus: (0..GPUS).map(new_gpu).collect(),
        engine: None,
        requests_at_work: 0,
        has_to_recover: false,
        late_requests: Vec::new(),
        nvml_loads: true,
        has_helper: true,
        mps: BTreeMap::new(),
        mps_runs: BTreeMap::new(),
        mps_starts: true,
        drain_reason: None,
        has_been_harmed: false,
        audit_log: Vec::new(),
        system_log: Vec::new(),
    }
}

/// What the helper would have recorded when slurmd started.
fn node_file_of(node: usize, on_node_fault: OnNodeFault) -> String {
    let device = |gpu| {
        if is_mig(node, gpu) {
            json!({"mig": gpu})
        } else {
            json!({"whole": gpu})
        }
    };
    let devices: Vec<_> = (0..GPUS).map(device).collect();
    let shareable = if node == NODE_WITH_SHARDS {
        vec![LAST_GPU]
    } else {
        Vec::new()
    };
    let gres =
        json!({"files": [], "types": [], "shared_files": [], "has_sharing": !shareable.is_empty()});
    let layout = json!({"devices": devices, "shareable": shareable, "confined": true});
    let node_file = json!({
        "name": name_of(node), "slurmd": {"program": "", "words": []}, "release": [24, 11],
        "slurm_conf": "", "gres": gres, "layout": layout, "prolog_at_allocation": true,
        "run_in_job": false, "disabled": false, "stamps": [], "in_doubt": false,
        "containment": {"plugin_has_mps": true},
        "fail_job": on_node_fault == OnNodeFault::FailJob,
    });
    node_file.to_string()
}

impl World {
    pub fn new(seed: u64) -> World {
        let mut rng = Rng::with_seed(seed);
        let policies = [
            "",
            "",
            "baseline = 'exclusive'",
            "[[rule]]\nmin_gpus = 2\ndefault = 'p2p'",
            "baseline = 'exclusive'\n[[rule]]\nmin_gpus = 2\ndefault = 'p2p'",
            "[[rule]]\nallow = ['p2p', 'exclusive', 'mps']",
            "[[rule]]\nmax_gpus = 1\ndefault = 'mps'\nallow = ['p2p', 'mps']",
        ];
        let config = Config::parse(rng.choice(policies).unwrap().as_bytes()).unwrap();
        let on_node_fault = rng
            .choice([OnNodeFault::Drain, OnNodeFault::FailJob])
            .unwrap();
        let state = State {
            nodes: (0..NODES).map(|node| new_node(node, &mut rng)).collect(),
            rng,
            jobs: BTreeMap::new(),
            controller: Controller::Up,
            clock: Duration::ZERO,
            starts: 0,
            is_calm: true,
            depth: 0,
            story: Vec::new(),
            counts: BTreeMap::new(),
        };
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let world = World(Arc::new(Shared {
            state: Mutex::new(state),
            folder,
            began: Instant::now(),
            config,
            on_node_fault,
        }));
        for node in 0..NODES {
            world.jobs(node).prepare().unwrap();
            let node_file = node_file_of(node, on_node_fault);
            gpu_mode_job::files::replace(
                &world.run_dir(node).join(NODE_FILE),
                node_file.as_bytes(),
                0o644,
            )
            .unwrap();
            actions::start_daemon(&world, node);
        }
        world
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn run_dir(&self, node: usize) -> PathBuf {
        self.0.folder.path().join(name_of(node))
    }

    pub fn jobs(&self, node: usize) -> Jobs {
        Jobs::under(&self.run_dir(node))
    }

    pub fn ledger(&self, node: usize) -> Ledger {
        Ledger::load(&self.run_dir(node)).unwrap()
    }

    pub fn now(&self) -> Instant {
        self.0.began + self.state().clock
    }

    pub fn one_in(&self, count: u32) -> bool {
        self.state().rng.u32(..count) == 0
    }

    pub fn pick<T>(&self, mut items: Vec<T>) -> Option<T> {
        let at = self.state().rng.choice(0..items.len())?;
        Some(items.swap_remove(at))
    }

    /// Adds a line to the story that a failure prints.
    pub fn tell(&self, line: &str) {
        let mut state = self.state();
        let line = format!("{}{line}", "    ".repeat(state.depth as usize));
        state.story.push(line);
    }

    pub fn count(&self, event: &str) {
        self.tell(event);
        *self.state().counts.entry(event.to_owned()).or_default() += 1;
    }

    /// An engine has this world in its driver, so neither is freed before this.
    pub fn stop_daemons(&self) {
        for node in &mut self.state().nodes {
            node.engine = None;
        }
    }

    /// A moment at which `party` is between two of its steps.
    pub fn point(&self, party: Party, node: usize) {
        checks::no_task_would_get_a_wrong_mode(self, node);
        let (is_calm, depth) = {
            let state = self.state();
            (state.is_calm, state.depth)
        };
        if !is_calm && depth < DEEPEST_OVERLAP && self.one_in(6) {
            self.state().depth += 1;
            self.count("actions overlapped");
            actions::overlap(self, node);
            self.state().depth -= 1;
        }
        let is_gone = party == Party::Daemon && self.state().nodes[node].engine.is_none();
        if is_gone {
            resume_unwind(Box::new(party));
        }
        if !is_calm && self.one_in(25) {
            self.kill(party, node);
        }
    }

    fn kill(&self, party: Party, node: usize) -> ! {
        let victim = if party == Party::Helper && self.one_in(8) {
            Party::Plugin
        } else {
            party
        };
        self.count(&format!(
            "a {} was killed",
            format!("{victim:?}").to_lowercase()
        ));
        let here = &mut self.state().nodes[node];
        here.has_been_harmed |= victim != Party::Helper;
        if victim == Party::Daemon {
            here.engine = None;
            here.late_requests.clear();
        }
        resume_unwind(Box::new(victim))
    }
}

/// Runs one process's work. `None` if one of `parties` was killed in it.
pub fn unless_killed<T>(parties: &[Party], work: impl FnOnce() -> T) -> Option<T> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => Some(result),
        Err(end)
            if end
                .downcast_ref()
                .is_some_and(|party| parties.contains(party)) =>
        {
            None
        }
        Err(end) => resume_unwind(end),
    }
}
