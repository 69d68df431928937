//! Finds GPUs in the driver. The inventory is kept, so that a job attaches only its own GPUs, but never trusted:
//! each use checks it against what the driver says then.

use std::path::Path;

use gpu_mode_common::files;

use super::claims::{Claim, Key};
use super::{Engine, Work};
use crate::allocation::Allocation;
use crate::gpu::{Gpu, GpuId, Inventory, NvmlIndex};
use crate::nvml::{Answer, Call, DriverError, Reading};
use crate::problem::{Cause, Problem};
use crate::util::lock;

const INVENTORY_FILE: &str = "gpus.json";

pub fn stored_inventory(run_dir: &Path) -> Option<Inventory> {
    serde_json::from_slice(&files::read_trusted(&run_dir.join(INVENTORY_FILE)).ok()??).ok()
}

pub fn inventory_of(answers: &[Answer]) -> Inventory {
    Inventory(answers.iter().map(|answer| answer.as_ref().ok().map(|reading| reading.gpu.clone())).collect())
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
    fn gpu_count(&mut self) -> Result<usize, Problem> {
        self.session.info().map(|info| info.gpus as usize).map_err(|error| error.about("the GPUs"))
    }

    /// An inventory newer than `stale`: one that another request has made meanwhile, or else a new one.
    fn rescan(&mut self, stale: Option<&Inventory>) -> Result<Inventory, Problem> {
        let count = self.gpu_count()?;
        let _scan = self.claim(vec![Key::Scan])?;
        if let Some(newer) = self.engine.inventory().filter(|kept| Some(kept) != stale) {
            return Ok(newer);
        }
        let answers = self.run(&(0..count as u32).map(|index| Call::Find(NvmlIndex(index))).collect::<Vec<_>>());
        // A gap in the inventory means a lost GPU, so a failure of another kind must not leave one.
        let mut problems = answers.iter().filter_map(|answer| answer.as_ref().err()).map(|error| error.about("a GPU"));
        if let Some(problem) = problems.find(|problem| !problem.cause.is_node_fault(false)) {
            return Err(problem);
        }
        let inventory = inventory_of(&answers);
        self.engine.keep_inventory(&inventory);
        Ok(inventory)
    }

    /// Claims and reads the job's GPUs. `None` if the driver contradicts the inventory.
    fn confirm(&mut self, gpus: &[&Gpu], count: usize, processes: bool) -> Result<Option<Located<'a>>, Problem> {
        if self.gpu_count()? != count {
            return Ok(None);
        }
        let claim = self.claim(Key::gpus(gpus.iter().map(|gpu| &gpu.id)))?;
        let calls: Vec<Call> = gpus.iter().map(|gpu| Call::Read { pci: gpu.id.pci.clone(), processes }).collect();
        let mut readings = Vec::new();
        for (gpu, answer) in gpus.iter().zip(self.run(&calls)) {
            match answer {
                Ok(reading) if reading.gpu == **gpu => readings.push(reading),
                Ok(_) | Err(DriverError::NotFound) => return Ok(None),
                Err(error) => return Err(error.about(&gpu.id)),
            }
        }
        Ok(Some(Located { readings, _claim: claim }))
    }

    pub(super) fn locate(&mut self, allocation: &Allocation, processes: bool) -> Result<Located<'a>, Problem> {
        let kept = self.engine.inventory();
        if let Some(kept) = &kept {
            let confirmed = match allocation.resolve(kept) {
                Ok(gpus) => self.confirm(&gpus, kept.0.len(), processes)?,
                Err(_) => None,
            };
            if let Some(located) = confirmed {
                return Ok(located);
            }
        }
        let fresh = self.rescan(kept.as_ref())?;
        let located = self.confirm(&allocation.resolve(&fresh)?, fresh.0.len(), processes)?;
        located.ok_or_else(|| Cause::Uncertain.says("the driver's list of GPUs is changing; try again"))
    }

    /// Reads GPUs that the ledger names, following any that came back at another address.
    pub(super) fn read(&mut self, gpus: &[&GpuId]) -> Vec<Answer> {
        let call = |gpu: &GpuId| Call::Read { pci: gpu.pci.clone(), processes: false };
        let of = |gpu: &GpuId, answer: Answer| match answer {
            Ok(reading) if reading.gpu.id.uuid != gpu.uuid => Err(DriverError::NotFound),
            other => other,
        };
        let answers = self.run(&gpus.iter().map(|gpu| call(gpu)).collect::<Vec<_>>());
        let mut answers: Vec<Answer> = gpus.iter().zip(answers).map(|(gpu, answer)| of(gpu, answer)).collect();
        if !answers.contains(&Err(DriverError::NotFound)) {
            return answers;
        }
        let fresh = self.rescan(self.engine.inventory().as_ref());
        if let Ok(fresh) = fresh {
            for (gpu, answer) in gpus.iter().zip(&mut answers).filter(|(_, it)| **it == Err(DriverError::NotFound)) {
                if let Some(moved) = fresh.known().find(|known| known.id.uuid == gpu.uuid) {
                    *answer = of(gpu, self.run(&[call(&moved.id)]).pop().unwrap_or(Err(DriverError::NotFound)));
                }
            }
        }
        answers
    }
}

/// A job's GPUs in device order, which no other request touches while this lives.
pub struct Located<'a> {
    pub readings: Vec<Reading>,
    _claim: Claim<'a>,
}
