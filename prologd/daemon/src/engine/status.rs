//! What `gpu-mode status` shows, and what it keeps from whom.

use super::Engine;
use super::look::{Look, Seen};
use crate::nvml::DriverError;
use gpu_mode_shared::gpu::{Inventory, NvmlIndex, Uuid};
use gpu_mode_shared::ledger::Job;
use gpu_mode_shared::node::StoredNode;
use gpu_mode_shared::protocol::{GpuStatus, Status};

/// What is wrong with a GPU that was not read.
fn fault_of(seen: &Seen) -> Option<String> {
    let error = seen.answer.as_ref().err()?;
    let subject = match seen.minor {
        Some(minor) if *error != DriverError::InHand => minor.gpu_name(),
        _ => "it".to_owned(),
    };
    Some(error.about(subject).text)
}

impl Engine {
    /// The GPUs of jobs that have no mode, and so are not in the ledger, as far as their prologs knew them.
    fn plain_users(&self, inventory: &Inventory) -> Vec<(Uuid, Job)> {
        let Some(node) = StoredNode::load(&self.run_dir) else {
            return Vec::new();
        };
        let mut users = Vec::new();
        for verdict in self.jobs.live().iter().filter(|verdict| verdict.exact) {
            let gpus = node
                .layout
                .allocation_of(verdict)
                .and_then(|allocation| allocation.resolve(inventory));
            users.extend(
                gpus.into_iter()
                    .flatten()
                    .map(|gpu| (gpu.id.uuid.clone(), Job::from(verdict))),
            );
        }
        users
    }

    /// The status as `viewer` may see it. To anyone but root, another user's GPU is only in use.
    pub fn status(&self, look: &Look, viewer: u32) -> Status {
        let ledger = self.ledger();
        let plain = self.plain_users(&look.inventory());
        let describe = |(place, seen): (usize, &Seen)| {
            let reading = seen.answer.as_ref().ok();
            // A GPU that NVML does not count, and that was never seen, has no index.
            let index = Some(NvmlIndex(place as u32)).filter(|_| place < look.numbered);
            let row = GpuStatus {
                index,
                minor: seen.minor,
                error: fault_of(seen),
                ..GpuStatus::default()
            };
            let Some(gpu) = &seen.gpu else { return row };
            let uuid = &gpu.id.uuid;
            let held = ledger
                .on(uuid)
                .map(|holding| (&holding.job, holding.gpu(uuid).map(|gpu| gpu.restore_to)));
            let users: Vec<_> = held
                .chain(
                    plain
                        .iter()
                        .filter(|(its, _)| its == uuid)
                        .map(|(_, job)| (job, None)),
                )
                .collect();
            let own = users.iter().find(|(job, _)| job.uid == viewer);
            let shown = own.or(users.first().filter(|_| viewer == 0));
            GpuStatus {
                uuid: Some(uuid.clone()),
                pci: Some(gpu.id.pci.clone()),
                model: Some(gpu.model.clone()),
                mode: reading
                    .map(|reading| reading.mode)
                    .filter(|_| users.is_empty() || shown.is_some()),
                in_use: !users.is_empty(),
                yours: own.is_some(),
                job_id: shown
                    .filter(|(job, _)| !job.id.is_admin())
                    .map(|(job, _)| job.id.job_id),
                user: shown.map(|(job, _)| job.user.clone()),
                returns_to: shown.and_then(|(_, returns_to)| *returns_to),
                mig: reading.map(|reading| reading.mig),
                persistence: reading.map(|reading| reading.persistent),
                processes: reading
                    .and_then(|it| it.processes.as_ref())
                    .map(Vec::len)
                    .filter(|_| viewer == 0),
                ..row
            }
        };
        Status {
            node: self.node_name(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            driver: look.driver.clone().ok(),
            error: look
                .driver
                .as_ref()
                .err()
                .map(|error| error.about("the GPUs").text),
            gpus: look.gpus.iter().enumerate().map(describe).collect(),
        }
    }
}
