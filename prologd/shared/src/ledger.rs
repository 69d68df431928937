//! The ledger: which job holds which GPU, and what the GPU goes back to. It is written before each change, and a
//! restore needs nothing else.

use std::io;
use std::path::Path;

use gpu_mode_common::files;
use gpu_mode_common::verdict::Verdict;
use serde::{Deserialize, Serialize};

use crate::gpu::{GpuId, Uuid};
use crate::policy::Grant;
use crate::util::by_name;
use gpu_mode_common::mode::Mode;

pub const LEDGER_FILE: &str = "ledger.json";
const VERSION: u32 = 1;

/// One run of a job. A requeued job keeps its id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RunId {
    pub job_id: u32,
    pub run: u64,
}

impl RunId {
    /// The job id of what an admin's command holds. Slurm never gives it out.
    pub const ADMIN_JOB: u32 = 0;

    pub fn of(verdict: &Verdict) -> RunId {
        RunId {
            job_id: verdict.job_id,
            run: verdict.run,
        }
    }

    pub fn is_admin(self) -> bool {
        self.job_id == RunId::ADMIN_JOB
    }
}

/// What the controller said of a job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub id: RunId,
    pub uid: u32,
    pub user: String,
    pub account: String,
    pub partition: String,
    pub cluster: String,
    pub node: String,
}

impl From<&Verdict> for Job {
    fn from(verdict: &Verdict) -> Job {
        Job {
            id: RunId::of(verdict),
            uid: verdict.uid,
            user: verdict.user.clone(),
            account: verdict.account.clone(),
            partition: verdict.partition.clone(),
            cluster: verdict.cluster.clone(),
            node: verdict.node.clone(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Modes are being set. If that is cut short, they go back to `previous`, or else to what was found.
    Applying {
        previous: Option<Grant>,
    },
    Held,
    /// The job is over, and its GPUs are on their way back.
    Restoring,
    /// A restore failed. An epilog, `restore` and `reconcile` try again.
    Stuck,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldGpu {
    pub id: GpuId,
    #[serde(with = "by_name")]
    pub found: Mode,
    #[serde(with = "by_name")]
    pub restore_to: Mode,
}

/// A job's hold on its GPUs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holding {
    pub job: Job,
    pub grant: Grant,
    /// The job has only part of these GPUs. It changed nothing, and is here so that nobody else does.
    pub guest: bool,
    pub phase: Phase,
    pub gpus: Vec<HeldGpu>,
}

impl Holding {
    pub fn gpu(&self, uuid: &Uuid) -> Option<&HeldGpu> {
        self.gpus.iter().find(|gpu| gpu.id.uuid == *uuid)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    v: u32,
    pub holdings: Vec<Holding>,
}

impl Default for Ledger {
    fn default() -> Ledger {
        Ledger {
            v: VERSION,
            holdings: Vec::new(),
        }
    }
}

impl Ledger {
    pub fn parse(bytes: &[u8]) -> Result<Ledger, String> {
        let ledger: Ledger = serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
        if ledger.v != VERSION {
            return Err(format!(
                "its format is version {}, and this program knows {VERSION}",
                ledger.v
            ));
        }
        let owners = ledger.holdings.iter().filter(|holding| !holding.guest);
        let mut owned: Vec<_> = owners
            .flat_map(|holding| &holding.gpus)
            .map(|gpu| &gpu.id.uuid)
            .collect();
        owned.sort();
        if owned.windows(2).any(|pair| pair[0] == pair[1]) {
            return Err("it gives a GPU two owners".to_owned());
        }
        Ok(ledger)
    }

    /// A damaged file is an error of kind [`io::ErrorKind::InvalidData`].
    pub fn load(run_dir: &Path) -> io::Result<Ledger> {
        let path = run_dir.join(LEDGER_FILE);
        let Some(bytes) = files::read_trusted(&path)? else {
            return Ok(Ledger::default());
        };
        Ledger::parse(&bytes)
            .map_err(|fault| files::at(&path)(io::Error::new(io::ErrorKind::InvalidData, fault)))
    }

    /// No fsync: whatever loses the page cache also resets the modes.
    pub fn store(&self, run_dir: &Path) -> io::Result<()> {
        files::replace(
            &run_dir.join(LEDGER_FILE),
            &serde_json::to_vec(self)?,
            0o600,
        )
    }

    pub fn get(&self, id: RunId) -> Option<&Holding> {
        self.holdings.iter().find(|holding| holding.job.id == id)
    }

    /// Adds or replaces a holding. One with no GPU left is dropped.
    pub fn put(&mut self, holding: Holding) {
        self.holdings.retain(|other| other.job.id != holding.job.id);
        if !holding.gpus.is_empty() {
            self.holdings.push(holding);
        }
    }

    /// The owner of a GPU, and its guests.
    pub fn on<'a>(&'a self, uuid: &'a Uuid) -> impl Iterator<Item = &'a Holding> {
        self.holdings
            .iter()
            .filter(|holding| holding.gpu(uuid).is_some())
    }
}
