//! The hidden commands with which the plugin has a refused job stopped. The spare program has them
//! too.

use gpu_mode_common::cause::Cause;
use gpu_mode_common::consequence::OnNodeFault;
use gpu_mode_common::stopping::{Caller, Question, Wait};
use gpu_mode_common::verdict::Verdict;
use gpu_mode_shared::problem::Problem;
use gpu_mode_slurm::stop::batch_step::{self, BatchStep};

use crate::exit::Exit;
use crate::surroundings::Surroundings;
use crate::tell_slurm::{self, BEFORE_JOB_LIMITS, BRIEF_LIMITS, StartedBy};
use crate::{due, prolog};

#[derive(clap::Subcommand)]
pub enum StopHook {
    #[command(hide = true)]
    StopJob {
        job_id: u32,
        #[arg(value_parser = Caller::named)]
        caller: Caller,
    },
    #[command(hide = true)]
    BatchStep {
        job_id: u32,
        #[arg(value_parser = Question::named)]
        question: Question,
        #[arg(value_parser = Wait::named)]
        wait: Wait,
    },
    #[command(hide = true)]
    FailedProlog { on_node_fault: String, why: String },
}

impl StopHook {
    pub fn run(&self, on: &dyn Surroundings) -> Exit {
        match self {
            StopHook::StopJob { job_id, caller } => {
                if let Some(verdict) = on.jobs().read(*job_id) {
                    let _ = tell_slurm::stop_job(on, &verdict, *caller, StartedBy::Other);
                }
                Exit::Done
            }
            StopHook::BatchStep {
                job_id,
                question,
                wait,
            } => match on.jobs().read(*job_id) {
                Some(verdict) => check_batch_job(on, &verdict, *question, *wait),
                None => Exit::Done,
            },
            StopHook::FailedProlog { on_node_fault, why } => {
                let setting = OnNodeFault::named(on_node_fault).unwrap_or_default();
                prolog::after_failure(on, &Problem::new(Cause::Internal, why), setting)
            }
        }
    }
}

/// What is left of the plugin's question once the site's set-up is known.
fn sharpen(on: &dyn Surroundings, verdict: &Verdict, question: Question) -> Option<Question> {
    if question != Question::ModeElsewhere {
        return Some(question);
    }
    // Without `PrologFlags=Alloc`, the other nodes have had no prolog yet.
    if on
        .stored_node()
        .is_some_and(|node| !node.prolog_at_allocation)
    {
        return None;
    }
    if !verdict.gpus().positions.is_empty() && due::site_has_default(on) {
        return Some(Question::OtherNodes);
    }
    verdict.facts().het_leader.map(|_| question)
}

/// What this prints is the line with which the batch step fails, or goes on waiting.
fn check_batch_job(
    on: &dyn Surroundings,
    verdict: &Verdict,
    question: Question,
    wait: Wait,
) -> Exit {
    let Some(question) = sharpen(on, verdict, question) else {
        return Exit::Done;
    };
    let limits = match wait {
        Wait::Brief => BRIEF_LIMITS,
        Wait::Long => BEFORE_JOB_LIMITS,
    };
    let answer = match on.slurm(Some(verdict.facts()), limits) {
        Ok(slurm) => BatchStep {
            slurm: &*slurm,
            verdict,
            question,
            wait,
            long_prolog: tell_slurm::long_prolog(on.stored_node().as_ref()),
        }
        .ask(),
        Err(error) if question == Question::OtherNodes => {
            Err(batch_step::no_answer(verdict, &error))
        }
        Err(_) => Ok(()),
    };
    answer.map_or_else(Exit::Tell, |()| Exit::Done)
}
