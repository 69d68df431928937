//! The daemon's part of `selftest`: sets one idle GPU for an admin.

use gpu_mode_core::cause::Cause;
use gpu_mode_core::config::Sees;
use gpu_mode_core::gpu::{GpuId, Inventory, Uuid};
use gpu_mode_core::owner::Owner;
use gpu_mode_core::policy::{Grant, Source};
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::{Report, Trial};
use gpu_mode_core::util::lock;

use super::Engine;
use super::claims::Key;
use super::plan::SetRequest;
use super::set::Failure;
use super::work::Work;
use crate::nvml::DriverError;

fn find_in(inventory: &Inventory, uuid: &Uuid) -> Option<GpuId> {
    let gpu = inventory.known().find(|gpu| gpu.id.uuid == *uuid)?;
    Some(gpu.id.clone())
}

impl Engine {
    /// While any GPU has never answered, there is no inventory.
    fn find(&self, uuid: &Uuid) -> Result<GpuId, Problem> {
        if let Some(gpu) = self
            .inventory()
            .and_then(|inventory| find_in(&inventory, uuid))
        {
            return Ok(gpu);
        }
        let inventory = self.snapshot_for_root()?.inventory();
        find_in(&inventory, uuid).ok_or_else(|| DriverError::NotFound.about(uuid))
    }

    /// One step of a selftest. `owner` is the same for all its steps, and is filled in by the
    /// first.
    pub(super) fn trial(&self, owner: &mut Option<Owner>, trial: &Trial) -> Report {
        let mut work = match trial.sees {
            Some(sees) => self.work_seeing(&trial.admin, sees),
            None => self.work(Some(&trial.admin)),
        };
        let result = work.trial(owner, trial);
        if result.is_ok() && trial.sees == Some(Sees::Own) {
            *lock(&self.hiding_failure) = None;
        }
        work.report(result)
    }
}

impl Work<'_> {
    fn trial(&mut self, owner: &mut Option<Owner>, trial: &Trial) -> Result<(), Problem> {
        let _admin = self.claim(vec![Key::Admin])?;
        let gpu = &self.engine.find(&trial.gpu)?;
        let _gpu = self.claim(Key::gpus([gpu]))?;
        if owner
            .as_ref()
            .is_some_and(|owner| self.engine.holding(owner.id()).is_none())
        {
            let what_happened = format!("a job has been given {gpu}, so the selftest let go of it");
            return Err(Problem::new(Cause::SharedGpu, what_happened));
        }
        let readings = self.read_all(&[gpu])?;
        if trial.sees == Some(Sees::Own) {
            self.check_that_nvml_sees_one_gpu()?;
        }
        let owner = owner.get_or_insert_with(|| Owner::Admin(self.engine.admin(&trial.admin)));
        let wanted = SetRequest::whole_gpus(
            owner.clone(),
            Grant {
                mode: trial.mode,
                source: Source::Admin,
            },
        );
        self.set(&wanted, &readings, &|_| Ok(()))
            .map_err(Failure::into_problem)
    }

    fn check_that_nvml_sees_one_gpu(&self) -> Result<(), Problem> {
        let Some(scan) = self
            .session
            .last_scan()
            .filter(|scan| scan.listed.len() != 1)
        else {
            return Ok(());
        };
        let why = scan
            .hiding_error
            .as_deref()
            .unwrap_or("the driver disregards it");
        let what_happened = format!(
            "NVML cannot be kept to one GPU ({why}), and sees {}",
            scan.listed.len()
        );
        Err(Problem::new(Cause::Internal, what_happened))
    }
}
