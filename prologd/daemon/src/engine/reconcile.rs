//! The daemon's part of `reconcile`: reclaims from jobs that are over, mends running jobs' GPUs,
//! and sets idle ones to the baseline.

use gpu_mode_core::audit::Record;
use gpu_mode_core::gpu::GpuId;
use gpu_mode_core::ledger::{HeldGpu, Holding};
use gpu_mode_core::owner::OwnerId;
use gpu_mode_core::policy::{Grant, Source};
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::{Reconcile, Report};
use gpu_mode_job::mode::JobMode;

use super::Engine;
use super::claims::Key;
use super::plan::SetRequest;
use super::set::Failure;
use super::snapshot::Snapshot;
use super::undo::Reason;
use super::work::Work;

impl Engine {
    pub(super) fn reconcile(&self, request: &Reconcile) -> Report {
        let mut report = self.reclaim_from_ended_jobs(request);
        let config = self.config();
        let running = self.select(|holding| holding.is_held() && !holding.is_share);
        if running.is_empty() && config.policy.baseline.is_none() && config.metrics_path.is_none() {
            return report;
        }
        // One snapshot decides what to claim, so that jobs do not wait for a check that finds
        // nothing.
        match self.snapshot_for_root().and_then(Snapshot::with_driver) {
            Ok(snapshot) => {
                report.add(self.mend_running_jobs(request, &running, &snapshot));
                if let Some(baseline) = config.policy.baseline {
                    report.add(self.set_idle_gpus(request, baseline, &snapshot));
                }
            }
            Err(problem) => report.add(problem.into()),
        }
        report
    }

    fn reclaim_from_ended_jobs(&self, request: &Reconcile) -> Report {
        let is_over = |holding: &Holding| {
            let controller_says_so = holding
                .owner
                .job()
                .is_some_and(|job| request.over.contains(&job.id));
            controller_says_so || holding.is_over(&self.jobs)
        };
        // These verdicts' epilogs never came.
        for id in &request.over {
            self.jobs.end_run(id.job_id, id.run);
        }
        let owners = self.select(|holding| is_over(holding) || holding.is_applying());
        self.for_each_owner(&owners, Some(&request.admin), |work, id| {
            work.release_if(id, Reason::Reclaim, is_over)
        })
    }

    fn mend_running_jobs(
        &self,
        request: &Reconcile,
        running: &[OwnerId],
        snapshot: &Snapshot,
    ) -> Report {
        let has_drifted = |holding: &Holding| {
            let mode = holding.grant().mode.compute_mode();
            holding
                .gpus
                .iter()
                .any(|gpu| snapshot.shows_other_mode(&gpu.id, mode))
        };
        let drifted =
            self.select(|holding| running.contains(&holding.owner.id()) && has_drifted(holding));
        self.for_each_owner(&drifted, Some(&request.admin), |work, id| work.mend(id))
    }

    fn set_idle_gpus(&self, request: &Reconcile, baseline: JobMode, snapshot: &Snapshot) -> Report {
        let (inventory, idle) = (snapshot.inventory(), &request.idle);
        let gpus = idle
            .positions
            .iter()
            .flat_map(|at| idle.layout.gpu_at(*at, &inventory));
        let is_off_baseline =
            |gpu: &&GpuId| snapshot.shows_other_mode(gpu, baseline.compute_mode());
        let gpus: Vec<&GpuId> = gpus.map(|gpu| &gpu.id).filter(is_off_baseline).collect();
        let mut work = self.work(Some(&request.admin));
        let result = work.set_to_baseline(&request.admin, &gpus, baseline);
        work.report(result)
    }
}

impl Work<'_> {
    /// A failure to mend is in the audit record, and costs the job its mode.
    fn mend(&mut self, id: OwnerId) -> Result<(), Problem> {
        let claimed = self.claim_holding(id)?;
        let Some((holding, _claim)) = claimed.filter(|(holding, _)| holding.is_held()) else {
            return Ok(());
        };
        match self.set_again(&holding) {
            Err(Failure::BeforeAnySet(problem)) => {
                let revoked = self.engine.revoke_lost_mode(&holding, &problem);
                self.audit(Record::denial(
                    &holding.owner,
                    Some(holding.grant()),
                    &problem,
                ));
                revoked
            }
            Ok(()) | Err(Failure::RolledBack(_) | Failure::PartlyRolledBack(_)) => Ok(()),
        }
    }

    fn set_again(&mut self, holding: &Holding) -> Result<(), Failure> {
        let readings = self.read_all(&holding.gpu_ids())?;
        self.check_that_driver_kept(
            holding.grant().mode,
            readings.iter().map(|reading| reading.mode),
        );
        let wanted = SetRequest::whole_gpus(holding.owner.clone(), holding.grant());
        self.set(&wanted, &readings, &|_| Ok(()))
    }

    /// This is in the ledger like any restore, so that a crash loses neither the change nor its
    /// record.
    fn set_to_baseline(
        &mut self,
        admin: &str,
        idle: &[&GpuId],
        baseline: JobMode,
    ) -> Result<(), Problem> {
        let _claim = self.claim(Key::gpus(idle.iter().copied()))?;
        let (ledger, restore_to) = (self.engine.ledger(), baseline.compute_mode());
        let unowned: Vec<&GpuId> = idle
            .iter()
            .copied()
            .filter(|gpu| ledger.on(&gpu.uuid).next().is_none())
            .collect();
        let mut gpus = Vec::new();
        for reading in self.read(&unowned).into_iter().flatten() {
            if reading.mode != restore_to {
                gpus.push(HeldGpu {
                    id: reading.gpu,
                    found: reading.mode,
                    restore_to,
                });
            }
        }
        if gpus.is_empty() {
            return Ok(());
        }
        let grant = Grant {
            mode: baseline,
            source: Source::Baseline,
        };
        let holding = Holding::going_to_baseline(self.engine.admin(admin), grant, gpus);
        self.engine.write_ledger_first(|ledger| {
            ledger.put(holding.clone());
            Ok(())
        })?;
        self.undo(&holding, Reason::Baseline).map(drop)
    }
}
