//! When a refusal needs the controller. The plugin runs none of Slurm's programs: that is the
//! helper's work.

use gpu_mode_job::plugin_args::Args;
use gpu_mode_job::stopping::{Caller, Question, STILL_WAITING, Wait};
use gpu_mode_job::text::message;
use gpu_mode_job::verdict::Verdict;

use crate::helper::{self, HelperResult};
use crate::{Host, report};

/// What Slurm tells a batch step of its job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BatchJob {
    pub nodes: u32,
}

/// `None` if the controller is not asked.
fn question(verdict: &Verdict, job: BatchJob) -> Option<Question> {
    let status = verdict.status();
    let is_heterogeneous = verdict.facts().het_leader.is_some();
    // Without PrologFlags=Alloc, the other nodes have had no prolog yet.
    let has_other_nodes = (job.nodes > 1 || is_heterogeneous) && !verdict.gpus().without_alloc;
    let has_gpus = !verdict.gpus().positions.is_empty();
    if has_other_nodes && status.is_due_mode() {
        Some(Question::OtherNodes)
    } else if is_heterogeneous || (has_other_nodes && has_gpus) {
        Some(Question::ModeElsewhere)
    } else if verdict.facts().restarts > Some(0) && status.is_due_mode() {
        Some(Question::EarlierRefusal)
    } else {
        None
    }
}

/// A broken `helper=` must not let a refused job start.
fn run_either(host: &dyn Host, args: &Args, words: &[&str]) -> HelperResult {
    match helper::run(host, args, words) {
        HelperResult::Broken(_) => helper::run_installed(host, words),
        result => result,
    }
}

/// Has Slurm told what a refused job's verdict owes.
pub fn stop_job(host: &dyn Host, args: &Args, job_id: u32, caller: Caller) {
    let result = run_either(
        host,
        args,
        &["stop-job", &job_id.to_string(), caller.name()],
    );
    if let HelperResult::Broken(why) = result {
        report(
            host,
            job_id,
            &format!("cannot stop the refused job yet: {why}"),
        );
    }
}

/// Whether a batch script may start. An error is the line with which its step fails.
pub fn check_batch_job(
    host: &dyn Host,
    args: &Args,
    verdict: &Verdict,
    job: BatchJob,
) -> Result<(), String> {
    let Some(mut question) = question(verdict, job) else {
        return Ok(());
    };
    let facts = verdict.facts();
    let job_id = facts.job_id.to_string();
    let ask = |question: Question, wait: Wait| {
        let words = ["batch-step", &job_id, question.name(), wait.name()];
        run_either(host, args, &words)
    };
    let answer = match ask(question, Wait::Brief) {
        HelperResult::Done(line) if line.starts_with(STILL_WAITING) => {
            host.tell_user(&message(&facts.node, &line));
            question = Question::OtherNodes;
            ask(question, Wait::Long)
        }
        answer => answer,
    };
    match answer {
        HelperResult::Done(line) if line.is_empty() => Ok(()),
        HelperResult::Done(line) | HelperResult::NodeFault(line) => Err(line),
        HelperResult::Broken(why) if question == Question::OtherNodes => {
            Err(message(&facts.node, &why))
        }
        HelperResult::Broken(_) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use gpu_mode_job::mode::JobMode;
    use gpu_mode_job::verdict::Facts;

    use super::*;

    #[test]
    fn most_jobs_cost_no_call() {
        let p2p = Some(JobMode::P2p);
        for (named, het_leader, nodes, restarts, expected) in [
            (p2p, None, 1, 0, None),
            (None, None, 8, 3, None),
            (p2p, None, 1, 1, Some(Question::EarlierRefusal)),
            (p2p, None, 2, 0, Some(Question::OtherNodes)),
            (p2p, Some(1), 1, 0, Some(Question::OtherNodes)),
            (None, Some(1), 1, 0, Some(Question::ModeElsewhere)),
        ] {
            let verdict = Verdict::without_prolog(
                Facts {
                    het_leader,
                    restarts: Some(restarts),
                    ..Facts::default()
                },
                named,
            );
            assert_eq!(question(&verdict, BatchJob { nodes }), expected);
        }
    }
}
