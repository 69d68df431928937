//! Holds back a batch script until the job's other nodes have given it its mode.

use std::io;
use std::path::Path;

use gpu_mode_core::hostlist;
use gpu_mode_job::exit::Exit;
use gpu_mode_job::step::{Question, Step};
use gpu_mode_job::text::message;
use gpu_mode_job::verdict::{Facts, Verdict};
use gpu_mode_slurm::controller::batch_step;
use gpu_mode_slurm::controller::commands::{TimeLimits, is_controller_away};
use gpu_mode_slurm::slurmd::conf::{Conf, LATEST};

use crate::system::System;
use crate::{due, refusal};

/// Whether slurm.conf shows that none of these nodes has a GPU. It cannot for a dynamic node.
fn have_no_gpus(job: &Facts, nodes: &str) -> bool {
    let conf = Conf::read(Path::new(&job.slurm_conf), LATEST);
    let without_gpus = conf.map(|it| it.nodes_without_gpus()).unwrap_or_default();
    let nodes = hostlist::expand(nodes).unwrap_or_default();
    !nodes.is_empty() && nodes.iter().all(|node| without_gpus.contains(node))
}

/// Whether a job that has no mode or no GPU on this node may have both on another.
fn may_have_mode_elsewhere(system: &dyn System, step: &Step, verdict: &Verdict) -> bool {
    let (job, node) = (verdict.facts(), system.stored_node());
    // Without `PrologFlags=Alloc`, the other nodes have had no prolog yet.
    if node.as_ref().is_some_and(|node| !node.prolog_at_allocation) {
        return false;
    }
    if !verdict.gpus().positions.is_empty() {
        return job.het_leader.is_some() || due::may_have_default(system, verdict, None);
    }
    // A job that asks for GPUs has some on each node, and one with whole nodes has all that are there.
    let has_passed_over_gpus = job.het_leader.is_none() && node.is_some_and(|it| it.has_nvidia());
    !has_passed_over_gpus && !have_no_gpus(job, &step.node_list)
}

/// The line with which the batch step fails, if another node has refused the job.
fn refusal_elsewhere(
    system: &dyn System,
    step: &Step,
    verdict: &Verdict,
    question: Question,
) -> io::Result<Option<String>> {
    let job = verdict.facts();
    if question == Question::ModeElsewhere && !may_have_mode_elsewhere(system, step, verdict) {
        return Ok(None);
    }
    let slurm = match system.slurm(Some(job), TimeLimits::IN_A_STEP) {
        Err(_) if question == Question::EarlierRefusal => return Ok(None),
        slurm => slurm?,
    };
    let listed = match question {
        Question::EarlierRefusal => batch_step::without_waiting(&*slurm, job).ok(),
        Question::ModeElsewhere | Question::OtherNodes => {
            let long_prolog = refusal::long_prolog(system.stored_node().as_ref());
            batch_step::after_all_prologs(&*slurm, job, long_prolog)?
        }
    };
    Ok(listed.and_then(|listed| batch_step::refusal_of(&*slurm, &listed, &job.node)))
}

/// It waits for about ten seconds, after which the plugin asks again.
pub fn check(
    system: &dyn System,
    step: &Step,
    verdict: &Verdict,
    question: Question,
) -> Result<(), Exit> {
    let from_this_node = |text: &str| message(&verdict.facts().node, text);
    match refusal_elsewhere(system, step, verdict, question) {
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
