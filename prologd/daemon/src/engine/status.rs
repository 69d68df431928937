//! What `gpu-mode status` shows, and what it keeps from whom.

use super::Engine;
use super::snapshot::{Seen, Snapshot};
use crate::nvml::DriverError;
use gpu_mode_core::config::Sees;
use gpu_mode_core::gpu::{Inventory, NvmlIndex, Uuid};
use gpu_mode_core::ledger::Ledger;
use gpu_mode_core::node::{Node, node_name};
use gpu_mode_core::owner::Owner;
use gpu_mode_core::protocol::{GpuStatus, NodeStatus};
use gpu_mode_core::util::lock;
use gpu_mode_job::mode::{ComputeMode, JobMode};
use gpu_mode_job::verdict::Known;

/// What is wrong with a GPU that was not read.
fn fault_of(seen: &Seen) -> Option<String> {
    let error = seen.answer.as_ref().err()?;
    let subject = match seen.minor {
        Some(minor) if *error != DriverError::InHand => minor.gpu_name(),
        _ => "it".to_owned(),
    };
    Some(error.about(subject).to_string())
}

/// Somebody who has a GPU, whole or in part.
struct User {
    gpu: Uuid,
    owner: Owner,
    mode: Option<JobMode>,
    returns_to: Option<ComputeMode>,
}

fn users_in(ledger: Ledger) -> Vec<User> {
    let mut users = Vec::new();
    for holding in ledger.holdings {
        for gpu in &holding.gpus {
            users.push(User {
                gpu: gpu.id.uuid.clone(),
                owner: holding.owner.clone(),
                mode: Some(holding.grant().mode),
                returns_to: Some(gpu.restore_to),
            });
        }
    }
    users
}

/// One GPU as `viewer` may see it. To anyone but root, another user's GPU is only in use.
fn describe(seen: &Seen, index: Option<NvmlIndex>, all_users: &[User], viewer: u32) -> GpuStatus {
    let row = GpuStatus {
        index,
        minor: seen.minor,
        error: fault_of(seen),
        being_changed: seen.answer == Err(DriverError::InHand),
        ..GpuStatus::default()
    };
    let Some(gpu) = &seen.gpu else { return row };
    let reading = seen.answer.as_ref().ok();
    let users: Vec<&User> = all_users
        .iter()
        .filter(|user| user.gpu == gpu.id.uuid)
        .collect();
    let own = users.iter().find(|user| user.owner.uid() == viewer);
    let shown = own.or(users.first().filter(|_| viewer == 0));
    let processes = reading.and_then(|reading| reading.processes.as_ref());
    GpuStatus {
        uuid: Some(gpu.id.uuid.clone()),
        pci: Some(gpu.id.pci.clone()),
        model: Some(gpu.model.clone()),
        mode: reading
            .map(|reading| reading.mode)
            .filter(|_| users.is_empty() || shown.is_some()),
        job_mode: shown.and_then(|user| user.mode),
        in_use: !users.is_empty(),
        yours: own.is_some(),
        job_id: shown.and_then(|user| user.owner.id().job_id()),
        user: shown.map(|user| user.owner.user().to_owned()),
        returns_to: shown.and_then(|user| user.returns_to),
        mig: reading.map(|reading| reading.mig),
        persistence: reading.map(|reading| reading.persistent),
        processes: processes.map(Vec::len).filter(|_| viewer == 0),
        ..row
    }
}

impl Engine {
    /// Every job's GPUs as far as its prolog knew them. Jobs that have no mode are not in the
    /// ledger.
    fn users_by_verdict(&self, inventory: &Inventory) -> Vec<User> {
        let Some(node) = Node::load(&self.run_dir) else {
            return Vec::new();
        };
        let mut users = Vec::new();
        for verdict in self
            .jobs
            .live()
            .iter()
            .filter(|verdict| verdict.gpus().known == Known::Exactly)
        {
            let allocation = node.layout.allocation_of(verdict.gpus());
            for gpu in allocation
                .and_then(|it| it.resolve(inventory))
                .unwrap_or_default()
            {
                users.push(User {
                    gpu: gpu.id.uuid.clone(),
                    owner: Owner::Job(verdict.facts().into()),
                    mode: None,
                    returns_to: None,
                });
            }
        }
        users
    }

    pub fn status(&self, snapshot: &Snapshot, viewer: u32) -> NodeStatus {
        let mut users = users_in(self.ledger());
        users.extend(self.users_by_verdict(&snapshot.inventory()));
        let mut gpus = Vec::new();
        for (place, seen) in snapshot.gpus.iter().enumerate() {
            // A GPU that NVML does not count, and that was never seen, has no index.
            let index = Some(NvmlIndex(place as u32)).filter(|_| place < snapshot.numbered);
            gpus.push(describe(seen, index, &users, viewer));
        }
        let error = snapshot.driver.as_ref().err();
        NodeStatus {
            node: node_name(&self.run_dir),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            driver: snapshot.driver.clone().ok(),
            error: error.map(|error| error.about("the GPUs").to_string()),
            hiding_failure: lock(&self.hiding_failure)
                .clone()
                .filter(|_| self.config().nvml_sees == Sees::Own),
            gpus,
        }
    }
}
