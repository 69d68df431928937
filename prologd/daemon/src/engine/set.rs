//! The one way to a mode: write the ledger, set, read back, audit, and on any failure undo.

use gpu_mode_core::audit::{Boot, Event, Record};
use gpu_mode_core::ledger::Holding;
use gpu_mode_core::problem::Problem;

use super::drive::{self, Move};
use super::plan::{self, SetRequest};
use super::undo::{Reason, UndoneGpu};
use super::work::Work;
use crate::nvml::Reading;

pub enum Failure {
    /// It is not on record yet.
    BeforeAnySet(Problem),
    /// The undo has put it on record, in both of these.
    RolledBack(Problem),
    PartlyRolledBack(Problem),
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Failure {
        Failure::BeforeAnySet(problem)
    }
}

impl Failure {
    pub fn into_problem(self) -> Problem {
        match self {
            Failure::BeforeAnySet(problem)
            | Failure::RolledBack(problem)
            | Failure::PartlyRolledBack(problem) => problem,
        }
    }

    /// Whether the GPUs are known to be as they were before the request. After a fault, nothing is
    /// taken as known.
    pub fn left_gpus_unchanged(&self) -> bool {
        match self {
            Failure::BeforeAnySet(problem) | Failure::RolledBack(problem) => {
                problem.cause.is_refusal()
            }
            Failure::PartlyRolledBack(_) => false,
        }
    }
}

impl Work<'_> {
    /// Brings claimed GPUs, in the state of `readings`, to the mode that is wanted.
    ///
    /// `may_begin` is asked with the ledger locked. An epilog ends the verdict before it reads
    /// the ledger, so either it finds this holding, or `may_begin` finds no verdict.
    pub fn set(
        &mut self,
        wanted: &SetRequest,
        readings: &[Reading],
        may_begin: &dyn Fn(&Work<'_>) -> Result<(), Problem>,
    ) -> Result<(), Failure> {
        let (engine, mode) = (self.engine, wanted.grant.mode.compute_mode());
        let holding = plan::holding(&engine.ledger(), wanted, readings)?;
        let is_mending = holding.previous() == Some(wanted.grant);
        if is_mending && readings.iter().all(|reading| reading.mode == mode) {
            return Ok(());
        }
        engine.write_ledger_first(|ledger| {
            may_begin(self)?;
            ledger.put(holding.clone());
            Ok(())
        })?;

        let targets: Vec<_> = holding.gpus.iter().map(|gpu| (&gpu.id, mode)).collect();
        let moves = self.drive(&targets, readings.iter().cloned().map(Ok).collect());
        if let Some(problem) = drive::worst(&moves) {
            return Err(self.roll_back(&holding, &moves, problem));
        }
        let event = if is_mending {
            Event::Drift
        } else {
            Event::Apply
        };
        let record = Record::new(event, &wanted.owner, Some(wanted.grant));
        self.audit(Record {
            boot: Boot::current().filter(|_| event == Event::Apply),
            gpus: moves.iter().map(Move::change).collect(),
            ..record
        });
        engine.change_holding(wanted.owner.id(), Holding::finish_apply);
        Ok(())
    }

    fn roll_back(&mut self, holding: &Holding, tried: &[Move], problem: Problem) -> Failure {
        let undone = self.undo(
            holding,
            Reason::SetFailed {
                problem: &problem,
                tried,
            },
        );
        match undone {
            Ok(gpus) if gpus.iter().all(UndoneGpu::is_done) => Failure::RolledBack(problem),
            Ok(_) | Err(_) => Failure::PartlyRolledBack(problem),
        }
    }
}
