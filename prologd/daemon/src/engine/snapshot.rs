//! A snapshot of all of the node's GPUs, for `status` and `reconcile`.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::claims::Key;
use super::{Engine, choose};
use crate::nvml::{
    Answer, Call, Detail, DriverError, Purpose, Reading, Scan, Session, Terms, View,
};
use gpu_mode_core::gpu::{Gpu, GpuId, Inventory, Minor};
use gpu_mode_core::node::Node;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::util::lock;
use gpu_mode_job::mode::ComputeMode;

/// A snapshot gives up on a GPU sooner than a change does, since nothing depends on it.
const SNAPSHOT_LIMIT: Duration = Duration::from_secs(10);

/// One GPU. Of one that does not answer, less may be known.
pub struct Seen {
    pub gpu: Option<Gpu>,
    pub minor: Option<Minor>,
    pub answer: Answer,
}

/// All GPUs as one NVML session saw them.
pub struct Snapshot {
    /// The driver's version.
    pub(super) driver: Result<String, DriverError>,
    /// In NVML's order, as far as that is known.
    pub(super) gpus: Vec<Seen>,
    /// How many of them have an NVML index. The rest come last.
    pub(super) numbered: usize,
    taken: Instant,
    changes: u64,
}

impl Snapshot {
    /// Fails if NVML did not start.
    pub(super) fn with_driver(self) -> Result<Snapshot, Problem> {
        match &self.driver {
            Ok(_) => Ok(self),
            Err(error) => Err(error.about("the GPUs")),
        }
    }

    /// Whether this GPU was read, has a mode, and it is not `mode`.
    pub(super) fn shows_other_mode(&self, gpu: &GpuId, mode: ComputeMode) -> bool {
        self.readings()
            .any(|seen| seen.gpu.uuid == gpu.uuid && seen.mode != mode && !seen.mig)
    }

    pub(super) fn readings(&self) -> impl Iterator<Item = &Reading> {
        self.gpus
            .iter()
            .filter_map(|seen| seen.answer.as_ref().ok())
    }

    pub(super) fn inventory(&self) -> Inventory {
        Inventory(self.gpus.iter().map(|seen| seen.gpu.clone()).collect())
    }
}

/// A GPU that is listed counts as busy until it has been read.
fn not_read_yet(gpu: &Gpu, scan: &Scan) -> Seen {
    let error = match (scan.gpu_with(gpu.id.minor), scan.fault_of(gpu.id.minor)) {
        (Some(_), _) => None,
        (None, fault) => Some(fault.cloned().unwrap_or(DriverError::NotFound)),
    };
    Seen {
        gpu: Some(gpu.clone()),
        minor: Some(gpu.id.minor),
        answer: Err(error.unwrap_or(DriverError::InHand)),
    }
}

/// Each GPU in its place. Those that do not answer keep theirs if an earlier inventory has it, and
/// else come last.
fn arrange(scan: &Scan, earlier: Option<&Inventory>) -> Vec<Seen> {
    if let Some(earlier) =
        earlier.filter(|earlier| earlier.is_complete() && !scan.is_whole() && scan.fits(earlier))
    {
        return earlier.known().map(|gpu| not_read_yet(gpu, scan)).collect();
    }
    let mut unlisted = scan.unlisted.clone();
    let mut all = Vec::new();
    for entry in &scan.listed {
        all.push(match entry {
            Ok(gpu) => not_read_yet(gpu, scan),
            Err(error) => {
                // With several gaps, it is not known which device file belongs to which.
                let minor = unlisted
                    .pop()
                    .map(|(minor, _)| minor)
                    .filter(|_| scan.unlisted.len() == 1);
                Seen {
                    gpu: None,
                    minor,
                    answer: Err(error.clone()),
                }
            }
        });
    }
    all.extend(unlisted.into_iter().map(|(minor, error)| Seen {
        gpu: None,
        minor: Some(minor),
        answer: Err(error),
    }));
    all
}

impl Engine {
    /// A GPU that a request is working on is not read: that request may hang, or wait for the
    /// driver to let go.
    fn read_free_gpus(&self, session: &mut dyn Session, purpose: Purpose, gpus: &mut [Seen]) {
        let detail = match purpose {
            Purpose::RootSnapshot => Detail::Processes,
            _ => Detail::Mode,
        };
        let mut free: Vec<(Call, &mut Answer)> = Vec::new();
        for Seen { gpu, answer, .. } in gpus
            .iter_mut()
            .filter(|seen| seen.answer == Err(DriverError::InHand))
        {
            let Some(gpu) = gpu
                .as_ref()
                .filter(|gpu| !self.claims.is_taken(&Key::Gpu(gpu.id.uuid.clone())))
            else {
                continue;
            };
            free.push((
                Call::Read {
                    gpu: gpu.id.clone(),
                    detail,
                },
                answer,
            ));
        }
        let answers = session.run(
            &free
                .iter()
                .map(|(call, _)| call.clone())
                .collect::<Vec<_>>(),
        );
        for ((_, place), answer) in free.into_iter().zip(answers) {
            *place = answer;
        }
    }

    pub fn snapshot(&self, purpose: Purpose) -> Snapshot {
        let changes = self.changes.load(Relaxed);
        let config = self.config();
        let terms = Terms {
            purpose,
            limit: config.nvml_timeout.min(SNAPSHOT_LIMIT),
            sees: config.nvml_sees,
        };
        let mut session = self.parts.driver.session(terms);
        let mut scan = session.scan(&View::All);
        let earlier = self.inventory();
        let node = Node::load(&self.run_dir);
        if let (Ok(scan), Some(node)) = (&mut scan, node) {
            scan.add_vanished(choose::expected(&View::All, &node.layout, earlier.as_ref()));
        }
        let mut gpus = scan
            .as_ref()
            .map(|scan| arrange(scan, earlier.as_ref()))
            .unwrap_or_default();
        self.read_free_gpus(&mut *session, purpose, &mut gpus);

        if let Some(scan) = scan
            .as_ref()
            .ok()
            .filter(|scan| scan.is_whole() && !scan.listed.is_empty())
        {
            self.keep_inventory(&scan.inventory());
        }
        let listed = scan.as_ref().map_or(0, |scan| scan.listed.len());
        let numbered = listed.max(gpus.iter().filter(|seen| seen.gpu.is_some()).count());
        let snapshot = Snapshot {
            driver: scan.map(|scan| scan.driver),
            gpus,
            numbered,
            taken: Instant::now(),
            changes,
        };
        let mut metrics = lock(&self.metrics);
        if snapshot.driver.is_err() {
            metrics.missed_all();
        }
        for seen in &snapshot.gpus {
            match (&seen.answer, seen.minor) {
                (Ok(reading), _) => metrics.saw(&reading.gpu, reading.mode),
                (Err(DriverError::InHand), _) | (Err(_), None) => {}
                (Err(_), Some(minor)) => metrics.missed(minor),
            }
        }
        snapshot
    }

    pub fn snapshot_for_root(&self) -> Result<Snapshot, Problem> {
        let queue_limit = (self.parts.queue_limit)(self.config().nvml_timeout);
        let limit = queue_limit.min(SNAPSHOT_LIMIT * 4);
        let _claim = self.claims.take(vec![Key::RootSnapshot], limit)?;
        Ok(self.snapshot(Purpose::RootSnapshot))
    }

    /// Whether a snapshot is younger than `age`, and the daemon has changed nothing since.
    pub fn is_current(&self, snapshot: &Snapshot, age: Duration) -> bool {
        snapshot.taken.elapsed() < age && snapshot.changes == self.changes.load(Relaxed)
    }
}
