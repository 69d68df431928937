//! The daemon's part of `reconcile` and `selftest`.

use super::claims::Key;
use super::plan::Wish;
use super::{Engine, Work, apply};
use crate::nvml::{DriverError, Reading, Sees};
use gpu_mode_common::mode::Mode;
use gpu_mode_shared::audit::{Event, Record};
use gpu_mode_shared::gpu::{GpuId, Inventory, Uuid};
use gpu_mode_shared::ledger::{HeldGpu, Holding, Job, Phase, RunId};
use gpu_mode_shared::policy::{Grant, Source};
use gpu_mode_shared::problem::{Cause, Problem};
use gpu_mode_shared::protocol::{Reconcile, Trial};
use gpu_mode_shared::util::lock;

impl Engine {
    /// Reclaims from jobs that are over, mends running jobs' GPUs, and sets idle ones to the baseline.
    pub fn reconcile(&self, request: &Reconcile) -> Result<Vec<Record>, Problem> {
        let is_over = |holding: &Holding| {
            let id = holding.job.id;
            matches!(holding.phase, Phase::Restoring | Phase::Stuck)
                || request.over.contains(&id)
                || self.is_over(id)
        };
        let mut records = self.each(&self.select(is_over), |work, id| {
            work.admin = Some(request.admin.clone());
            work.release(id, Event::Reclaim)
        });
        // Verdicts whose epilog never came. Looking twice keeps that of a later run.
        let forgotten = |id: &&RunId| {
            self.jobs
                .read(id.job_id)
                .is_some_and(|verdict| verdict.run == id.run)
        };
        for id in request.over.iter().filter(forgotten) {
            self.jobs.end(id.job_id);
        }

        let config = self.config();
        let running = self.select(|holding| holding.phase == Phase::Held && !holding.guest);
        if running.is_empty() && config.policy.baseline.is_none() && config.metrics_path.is_none() {
            return Ok(records);
        }
        // One look decides what to claim, so that jobs do not wait for a check that finds nothing.
        let look = self.root_look()?;
        look.driver
            .as_ref()
            .map_err(|error| error.about("the GPUs"))?;
        let strays = |gpu: &GpuId, mode: Mode| {
            look.readings()
                .any(|seen| seen.gpu.uuid == gpu.uuid && seen.mode != mode && !seen.mig)
        };
        let drifted = self.select(|holding| {
            running.contains(&holding.job.id)
                && holding
                    .gpus
                    .iter()
                    .any(|gpu| strays(&gpu.id, holding.grant.mode))
        });
        records.extend(self.each(&drifted, |work, id| {
            work.admin = Some(request.admin.clone());
            work.with_holding(id, Work::mend)
        }));

        if let Some(baseline) = config.policy.baseline {
            let inventory = look.inventory();
            let idle = request
                .idle
                .positions
                .iter()
                .flat_map(|at| request.idle.layout.gpu_at(*at, &inventory));
            let idle: Vec<&GpuId> = idle
                .map(|gpu| &gpu.id)
                .filter(|gpu| strays(gpu, baseline))
                .collect();
            let mut work = self.work(Some(&request.admin));
            work.level(&self.admin_job(&request.admin), &idle, baseline)?;
            records.append(&mut work.records);
        }
        Ok(records)
    }

    /// While any GPU has never answered, there is no inventory.
    fn find(&self, uuid: &Uuid) -> Result<GpuId, Problem> {
        let in_it = |inventory: Inventory| {
            inventory
                .known()
                .find(|gpu| gpu.id.uuid == *uuid)
                .map(|gpu| gpu.id.clone())
        };
        let found = match self.inventory().and_then(in_it) {
            Some(gpu) => Some(gpu),
            None => in_it(self.root_look()?.inventory()),
        };
        found.ok_or_else(|| DriverError::NotFound.about(uuid))
    }

    /// Sets one idle GPU for a selftest. `job` is from [`Engine::admin_job`], and the same for all its steps.
    pub fn trial(&self, job: &Job, trial: &Trial, first: bool) -> Result<Vec<Record>, Problem> {
        let mut work = self.work_seeing(
            Some(&trial.admin),
            trial.sees.unwrap_or(self.config().nvml_sees),
        );
        let _job = work.claim(vec![Key::Job(job.id.job_id)])?;
        let gpu = &self.find(&trial.gpu)?;
        let _gpu = work.claim(Key::gpus([gpu]))?;
        if !first && lock(&self.ledger).get(job.id).is_none() {
            return Err(Cause::SharedGpu.says(format!(
                "a job has been given {gpu}, so the selftest let go of it"
            )));
        }
        let grant = Grant {
            mode: trial.mode,
            source: Source::Admin,
        };
        let readings = work.read_all(&[gpu])?;
        if trial.sees == Some(Sees::Own) {
            work.check_that_nvml_sees_one_gpu()?;
        }
        work.settle(
            &Wish {
                job,
                grant,
                part: None,
                shareable: &[],
                baseline: None,
            },
            &readings,
        )?;
        Ok(work.records)
    }
}

impl Work<'_> {
    fn read_all(&mut self, gpus: &[&GpuId]) -> Result<Vec<Reading>, Problem> {
        gpus.iter()
            .zip(self.read(gpus))
            .map(|(gpu, answer)| answer.map_err(|error| error.about(gpu)))
            .collect()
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
        Err(Cause::Internal.says(format!(
            "NVML cannot be kept to one GPU ({why}), and sees {}",
            scan.listed.len()
        )))
    }

    fn mend(&mut self, holding: Holding) -> Result<(), Problem> {
        let Holding {
            job,
            grant,
            gpus,
            phase: Phase::Held,
            ..
        } = &holding
        else {
            return Err(apply::ended());
        };
        let wish = Wish {
            job,
            grant: *grant,
            part: None,
            shareable: &[],
            baseline: None,
        };
        let readings = self.read_all(&gpus.iter().map(|gpu| &gpu.id).collect::<Vec<_>>());
        if grant.mode != Mode::P2p
            && readings
                .iter()
                .flatten()
                .any(|reading| reading.mode == Mode::P2p)
        {
            self.doubt_that_driver_keeps_modes();
        }
        readings
            .and_then(|now| self.settle(&wish, &now))
            .inspect_err(|it| self.audit_denial(job, Some(*grant), it))
    }

    /// Sets idle GPUs to the baseline, as a restore that is in the ledger like any other.
    fn level(&mut self, job: &Job, idle: &[&GpuId], baseline: Mode) -> Result<(), Problem> {
        let _gpus = self.claim(Key::gpus(idle.iter().copied()))?;
        let ledger = self.engine.ledger();
        let free: Vec<&GpuId> = idle
            .iter()
            .copied()
            .filter(|gpu| ledger.on(&gpu.uuid).next().is_none())
            .collect();
        let readings: Vec<Reading> = self
            .read(&free)
            .into_iter()
            .flatten()
            .filter(|it| it.mode != baseline)
            .collect();
        let Some(first) = readings.first() else {
            return Ok(());
        };
        let hold = |it: &Reading| HeldGpu {
            id: it.gpu.clone(),
            found: it.mode,
            restore_to: baseline,
        };
        let holding = Holding {
            job: job.clone(),
            grant: Grant {
                mode: first.mode,
                source: Source::Baseline,
            },
            guest: false,
            phase: Phase::Restoring,
            gpus: readings.iter().map(hold).collect(),
        };
        self.engine.promise(|ledger| {
            ledger.put(holding.clone());
            Ok(())
        })?;
        self.give_back(&holding, |_| true, Event::Drift);
        Ok(())
    }
}
