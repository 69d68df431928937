//! A job's or a step's request for a mode: plan it, and carry out the plan. Asked again for the
//! same run, it checks the GPUs and mends them.

use gpu_mode_core::audit::Record;
use gpu_mode_core::gpu::Uuid;
use gpu_mode_core::ledger::Ledger;
use gpu_mode_core::owner::{Owner, OwnerId};
use gpu_mode_core::policy::Grant;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::{Applied, Apply};
use gpu_mode_core::util::lock;
use gpu_mode_job::mode::{ComputeMode, JobMode};

use super::claims::Key;
use super::locate::Located;
use super::notices;
use super::plan::{self, Plan, SetRequest, Situation};
use super::set::Failure;
use super::undo::{Reason, Undone};
use super::work::Work;
use crate::nvml::{Detail, Reading};

impl Work<'_> {
    pub fn apply(&mut self, request: &Apply) -> Applied {
        let id = request.job.id;
        let mut applied = Applied {
            grant: request.asked,
            ..Applied::default()
        };
        let claim = self.claim(vec![Key::Job(id.job_id)]);
        let result = match &claim {
            Ok(_) => self.give(request, &mut applied),
            Err(problem) => Err(problem.clone().into()),
        };
        if let Err(failure) = result {
            applied = self.deny(request, applied.grant, failure);
        }
        applied.held = lock(&self.engine.ledger).has_job(id.job_id);
        applied
    }

    /// The whole of a grant. It fills in `applied` as it goes.
    fn give(&mut self, request: &Apply, applied: &mut Applied) -> Result<(), Failure> {
        let plan = self.plan(request)?;
        applied.grant = plan.grant();
        let grant = match plan {
            Plan::Nothing => return Ok(()),
            Plan::ReclaimOnly => None,
            Plan::AdoptDefault(grant) => return Ok(self.adopt_default(request, grant, applied)?),
            Plan::Set(grant) => Some(grant),
        };

        let mut located = self.locate(&request.allocation, detail_needed(request, grant))?;
        self.reclaim(request, &mut located.readings)?;
        applied.grant = grant.filter(|grant| !plan::skips_default(*grant, &located.readings));
        let Some(grant) = applied.grant else {
            return Ok(());
        };

        let wanted = SetRequest {
            owner: Owner::Job(request.job.clone()),
            grant,
            part: request.allocation.part,
            shareable: shareable_gpus(request, &located),
            baseline: self.config.policy.baseline.map(JobMode::compute_mode),
        };
        applied
            .notices
            .extend(notices::strangers(&wanted, &located.readings));
        if notices::needs_peers(&wanted) {
            let peers = self.read_peers(&located.readings)?;
            applied
                .notices
                .extend(notices::no_peer_path(&located.readings, &peers));
        }
        self.set(&wanted, &located.readings, &|work| {
            work.check_awaited(request)
        })?;
        applied.minors = Some(
            located
                .readings
                .iter()
                .map(|reading| reading.gpu.minor)
                .collect(),
        );
        Ok(())
    }

    fn deny(&mut self, request: &Apply, grant: Option<Grant>, failure: Failure) -> Applied {
        let mut applied = Applied {
            unchanged: failure.left_gpus_unchanged(),
            ..Applied::default()
        };
        if let Failure::BeforeAnySet(problem) = &failure {
            // A hook that was killed has asked again since, so this request may have refused
            // nobody.
            applied.unrecorded = self.check_awaited(request).is_err();
            if !applied.unrecorded {
                self.audit(Record::denial(
                    &Owner::Job(request.job.clone()),
                    grant,
                    problem,
                ));
            }
        }
        Applied {
            problem: Some(failure.into_problem()),
            ..applied
        }
    }

    /// Fails unless a hook still waits for this answer. A request can outlive the hook that sent
    /// it.
    fn check_awaited(&self, request: &Apply) -> Result<(), Problem> {
        let id = request.job.id;
        let verdict = self
            .engine
            .jobs
            .read_run(id.job_id, id.run)
            .ok_or_else(Problem::overtaken)?;
        if verdict.awaits(request.request) {
            Ok(())
        } else {
            Err(Problem::overtaken())
        }
    }

    fn plan(&mut self, request: &Apply) -> Result<Plan, Problem> {
        let (engine, id) = (self.engine, request.job.id);
        Ledger::check_none_is_set_aside(&engine.run_dir)?;
        self.undo_interrupted_apply(OwnerId::Job(id))?;
        let ledger = engine.ledger();
        let minors = request
            .allocation
            .likely_minors(engine.inventory().as_ref());
        let verdict = engine.jobs.read_run(id.job_id, id.run);
        let situation = Situation {
            has: ledger.get(OwnerId::Job(id)).map(|holding| holding.grant()),
            in_force: verdict
                .as_ref()
                .and_then(|verdict| verdict.status().in_force),
            named: verdict.and_then(|verdict| verdict.status().named),
            has_leftovers: ledger.has_leftovers_for(
                id,
                request.allocation.part,
                &minors,
                &engine.jobs,
            ),
        };
        plan::for_request(&self.config.policy, request, situation)
    }

    fn adopt_default(
        &mut self,
        request: &Apply,
        grant: Grant,
        applied: &mut Applied,
    ) -> Result<(), Problem> {
        let id = OwnerId::Job(request.job.id);
        let claimed = self.claim_holding(id)?;
        let (mut holding, _claim) = claimed
            .filter(|(holding, _)| holding.is_held())
            .ok_or_else(Problem::overtaken)?;
        holding.adopt(grant);
        applied.minors = Some(holding.gpus.iter().map(|gpu| gpu.id.minor).collect());
        self.engine.write_ledger_first(|ledger| {
            self.check_awaited(request)?;
            ledger.put(holding);
            Ok(())
        })
    }

    /// Takes the claimed GPUs in `readings` back from owners that are over, and brings `readings`
    /// up to date.
    fn reclaim(&mut self, request: &Apply, readings: &mut [Reading]) -> Result<(), Problem> {
        // The request of a job that is itself over says nothing against the GPU's next owner.
        self.check_awaited(request)?;
        let job = request.job.id;
        let uuids: Vec<Uuid> = readings
            .iter()
            .map(|reading| reading.gpu.uuid.clone())
            .collect();
        for other in self.engine.ledger().holdings {
            let has_our_gpu = other.owner.id() != OwnerId::Job(job)
                && uuids.iter().any(|uuid| other.gpu(uuid).is_some());
            if !has_our_gpu {
                continue;
            }
            let is_over = other.is_displaced_by(job, request.allocation.part)
                || other.is_over(&self.engine.jobs);
            if !is_over {
                continue;
            }
            for gpu in self.undo_some(&other, &uuids, Reason::Reclaim)? {
                if let Undone::Failed(problem) = gpu.result {
                    return Err(problem);
                }
                for reading in readings
                    .iter_mut()
                    .filter(|reading| reading.gpu.uuid == gpu.id.uuid)
                {
                    reading.mode = gpu.after.unwrap_or(reading.mode);
                }
            }
        }
        Ok(())
    }
}

/// Other processes matter on a GPU that is made exclusive, and on one that Slurm also shares.
fn detail_needed(request: &Apply, grant: Option<Grant>) -> Detail {
    let is_shareable = !request.allocation.layout.shareable.is_empty();
    match grant {
        Some(grant)
            if is_shareable || grant.mode.compute_mode() == ComputeMode::ExclusiveProcess =>
        {
            Detail::Processes
        }
        _ => Detail::Mode,
    }
}

/// The GPUs on which Slurm may have put shards or `gres/mps` jobs too.
fn shareable_gpus(request: &Apply, located: &Located<'_>) -> Vec<Uuid> {
    let layout = &request.allocation.layout;
    let gpus = layout
        .shareable
        .iter()
        .flat_map(|at| layout.gpu_at(*at, &located.inventory));
    gpus.map(|gpu| gpu.id.uuid.clone()).collect()
}
