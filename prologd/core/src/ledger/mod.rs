//! The ledger: who holds which GPU, and what the GPU goes back to. It is written before each
//! change, and a restore needs nothing else.

mod holding;

use std::io;
use std::path::Path;

use gpu_mode_job::files;
use gpu_mode_job::jobs::Jobs;
use gpu_mode_job::mode::JobMode;
use serde::{Deserialize, Serialize};

use crate::allocation::Part;
use crate::cause::Cause;
use crate::gpu::{Minor, Uuid};
use crate::owner::{OwnerId, RunId};
use crate::problem::Problem;

pub use holding::{HeldGpu, Holding, Phase};

pub const LEDGER_FILE: &str = "ledger.json";
/// A corrupt ledger is kept under a name that starts so, until an admin removes it.
pub const SET_ASIDE: &str = "ledger.json.corrupt-";
const VERSION: u32 = 1;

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
        let owners = ledger.holdings.iter().filter(|holding| !holding.is_share);
        let mut owned: Vec<_> = owners
            .flat_map(|holding| &holding.gpus)
            .map(|gpu| &gpu.id.uuid)
            .collect();
        owned.sort();
        if owned.windows(2).any(|pair| pair[0] == pair[1]) {
            return Err("it gives a GPU two owners".to_owned());
        }
        // Only an owner's first holding would ever be found and restored.
        let is_second = |(index, holding): (usize, &Holding)| {
            let earlier = &ledger.holdings[..index];
            earlier.iter().any(|it| it.owner.id() == holding.owner.id())
        };
        if ledger.holdings.iter().enumerate().any(is_second) {
            return Err("it gives an owner two holdings".to_owned());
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

    /// While a corrupt ledger lies beside this one, any GPU may be in an old job's mode.
    pub fn check_none_is_set_aside(run_dir: &Path) -> Result<(), Problem> {
        let mut files = run_dir.read_dir().into_iter().flatten().flatten();
        if !files.any(|file| file.file_name().to_string_lossy().starts_with(SET_ASIDE)) {
            return Ok(());
        }
        let what_happened = "the ledger was corrupt, so GPUs may be left in old jobs' modes";
        Err(Problem::new(Cause::Ledger, what_happened).advise(format!(
            "an admin must reboot the idle node, or put back what `gpu-mode audit --check` lists \
             and run `rm {}*`",
            run_dir.join(SET_ASIDE).display()
        )))
    }

    /// No fsync: whatever loses the page cache also resets the modes.
    pub fn store(&self, run_dir: &Path) -> io::Result<()> {
        files::replace(
            &run_dir.join(LEDGER_FILE),
            &serde_json::to_vec(self)?,
            0o600,
        )
    }

    pub fn get(&self, id: OwnerId) -> Option<&Holding> {
        self.holdings
            .iter()
            .find(|holding| holding.owner.id() == id)
    }

    /// Adds or replaces a holding. One with no GPU left is dropped.
    pub fn put(&mut self, holding: Holding) {
        self.holdings
            .retain(|other| other.owner.id() != holding.owner.id());
        if !holding.gpus.is_empty() {
            self.holdings.push(holding);
        }
    }

    /// Makes a transition of the holding, if it is still there.
    pub fn change(&mut self, id: OwnerId, transition: impl FnOnce(&mut Holding)) {
        if let Some(mut holding) = self.get(id).cloned() {
            transition(&mut holding);
            self.put(holding);
        }
    }

    /// The owner of a GPU, and the jobs that have a share of it.
    pub fn on<'a>(&'a self, uuid: &'a Uuid) -> impl Iterator<Item = &'a Holding> {
        self.holdings
            .iter()
            .filter(|holding| holding.gpu(uuid).is_some())
    }

    /// How many GPUs are held in this mode.
    pub fn gpus_in(&self, mode: JobMode) -> usize {
        let holdings = self
            .holdings
            .iter()
            .filter(|holding| holding.grant().mode == mode);
        holdings.map(|holding| holding.gpus.len()).sum()
    }

    /// Whether any run of this job holds a GPU.
    pub fn has_job(&self, job_id: u32) -> bool {
        self.holdings
            .iter()
            .any(|holding| holding.owner.id().job_id() == Some(job_id))
    }

    /// Whether a job is being given a GPU that is still in an earlier owner's mode.
    pub fn has_leftovers_for(
        &self,
        job: RunId,
        part: Option<Part>,
        minors: &[Minor],
        jobs: &Jobs,
    ) -> bool {
        let is_left = |other: &&Holding| {
            other.is_displaced_by(job, part) || (!other.is_share && other.is_over(jobs))
        };
        let mut left = self.holdings.iter().filter(is_left);
        left.any(|other| other.gpus.iter().any(|gpu| minors.contains(&gpu.id.minor)))
    }
}
