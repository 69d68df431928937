//! Holds back a batch script until the job's other nodes have given it its mode.

use std::io;

use gpu_mode_job::exit::Exit;
use gpu_mode_job::step::Question;
use gpu_mode_job::text::message;
use gpu_mode_job::verdict::Verdict;
use gpu_mode_slurm::controller::batch_step;
use gpu_mode_slurm::controller::commands::{Commands, TimeLimits, is_controller_away};

use crate::system::System;
use crate::{due, refusal};

/// Whether a job that has no mode on this node may have one on another.
fn may_have_mode_elsewhere(system: &dyn System, slurm: &dyn Commands, verdict: &Verdict) -> bool {
    let job = verdict.facts();
    // Without `PrologFlags=Alloc`, the other nodes have had no prolog yet.
    if system
        .stored_node()
        .is_some_and(|node| !node.prolog_at_allocation)
    {
        return false;
    }
    let has_gpus = !verdict.gpus().positions.is_empty();
    (has_gpus && due::may_have_default(system, verdict, None))
        || (job.het_leader.is_some() && batch_step::has_gres(slurm, job).unwrap_or(false))
}

/// The line with which the batch step fails, if another node has refused the job.
fn refusal_elsewhere(
    system: &dyn System,
    verdict: &Verdict,
    question: Question,
) -> io::Result<Option<String>> {
    let job = verdict.facts();
    let slurm = match system.slurm(Some(job), TimeLimits::IN_A_STEP) {
        Err(_) if question != Question::OtherNodes => return Ok(None),
        slurm => slurm?,
    };
    let listed = match question {
        Question::EarlierRefusal => batch_step::without_waiting(&*slurm, job).ok(),
        Question::ModeElsewhere if !may_have_mode_elsewhere(system, &*slurm, verdict) => None,
        Question::ModeElsewhere | Question::OtherNodes => {
            let long_prolog = refusal::long_prolog(system.stored_node().as_ref());
            Some(batch_step::after_all_prologs(&*slurm, job, long_prolog)?)
        }
    };
    Ok(listed.and_then(|listed| batch_step::refusal_of(&*slurm, &listed, &job.node)))
}

/// It waits for about ten seconds, after which the plugin asks again.
pub fn check(system: &dyn System, verdict: &Verdict, question: Question) -> Result<(), Exit> {
    let from_this_node = |text: &str| message(&verdict.facts().node, text);
    match refusal_elsewhere(system, verdict, question) {
        Ok(None) => Ok(()),
        Ok(Some(line)) => Err(Exit::StepRefused(line)),
        Err(error) if is_controller_away(&error) => Err(Exit::StillWaiting(from_this_node(
            "the script waits for the prologs of the job's other nodes to end, and for the controller to say so",
        ))),
        Err(error) => Err(Exit::StepRefused(from_this_node(&format!(
            "cannot learn whether the job's other nodes have its mode ({error}); submit it again"
        )))),
    }
}
