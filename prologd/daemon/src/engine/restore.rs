//! Ends owners' holds on their GPUs: at an epilog, for an admin, or after a crash.

use gpu_mode_core::ledger::Holding;
use gpu_mode_core::owner::OwnerId;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::Report;

use super::Engine;
use super::claims::Key;
use super::undo::Reason;
use super::work::Work;

impl Engine {
    /// Puts back what one owner holds while it still runs.
    pub(super) fn release(&self, id: OwnerId) -> Report {
        self.for_each_owner(&[id], None, |work, id| {
            work.release_if(id, Reason::Restore, |_| true)
        })
    }

    /// Finishes what an earlier daemon left: applies cut short, and jobs that ended while it was
    /// away.
    pub fn recover(&self) {
        let is_over = |holding: &Holding| holding.is_over(&self.jobs);
        let unfinished = self.select(|holding| holding.is_applying() || is_over(holding));
        self.for_each_owner(&unfinished, None, |work, id| {
            work.release_if(id, Reason::Reclaim, is_over)
        });
    }

    /// Puts back the other GPUs of jobs that a new owner has shown to be over.
    pub(super) fn finish_reclaims(&self) {
        let is_partly_back =
            |holding: &Holding| holding.is_restoring() && holding.owner.job().is_some();
        let owners = self.select(is_partly_back);
        self.for_each_owner(&owners, None, |work, id| {
            work.release_if(id, Reason::Reclaim, is_partly_back)
        });
    }
}

impl Work<'_> {
    /// Puts back what a job id holds, for its epilog or for an admin. With no id, what admins'
    /// commands hold.
    pub fn restore(&mut self, job_id: Option<u32>) -> Result<(), Problem> {
        let engine = self.engine;
        let _claim = self.claim(vec![Key::owner(job_id)])?;
        // An epilog has ended its own verdict, so one that is there belongs to a later run.
        let later_run = match (job_id, &self.admin) {
            (Some(job_id), None) => engine
                .jobs
                .read(job_id)
                .map(|verdict| OwnerId::Job(verdict.facts().into())),
            _ => None,
        };
        for id in engine.select(|holding| holding.owner.id().job_id() == job_id) {
            if Some(id) != later_run {
                self.release_if(id, Reason::Restore, |_| true)?;
            }
        }
        engine.clear_marks();
        Ok(())
    }

    /// Ends an owner's hold, if that is still `due` once its GPUs are claimed.
    pub fn release_if(
        &mut self,
        id: OwnerId,
        reason: Reason<'_>,
        due: impl Fn(&Holding) -> bool,
    ) -> Result<(), Problem> {
        self.undo_interrupted_apply(id)?;
        let claimed = self.claim_holding(id)?;
        if let Some((holding, _claim)) = claimed.filter(|(holding, _)| due(holding)) {
            self.undo(&holding, reason)?;
        }
        Ok(())
    }
}
