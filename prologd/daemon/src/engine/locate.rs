//! Finds GPUs in the driver. The last whole inventory is kept, so that NVML need not see every GPU for each job, but
//! it is never trusted: each use checks it against what the driver says then.

use std::path::Path;

use gpu_mode_common::files;

use super::choose::{self, Chosen};
use super::claims::{Claim, Key};
use super::{Engine, Work};
use crate::nvml::{Answer, Call, DriverError, Reading, View};
use gpu_mode_shared::allocation::{Allocation, uncertain};
use gpu_mode_shared::gpu::{GpuId, Inventory};
use gpu_mode_shared::problem::Problem;
use gpu_mode_shared::util::lock;

const INVENTORY_FILE: &str = "gpus.json";

pub fn stored_inventory(run_dir: &Path) -> Option<Inventory> {
    serde_json::from_slice(&files::read_trusted(&run_dir.join(INVENTORY_FILE)).ok()??).ok()
}

impl Engine {
    pub(super) fn inventory(&self) -> Option<Inventory> {
        lock(&self.inventory).clone()
    }

    pub(super) fn keep_inventory(&self, inventory: &Inventory) {
        let mut kept = lock(&self.inventory);
        if kept.as_ref() != Some(inventory) {
            lock(&self.metrics).keep_only(|uuid| inventory.known().any(|gpu| gpu.id.uuid == *uuid));
            // Without the file, the next daemon only has to search again.
            let json = serde_json::to_vec(inventory).unwrap_or_default();
            let _ = files::replace(&self.run_dir.join(INVENTORY_FILE), &json, 0o600);
            *kept = Some(inventory.clone());
        }
    }
}

impl<'a> Work<'a> {
    /// `None` if this view does not tell which GPUs are the job's.
    fn choose_in(
        &mut self,
        allocation: &Allocation,
        view: &View,
    ) -> Result<Option<Chosen>, Problem> {
        let kept = self.engine.inventory();
        let mut scan = self
            .session
            .scan(view)
            .map_err(|error| error.about("the GPUs"))?;
        scan.add_vanished(choose::expected(view, &allocation.layout, kept.as_ref()));
        if *view == View::All && scan.is_whole() {
            self.engine.keep_inventory(&scan.inventory());
        }
        choose::choose(allocation, view, &scan, kept.as_ref())
    }

    fn choose(&mut self, allocation: &Allocation) -> Result<Chosen, Problem> {
        let view = choose::view_for(allocation, self.engine.inventory().as_ref());
        match self.choose_in(allocation, &view)? {
            Some(chosen) => Ok(chosen),
            None => self
                .choose_in(allocation, &View::All)?
                .ok_or_else(|| uncertain("the driver does not list them")),
        }
    }

    /// Finds, claims and reads the job's GPUs.
    pub(super) fn locate(
        &mut self,
        allocation: &Allocation,
        processes: bool,
    ) -> Result<Located<'a>, Problem> {
        let Chosen { gpus, inventory } = self.choose(allocation)?;
        let claim = self.claim(Key::gpus(&gpus))?;
        let calls: Vec<Call> = gpus
            .iter()
            .map(|gpu| Call::Read {
                gpu: gpu.clone(),
                processes,
            })
            .collect();
        let answers = gpus
            .iter()
            .zip(self.run(&calls))
            .map(|(gpu, answer)| answer.map_err(|error| error.about(gpu)));
        Ok(Located {
            readings: answers.collect::<Result<_, _>>()?,
            inventory,
            _claim: claim,
        })
    }

    /// Reads GPUs that the ledger names, following any that came back with another minor number.
    pub(super) fn read(&mut self, gpus: &[&GpuId]) -> Vec<Answer> {
        let calls: Vec<Call> = gpus
            .iter()
            .map(|gpu| Call::Read {
                gpu: (*gpu).clone(),
                processes: false,
            })
            .collect();
        let answers = self.run(&calls);
        if !answers.contains(&Err(DriverError::NotFound)) {
            return answers;
        }
        let Ok(scan) = self.session.scan(&View::All) else {
            return answers;
        };
        let as_it_is_now = |gpu: &GpuId| {
            scan.gpus()
                .map(|now| &now.id)
                .find(|now| now.uuid == gpu.uuid)
                .cloned()
        };
        let call = |gpu: &&GpuId| Call::Read {
            gpu: as_it_is_now(gpu).unwrap_or((*gpu).clone()),
            processes: false,
        };
        self.run(&gpus.iter().map(call).collect::<Vec<_>>())
    }
}

/// A job's GPUs in device order, which no other request touches while this lives.
pub struct Located<'a> {
    pub readings: Vec<Reading>,
    /// It has at least those GPUs.
    pub inventory: Inventory,
    _claim: Claim<'a>,
}
