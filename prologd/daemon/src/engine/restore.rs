//! Puts GPUs back, from the ledger alone: at an epilog, for a new owner, or after a crash.

use super::claims::Key;
use super::drive::Move;
use super::{Answered, Engine, Work, apply, plan};
use crate::nvml::Reading;
use gpu_mode_common::mode::Mode;
use gpu_mode_shared::allocation::Part;
use gpu_mode_shared::audit::{Event, GpuChange, Outcome, Record};
use gpu_mode_shared::gpu::{GpuId, Uuid};
use gpu_mode_shared::ledger::{HeldGpu, Holding, Job, Phase, RunId};
use gpu_mode_shared::policy::Source;
use gpu_mode_shared::problem::{Cause, Problem};
use gpu_mode_shared::util::lock;

fn cannot_restore(gpu: &GpuId, problem: &Problem) -> Problem {
    Cause::RestoreFailed.says(format!("cannot restore {gpu}: {problem}"))
}

impl Engine {
    /// Puts back what a job id holds, for its epilog or for an admin. Returns the audit records.
    pub fn restore(
        &self,
        job_id: u32,
        admin: Option<&str>,
    ) -> Answered<'_, Result<Vec<Record>, Problem>> {
        let mut work = self.work(admin);
        let result = self
            .restore_with(&mut work, job_id, admin)
            .map(|()| std::mem::take(&mut work.records));
        work.answer(result)
    }

    fn restore_with(
        &self,
        work: &mut Work<'_>,
        job_id: u32,
        admin: Option<&str>,
    ) -> Result<(), Problem> {
        let _job = work.claim(vec![Key::Job(job_id)])?;
        // An epilog has revoked its own verdict, so one that is there belongs to a later run.
        let spared = self
            .jobs
            .read(job_id)
            .filter(|_| admin.is_none())
            .map(|verdict| RunId::of(&verdict));
        for id in
            self.select(|holding| holding.job.id.job_id == job_id && Some(holding.job.id) != spared)
        {
            work.release(id, Event::Restore)?;
        }
        self.clear_marks();
        Ok(())
    }

    /// Puts back what one run holds, although its job goes on. Returns the audit records.
    pub fn release(&self, id: RunId) -> Vec<Record> {
        self.each(&[id], |work, id| work.release(id, Event::Restore))
    }

    /// Finishes what an earlier daemon left: applies cut short, and jobs that ended while it was away.
    pub fn recover(&self) {
        self.each(
            &self.select(|holding| holding.phase != Phase::Held || self.is_over(holding.job.id)),
            |work, id| {
                work.finish_interrupted(id)?;
                let holding = lock(&self.ledger).get(id).cloned();
                let unfinished =
                    holding.is_some_and(|holding| holding.phase != Phase::Held || self.is_over(id));
                if unfinished {
                    work.release(id, Event::Reclaim)
                } else {
                    Ok(())
                }
            },
        );
    }

    /// Puts back the other GPUs of jobs that a new owner has shown to be over.
    pub fn tidy(&self) {
        let unfinished =
            |holding: &Holding| holding.phase == Phase::Restoring && !holding.job.id.is_admin();
        self.each(&self.select(unfinished), |work, id| {
            if lock(&self.ledger).get(id).is_some_and(unfinished) {
                work.release(id, Event::Reclaim)
            } else {
                Ok(())
            }
        });
    }

    pub(super) fn select(&self, test: impl Fn(&Holding) -> bool) -> Vec<RunId> {
        self.ledger()
            .holdings
            .iter()
            .filter(|holding| test(holding))
            .map(|holding| holding.job.id)
            .collect()
    }

    /// Works on each run under its job's claim, side by side, so that a GPU that hangs holds up no other job's.
    pub(super) fn each(
        &self,
        ids: &[RunId],
        act: impl Fn(&mut Work<'_>, RunId) -> Result<(), Problem> + Sync,
    ) -> Vec<Record> {
        let one = |id: RunId| {
            let mut work = self.work(None);
            if let Err(problem) = work
                .claim(vec![Key::Job(id.job_id)])
                .and_then(|_job| act(&mut work, id))
            {
                tracing::warn!(job_id = id.job_id, "job {}: {problem}", id.job_id);
            }
            work.records
        };
        let records = std::thread::scope(|scope| {
            let threads: Vec<_> = ids.iter().map(|id| scope.spawn(|| one(*id))).collect();
            let ends = threads.into_iter().map(|thread| thread.join());
            ends.flat_map(|end| end.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        });
        self.clear_marks();
        records
    }

    pub(super) fn is_over(&self, id: RunId) -> bool {
        self.jobs.is_over(id.job_id, id.run)
    }

    fn clear_marks(&self) {
        let marked = self.jobs.ended();
        let ledger = lock(&self.ledger);
        for job_id in marked
            .into_iter()
            .filter(|id| ledger.holdings.iter().all(|held| held.job.id.job_id != *id))
        {
            self.jobs.clear_mark(job_id);
        }
    }

    /// Keeps later tasks of a job from being told of a mode that it no longer has.
    fn revoke(&self, id: RunId) {
        if let Some(mut verdict) = self
            .jobs
            .read(id.job_id)
            .filter(|verdict| verdict.run == id.run)
        {
            verdict.go_without(
                "this job's GPUs were put back, by an admin or for another job; submit it again"
                    .into(),
            );
            if self.jobs.write(&verdict).is_err() {
                self.jobs.end(id.job_id);
            }
        }
    }
}

impl Work<'_> {
    /// Claims the GPUs of a holding, which is returned as it is once they are claimed.
    pub(super) fn with_holding(
        &mut self,
        id: RunId,
        act: impl FnOnce(&mut Self, Holding) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let engine = self.engine;
        let current = || lock(&engine.ledger).get(id).cloned();
        let Some(holding) = current() else {
            return Ok(());
        };
        let _gpus = self.claim(Key::gpus(holding.gpus.iter().map(|gpu| &gpu.id)))?;
        current().map_or(Ok(()), |holding| act(self, holding))
    }

    /// Rolls back an apply that is not running, which under the job's claim means that a crash cut it short.
    pub(super) fn finish_interrupted(&mut self, id: RunId) -> Result<(), Problem> {
        self.with_holding(id, |work, holding| {
            if matches!(holding.phase, Phase::Applying { .. }) {
                work.roll_back(
                    holding,
                    &[],
                    &Cause::Daemon.says("prologd was stopped while it set this mode"),
                );
            }
            Ok(())
        })
    }

    /// Ends a run's hold. Whether the GPUs went back is in the audit record.
    pub(super) fn release(&mut self, id: RunId, event: Event) -> Result<(), Problem> {
        self.finish_interrupted(id)?;
        self.with_holding(id, |work, holding| {
            work.give_back(&holding, |_| true, event);
            Ok(())
        })
    }

    /// Takes the claimed GPUs in `readings` from jobs that are over, and brings `readings` up to date.
    pub(super) fn reclaim_for(
        &mut self,
        job: &Job,
        part: Option<Part>,
        readings: &mut [Reading],
    ) -> Result<(), Problem> {
        // The request of a job that is itself over is no evidence against the GPU's next owner.
        if !self.engine.is_awaited(job.id) {
            return Err(apply::ended());
        }
        let uuids: Vec<Uuid> = readings
            .iter()
            .map(|reading| reading.gpu.uuid.clone())
            .collect();
        let mut stale = self.engine.ledger().holdings;
        stale.retain(|other| {
            other.job.id != job.id && uuids.iter().any(|uuid| other.gpu(uuid).is_some())
        });
        stale
            .retain(|other| plan::displaces(job, part, other) || self.engine.is_over(other.job.id));
        for other in &stale {
            for moved in self.give_back(other, |uuid| uuids.contains(uuid), Event::Reclaim) {
                if let Some(problem) = moved.problem {
                    return Err(cannot_restore(&moved.gpu, &problem));
                }
                let same = readings
                    .iter_mut()
                    .filter(|reading| reading.gpu.uuid == moved.gpu.uuid);
                same.for_each(|reading| reading.mode = moved.after.unwrap_or(reading.mode));
            }
        }
        Ok(())
    }

    /// Puts back the `chosen` GPUs of a holding, which must be claimed, and audits that.
    pub(super) fn give_back(
        &mut self,
        holding: &Holding,
        chosen: impl Fn(&Uuid) -> bool,
        event: Event,
    ) -> Vec<Move> {
        let (engine, id) = (self.engine, holding.job.id);
        let edit = |change: &dyn Fn(&mut Holding)| {
            engine.note(|ledger| {
                if let Some(mut now) = ledger.get(id).cloned() {
                    change(&mut now);
                    ledger.put(now);
                }
            });
        };
        engine.revoke(id);
        if holding.phase != Phase::Stuck {
            edit(&|now| now.phase = Phase::Restoring);
        }
        let gpus: Vec<&HeldGpu> = holding
            .gpus
            .iter()
            .filter(|gpu| chosen(&gpu.id.uuid))
            .collect();
        let targets = gpus
            .iter()
            .filter(|_| !holding.guest)
            .map(|gpu| (&gpu.id, gpu.restore_to));
        let mut moves = self.read_and_drive(&targets.collect::<Vec<_>>());

        let fell_to_default =
            |moved: &Move| holding.grant.mode != Mode::P2p && moved.before == Some(Mode::P2p);
        if holding.phase == Phase::Held && moves.iter().any(fell_to_default) {
            self.doubt_that_driver_keeps_modes();
        }

        let mut record = Record::new(event, &holding.job, Some(holding.grant));
        for (gpu, moved) in gpus.iter().zip(&mut moves) {
            // A GPU that declines the baseline, but is as it was found, is no reason to drain the node.
            let declined =
                |problem: &Problem| problem.cause == Cause::Mig || moved.after == Some(gpu.found);
            moved
                .problem
                .take_if(|problem| !problem.cause.is_node_fault(true) && declined(problem));
            // A crash between the set and its record must not hide the change.
            let unrecorded =
                holding.phase == Phase::Restoring && moved.before == Some(gpu.restore_to);
            let before = if unrecorded {
                Some(holding.grant.mode)
            } else {
                moved.before
            };
            record.gpus.push(GpuChange {
                pending: moved.problem.is_some(),
                ..GpuChange::new(&moved.gpu, before, moved.after)
            });
            if let Some(problem) = moved
                .problem
                .as_ref()
                .filter(|_| record.result == Outcome::Ok)
            {
                record = record.failed(&cannot_restore(&moved.gpu, problem));
            }
        }
        if holding.guest {
            record.gpus = gpus
                .iter()
                .map(|gpu| GpuChange::new(&gpu.id, Some(gpu.found), Some(gpu.found)))
                .collect();
        }
        if event == Event::Drift {
            record.mode = gpus.first().map(|gpu| gpu.restore_to);
        } else if self.admin.is_some() {
            record.source = Some(Source::Admin);
        }
        let failed = record.result != Outcome::Ok;
        let done: Vec<Uuid> = record
            .gpus
            .iter()
            .filter(|gpu| !gpu.pending)
            .map(|gpu| gpu.uuid.clone())
            .collect();
        // An idle GPU that declines the baseline would otherwise add a record at every reconcile.
        if event != Event::Drift || failed || record.gpus.iter().any(|gpu| gpu.before != gpu.after)
        {
            self.audit(record);
        }
        edit(&|now| {
            now.gpus.retain(|gpu| !done.contains(&gpu.id.uuid));
            if failed && now.gpus.iter().all(|gpu| chosen(&gpu.id.uuid)) {
                now.phase = Phase::Stuck;
            }
        });
        moves
    }
}
