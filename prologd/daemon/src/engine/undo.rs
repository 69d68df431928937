//! The one way back, from the ledger alone: revoke the verdict, set, read back, audit, and let go.

use gpu_mode_core::audit::{Event, GpuChange, Record};
use gpu_mode_core::cause::Cause;
use gpu_mode_core::gpu::{GpuId, Uuid};
use gpu_mode_core::ledger::{HeldGpu, Holding};
use gpu_mode_core::owner::{Owner, OwnerId};
use gpu_mode_core::policy::Source;
use gpu_mode_core::problem::{PUT_BACK, Problem};
use gpu_mode_job::jobs::ChangeError;
use gpu_mode_job::mode::ComputeMode;

use super::Engine;
use super::drive::Move;
use super::work::Work;

#[derive(Clone, Copy)]
pub enum Reason<'a> {
    /// An apply has failed or was cut short. `tried` is what is known of its sets.
    SetFailed {
        problem: &'a Problem,
        tried: &'a [Move],
    },
    /// The job's epilog, an admin or the job's own step has asked.
    Restore,
    /// The owner is over, and no epilog has put its GPUs back.
    Reclaim,
    /// Idle GPUs go to the baseline.
    Baseline,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Undone {
    Restored,
    /// The GPU declines the baseline but is as it was found, or has no mode any more. That is no
    /// reason to drain.
    LeftAsFound,
    /// The GPU stays in the ledger.
    Failed(Problem),
}

pub struct UndoneGpu {
    pub id: GpuId,
    before: Option<ComputeMode>,
    pub after: Option<ComputeMode>,
    pub result: Undone,
}

impl UndoneGpu {
    pub fn is_done(&self) -> bool {
        self.problem().is_none()
    }

    fn problem(&self) -> Option<&Problem> {
        match &self.result {
            Undone::Failed(problem) => Some(problem),
            Undone::Restored | Undone::LeftAsFound => None,
        }
    }

    fn change(&self) -> GpuChange {
        GpuChange {
            pending: !self.is_done(),
            ..GpuChange::new(&self.id, self.before, self.after)
        }
    }
}

impl Reason<'_> {
    /// What the failed apply did to this GPU.
    fn set_of(&self, gpu: &HeldGpu) -> Option<&Move> {
        match self {
            Reason::SetFailed { tried, .. } => {
                tried.iter().find(|moved| moved.gpu.uuid == gpu.id.uuid)
            }
            Reason::Restore | Reason::Reclaim | Reason::Baseline => None,
        }
    }
}

/// What became of a GPU that is not to be touched: a share has changed nothing, and another call on
/// a GPU that has just hung would only keep the others waiting.
fn untouched(holding: &Holding, gpu: &HeldGpu, reason: Reason<'_>) -> Option<Move> {
    let id = gpu.id.clone();
    if holding.is_share {
        return Some(Move {
            gpu: id,
            before: Some(gpu.found),
            after: Some(gpu.found),
            problem: None,
        });
    }
    let problem = reason.set_of(gpu)?.problem.clone();
    let hang = problem.filter(|problem| problem.cause == Cause::GpuHung)?;
    Some(Move {
        gpu: id,
        before: None,
        after: None,
        problem: Some(hang),
    })
}

fn judge(gpu: &HeldGpu, moved: &Move, reason: Reason<'_>) -> Undone {
    let Some(problem) = &moved.problem else {
        return Undone::Restored;
    };
    let is_rollback = matches!(reason, Reason::SetFailed { .. });
    let is_as_found = problem.cause == Cause::Mig || moved.after == Some(gpu.found);
    if !is_rollback && problem.cause.is_refusal() && is_as_found {
        return Undone::LeftAsFound;
    }
    Undone::Failed(Problem {
        cause: Cause::RestoreFailed,
        what_happened: format!("cannot restore {}: {}", moved.gpu, problem.what_happened),
        what_to_do: problem.what_to_do.clone(),
        gpu: Some(moved.gpu.minor),
        rule: None,
    })
}

