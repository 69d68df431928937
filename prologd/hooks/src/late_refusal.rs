//! Refuses a job that is due a mode, when a task or `reconcile` finds that it has not been given it.

use std::io;

use gpu_mode_core::owner::OwnerId;
use gpu_mode_core::policy::Grant;
use gpu_mode_core::problem::Problem;
use gpu_mode_job::cause::Cause;
use gpu_mode_job::consequence::{Asker, OnNodeFault};
use gpu_mode_job::stopping::{BATCH_STEP_ID, Caller};
use gpu_mode_job::verdict::{Owed, Verdict};
use gpu_mode_slurm::controller::stop_job::Action;

use crate::surroundings::Surroundings;
use crate::{due, give_mode, tell_slurm};

pub(crate) fn prolog_cut_short() -> Problem {
    Problem::new(
        Cause::PrologSkipped,
        "the prolog was cut short before this job had its mode",
    )
    .advise("submit it again")
}

/// The job's mode, and who chose it. A job that has not got as far as a set is not in the ledger.
pub(crate) fn grant_of(on: &dyn Surroundings, verdict: &Verdict) -> Option<Grant> {
    let ledger = on.ledger().unwrap_or_default();
    let holding = ledger.get(OwnerId::Job(verdict.facts().into()));
    holding
        .map(|holding| holding.grant())
        .or(give_mode::asked_by(verdict))
}

/// Lets a job start whose prolog was cut short, if it is due no change.
pub(crate) fn excuse_if_due_nothing(on: &dyn Surroundings, verdict: Verdict) -> Verdict {
    if !verdict.awaits_mode() || due::may_be_due_change(on, &verdict, None) {
        return verdict;
    }
    on.jobs()
        .change_or_assume(&verdict, &Verdict::run_without_mode)
}

pub(crate) fn refuse_job(on: &dyn Surroundings, verdict: &Verdict, problem: &Problem) -> Verdict {
    give_mode::put_on_record(on, verdict, grant_of(on, verdict), problem);
    let owed = Owed::after(problem.cause, Asker::JobAfterProlog, OnNodeFault::default());
    on.jobs().change_or_assume(verdict, &|verdict| {
        if let Some(owed) = owed {
            verdict.refuse_job(&problem.to_string(), owed);
        }
    })
}

/// The task hook tells the user first, and then has Slurm told what the stored verdict owes. If the
/// refusal could not be stored, Slurm is told here.
pub(crate) fn refuse_for_task(
    on: &dyn Surroundings,
    verdict: &Verdict,
    step_id: u32,
    problem: &Problem,
) {
    let refused = refuse_job(on, verdict, problem);
    let stored = on.jobs().read(verdict.facts().job_id);
    if stored.as_ref() != Some(&refused) {
        let caller = if step_id == BATCH_STEP_ID {
            Caller::BatchStep
        } else {
            Caller::Step
        };
        let _ = tell_slurm::stop_job(on, &refused, caller);
    }
}

/// For a job that is still on the node when no prolog is at work. One whose prolog was killed is
/// refused first.
pub fn stop_if_refused(on: &dyn Surroundings, verdict: &Verdict) -> io::Result<Action> {
    let verdict = &excuse_if_due_nothing(on, verdict.clone());
    if verdict.awaits_mode() {
        let refused = refuse_job(on, verdict, &prolog_cut_short());
        return tell_slurm::stop_job(on, &refused, Caller::Other);
    }
    match verdict.status().owed() {
        Some(_) => tell_slurm::stop_job(on, verdict, Caller::Other),
        None => Ok(Action::Nothing),
    }
}
