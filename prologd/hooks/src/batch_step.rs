//! `batch-step`: holds back a batch script until the job's other nodes have given it its mode.

use std::io;

use gpu_mode_job::stopping::{Question, STILL_WAITING, Wait};
use gpu_mode_job::text::message;
use gpu_mode_job::verdict::{Facts, Verdict};
use gpu_mode_slurm::controller::batch_step;
use gpu_mode_slurm::controller::commands::{Commands, is_controller_away};

use crate::due;
use crate::exit::Exit;
use crate::surroundings::Surroundings;
use crate::tell_slurm::{self, BEFORE_JOB_LIMITS, BRIEF_LIMITS};

pub fn run(on: &dyn Surroundings, job_id: u32, question: Question, wait: Wait) -> Exit {
    on.jobs()
        .read(job_id)
        .and_then(|verdict| check_batch_job(on, &verdict, question, wait))
        .map_or(Exit::Done, Exit::Tell)
}

/// Whether a job that has no mode on this node may have one on another.
fn may_have_mode_elsewhere(on: &dyn Surroundings, slurm: &dyn Commands, verdict: &Verdict) -> bool {
    let job = verdict.facts();
    // Without `PrologFlags=Alloc`, the other nodes have had no prolog yet.
    if on
        .stored_node()
        .is_some_and(|node| !node.prolog_at_allocation)
    {
        return false;
    }
    let has_gpus = !verdict.gpus().positions.is_empty();
    (has_gpus && due::may_have_default(on, verdict, None))
        || (job.het_leader.is_some() && batch_step::has_gres(slurm, job).unwrap_or(false))
}

/// The line with which the batch step fails, or after a brief wait the one that says what it waits
/// for.
fn check_batch_job(
    on: &dyn Surroundings,
    verdict: &Verdict,
    question: Question,
    wait: Wait,
) -> Option<String> {
    let job = verdict.facts();
    let limits = match wait {
        Wait::Brief => BRIEF_LIMITS,
        Wait::Long => BEFORE_JOB_LIMITS,
    };
    let slurm = match on.slurm(Some(job), limits) {
        Ok(slurm) => slurm,
        Err(error) => return (question == Question::OtherNodes).then(|| no_answer(job, &error)),
    };
    let slurm = &*slurm;
    let long_prolog = tell_slurm::long_prolog(on.stored_node().as_ref());
    let listed = match question {
        Question::EarlierRefusal => Ok(batch_step::without_waiting(slurm, job).ok()?),
        Question::ModeElsewhere if !may_have_mode_elsewhere(on, slurm, verdict) => return None,
        Question::ModeElsewhere | Question::OtherNodes => {
            batch_step::after_all_prologs(slurm, job, long_prolog)
        }
    };
    match listed {
        Ok(listed) => batch_step::refusal_of(slurm, &listed, &job.node),
        Err(error) if wait == Wait::Brief && is_controller_away(&error) => Some(format!(
            "{STILL_WAITING}the prologs of the job's other nodes to end, and for the controller to \
             say so"
        )),
        Err(error) => Some(no_answer(job, &error)),
    }
}

fn no_answer(job: &Facts, error: &io::Error) -> String {
    let text = format!(
        "cannot learn whether the job's other nodes have its mode ({error}); submit it again"
    );
    message(&job.node, &text)
}