/// The mode that the record starts from. A rollback is one record together with its apply.
fn mode_before(
    holding: &Holding,
    gpu: &HeldGpu,
    moved: &Move,
    reason: Reason<'_>,
) -> Option<ComputeMode> {
    let way_back = holding.way_back(gpu);
    match (reason, reason.set_of(gpu)) {
        (_, Some(set)) => set.before,
        (Reason::SetFailed { .. }, None) if moved.problem.is_some() => Some(way_back),
        (Reason::SetFailed { .. }, None) => moved.before,
        // A crash between an earlier undo's set and its record must not hide the change.
        _ if holding.is_restoring() && moved.before == Some(way_back) && !holding.is_share => {
            Some(holding.mode_while_held(gpu))
        }
        _ => moved.before,
    }
}

/// `None` if there is nothing to tell.
fn record_of(holding: &Holding, undone: &[UndoneGpu], reason: Reason<'_>) -> Option<Record> {
    let (owner, grant) = (&holding.owner, Some(holding.grant()));
    let failure = undone.iter().find_map(UndoneGpu::problem);
    let result_of = |event| match failure {
        Some(problem) => Record::new(event, owner, grant).failed(problem),
        None => Record::new(event, owner, grant),
    };
    let record = match reason {
        Reason::SetFailed { problem, .. } => Record::denial(owner, grant, problem),
        Reason::Restore => result_of(Event::Restore),
        Reason::Reclaim => result_of(Event::Reclaim),
        // An idle GPU that declines the baseline would otherwise add a record at every reconcile.
        Reason::Baseline
            if undone
                .iter()
                .all(|gpu| gpu.is_done() && gpu.before == gpu.after) =>
        {
            return None;
        }
        Reason::Baseline => result_of(Event::Drift),
    };
    Some(Record {
        gpus: undone.iter().map(UndoneGpu::change).collect(),
        ..record
    })
}

impl Engine {
    /// Keeps later tasks of a job from being told of a mode that it no longer has.
    pub(super) fn revoke(&self, owner: &Owner, what_happened: &str) -> Result<(), Problem> {
        let Owner::Job(job) = owner else {
            return Ok(());
        };
        let revoked = self.jobs.change(job.id.job_id, job.id.run, |verdict| {
            verdict.revoke(what_happened)
        });
        match revoked {
            Ok(_) | Err(ChangeError::RunIsOver) => Ok(()),
            Err(ChangeError::Locked) => Err(ChangeError::Locked.into()),
            // On a full disk, a verdict can still be taken away.
            Err(ChangeError::Unwritable(_)) => {
                self.jobs.end(job.id.job_id);
                Ok(())
            }
        }
    }

    /// The job goes on, but its GPUs could not be kept in its mode.
    pub(super) fn revoke_lost_mode(
        &self,
        holding: &Holding,
        problem: &Problem,
    ) -> Result<(), Problem> {
        self.revoke(
            &holding.owner,
            &format!(
                "this job's GPUs have lost their mode: {}",
                problem.what_happened
            ),
        )
    }
}

