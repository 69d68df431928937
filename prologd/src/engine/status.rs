//! What `gpu-mode status` shows, and what it keeps from whom.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Engine;
use super::claims::Key;
use super::locate::inventory_of;
use crate::gpu::{Inventory, NvmlIndex, Uuid};
use crate::ledger::Job;
use crate::nvml::{Answer, Call, DriverError, DriverInfo, Purpose};
use crate::problem::Problem;
use crate::protocol::{GpuStatus, Status};
use crate::slurm::node::Node;
use crate::util::lock;

/// A look gives up on a GPU sooner than a change does, since nothing depends on it.
const LOOK_LIMIT: Duration = Duration::from_secs(10);

/// All GPUs as one NVML session saw them.
pub struct Look {
    pub(super) driver: Result<DriverInfo, DriverError>,
    /// By NVML index.
    pub(super) answers: Vec<Answer>,
    taken: Instant,
    changes: u64,
}

impl Engine {
    pub fn look(&self, purpose: Purpose) -> Look {
        let changes = self.changes.load(Relaxed);
        let mut session = self.driver.session(purpose, self.config().nvml_timeout.min(LOOK_LIMIT));
        let driver = session.info();
        // A GPU that a request is working on is left out: that request may hang, or be waiting for the driver to let go.
        let kept = self.inventory().unwrap_or_default();
        let in_hand = |index: &NvmlIndex| {
            kept.known().any(|gpu| gpu.index == *index && self.claims.is_taken(&Key::Gpu(gpu.id.uuid.clone())))
        };
        let count = driver.as_ref().map_or(0, |info| info.gpus);
        let free: Vec<NvmlIndex> = (0..count).map(NvmlIndex).filter(|index| !in_hand(index)).collect();
        let mut answers: Vec<Answer> = vec![Err(DriverError::Busy); count as usize];
        for (index, answer) in free.iter().zip(session.run(&free.iter().copied().map(Call::Find).collect::<Vec<_>>())) {
            answers[index.0 as usize] = answer;
        }
        if purpose == Purpose::RootLook {
            let seen = answers.iter().flatten().map(|it| Call::Read { pci: it.gpu.id.pci.clone(), processes: true });
            for reading in session.run(&seen.collect::<Vec<_>>()).into_iter().flatten() {
                if let Some(answer) = answers.get_mut(reading.gpu.index.0 as usize) {
                    *answer = Ok(reading);
                }
            }
        }
        let inventory = inventory_of(&answers);
        if count > 0 && inventory.is_complete() {
            self.keep_inventory(&inventory);
        }
        let mut metrics = lock(&self.metrics);
        answers.iter().flatten().for_each(|reading| metrics.saw(&reading.gpu.id, reading.mode));
        Look { driver, answers, taken: Instant::now(), changes }
    }

    pub fn root_look(&self) -> Result<Look, Problem> {
        let _turn = self.claims.take(vec![Key::RootLook], LOOK_LIMIT * 4)?;
        Ok(self.look(Purpose::RootLook))
    }

    /// Whether a look is younger than `age`, and the daemon has changed nothing since.
    pub fn is_current(&self, look: &Look, age: Duration) -> bool {
        look.taken.elapsed() < age && look.changes == self.changes.load(Relaxed)
    }

    /// The GPUs of jobs that have no mode, and so are not in the ledger, as far as their prologs knew them.
    fn plain_users(&self, inventory: &Inventory) -> Vec<(Uuid, Job)> {
        let Some(node) = Node::load(&self.run_dir) else { return Vec::new() };
        let mut users = Vec::new();
        for verdict in self.jobs.live().iter().filter(|verdict| verdict.exact) {
            let gpus = node.allocation_of(verdict).and_then(|allocation| allocation.resolve(inventory));
            users.extend(gpus.into_iter().flatten().map(|gpu| (gpu.id.uuid.clone(), Job::from(verdict))));
        }
        users
    }

    /// The status as `viewer` may see it. To anyone but root, another user's GPU is only in use.
    pub fn status(&self, look: &Look, viewer: u32) -> Status {
        let (ledger, inventory) = (self.ledger(), self.inventory().unwrap_or_default());
        let plain = self.plain_users(&inventory);
        let describe = |(index, answer): (usize, &Answer)| {
            let reading = answer.as_ref().ok();
            let gpu = reading.map(|reading| &reading.gpu).or(inventory.0.get(index).and_then(Option::as_ref));
            let mut row = GpuStatus { index: Some(NvmlIndex(index as u32)), ..GpuStatus::default() };
            row.error = answer.as_ref().err().map(|error| match error {
                DriverError::Busy => "it is being changed, or hangs".to_owned(),
                other => other.about("it").text,
            });
            let Some(gpu) = gpu else { return row };
            let uuid = &gpu.id.uuid;
            let held = ledger.on(uuid).map(|holding| (&holding.job, holding.gpu(uuid).map(|gpu| gpu.restore_to)));
            let users: Vec<_> =
                held.chain(plain.iter().filter(|(its, _)| its == uuid).map(|(_, job)| (job, None))).collect();
            let own = users.iter().find(|(job, _)| job.uid == viewer);
            let shown = own.or(users.first().filter(|_| viewer == 0));
            GpuStatus {
                minor: Some(gpu.id.minor),
                uuid: Some(uuid.clone()),
                pci: Some(gpu.id.pci.clone()),
                model: Some(gpu.model.clone()),
                mode: reading.map(|reading| reading.mode).filter(|_| users.is_empty() || shown.is_some()),
                in_use: !users.is_empty(),
                yours: own.is_some(),
                job_id: shown.filter(|(job, _)| !job.id.is_admin()).map(|(job, _)| job.id.job_id),
                user: shown.map(|(job, _)| job.user.clone()),
                returns_to: shown.and_then(|(_, returns_to)| *returns_to),
                mig: reading.map(|reading| reading.mig),
                persistence: reading.map(|reading| reading.persistent),
                processes: reading.and_then(|it| it.processes.as_ref()).map(Vec::len).filter(|_| viewer == 0),
                ..row
            }
        };
        Status {
            node: self.node_name(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            driver: look.driver.as_ref().ok().map(|info| info.version.clone()),
            error: look.driver.as_ref().err().map(|error| error.about("the GPUs").text),
            gpus: look.answers.iter().enumerate().map(describe).collect(),
        }
    }
}