impl Work<'_> {
    /// Undoes a whole holding, whose GPUs must be claimed.
    pub fn undo(
        &mut self,
        holding: &Holding,
        reason: Reason<'_>,
    ) -> Result<Vec<UndoneGpu>, Problem> {
        let all: Vec<Uuid> = holding.gpus.iter().map(|gpu| gpu.id.uuid.clone()).collect();
        self.undo_some(holding, &all, reason)
    }

    /// Undoes a holding on the `claimed` GPUs. Whether each went back is in the result, and in the
    /// audit record.
    pub fn undo_some(
        &mut self,
        holding: &Holding,
        claimed: &[Uuid],
        reason: Reason<'_>,
    ) -> Result<Vec<UndoneGpu>, Problem> {
        let (engine, id) = (self.engine, holding.owner.id());
        let is_rollback = matches!(reason, Reason::SetFailed { .. });
        let mut going_back = holding.clone();
        if !is_rollback {
            engine.revoke(&holding.owner, PUT_BACK)?;
            engine.change_holding(id, Holding::begin_restore);
            going_back.begin_restore();
        }

        let gpus: Vec<&HeldGpu> = holding
            .gpus
            .iter()
            .filter(|gpu| claimed.contains(&gpu.id.uuid))
            .collect();
        let moves = self.move_back(&going_back, &gpus, reason);
        if holding.is_held() {
            self.check_that_driver_kept(
                holding.grant().mode,
                moves.iter().flat_map(|moved| moved.before),
            );
        }
        let mut undone = Vec::new();
        for (gpu, moved) in gpus.into_iter().zip(&moves) {
            let before = mode_before(holding, gpu, moved, reason);
            undone.push(UndoneGpu {
                id: moved.gpu.clone(),
                before,
                after: moved.after,
                result: judge(gpu, moved, reason),
            });
        }

        // A job whose earlier mode has not come back must not be told of it.
        let revoked = match (reason, holding.previous()) {
            (Reason::SetFailed { problem, .. }, Some(_))
                if !undone.iter().all(UndoneGpu::is_done) =>
            {
                engine.revoke_lost_mode(holding, problem)
            }
            _ => Ok(()),
        };
        if let Some(mut record) = record_of(holding, &undone, reason) {
            if self.admin.is_some() && matches!(reason, Reason::Restore | Reason::Reclaim) {
                record.source = Some(Source::Admin);
            }
            self.audit(record);
        }
        let done: Vec<Uuid> = undone
            .iter()
            .filter(|gpu| gpu.is_done())
            .map(|gpu| gpu.id.uuid.clone())
            .collect();
        engine.change_holding(id, |holding| match reason {
            Reason::SetFailed { .. } => holding.finish_rollback(&done),
            Reason::Restore | Reason::Reclaim | Reason::Baseline => {
                holding.finish_restore(claimed, &done)
            }
        });
        revoked.map(|()| undone)
    }

    /// One move for each of `gpus`, in their order.
    fn move_back(&mut self, holding: &Holding, gpus: &[&HeldGpu], reason: Reason<'_>) -> Vec<Move> {
        let to_touch = gpus
            .iter()
            .filter(|gpu| untouched(holding, gpu, reason).is_none());
        let targets: Vec<_> = to_touch
            .map(|gpu| (&gpu.id, holding.way_back(gpu)))
            .collect();
        let mut driven = self.read_and_drive(&targets).into_iter();
        gpus.iter()
            .filter_map(|gpu| untouched(holding, gpu, reason).or_else(|| driven.next()))
            .collect()
    }

    /// Rolls back an apply that is not running, which under its owner's claim means that a crash
    /// cut it short.
    pub fn undo_interrupted_apply(&mut self, id: OwnerId) -> Result<(), Problem> {
        let claimed = self.claim_holding(id)?;
        if let Some((holding, _claim)) = claimed.filter(|(holding, _)| holding.is_applying()) {
            let problem =
                &Problem::new(Cause::Daemon, "prologd was stopped while it set this mode");
            self.undo(
                &holding,
                Reason::SetFailed {
                    problem,
                    tried: &[],
                },
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use gpu_mode_core::examples::inventory;
    use gpu_mode_job::mode::ComputeMode::{Default, ExclusiveProcess};

    use super::*;

    #[test]
    fn only_a_gpu_that_declines_and_is_as_it_was_found_is_excused() {
        let id = inventory(&[0]).known().next().unwrap().id.clone();
        let gpu = HeldGpu {
            id: id.clone(),
            found: Default,
            restore_to: ExclusiveProcess,
        };
        let problem = &Problem::new(Cause::Internal, "");
        let rollback = Reason::SetFailed {
            problem,
            tried: &[],
        };
        for (cause, after, reason, is_excused) in [
            (Cause::NotSupported, Some(Default), Reason::Restore, true),
            (Cause::Forgotten, Some(Default), Reason::Baseline, true),
            (Cause::Mig, None, Reason::Reclaim, true),
            (
                Cause::NotSupported,
                Some(ComputeMode::Prohibited),
                Reason::Restore,
                false,
            ),
            (Cause::ReadBack, Some(Default), Reason::Restore, false),
            (Cause::NotSupported, Some(Default), rollback, false),
        ] {
            let moved = Move {
                gpu: id.clone(),
                before: after,
                after,
                problem: Some(Problem::new(cause, "")),
            };
            assert_eq!(
                judge(&gpu, &moved, reason) == Undone::LeftAsFound,
                is_excused,
                "{cause:?} {after:?}"
            );
        }
    }
}
