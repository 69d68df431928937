//! The hidden commands with which the plugin has a refused job stopped. The spare program has them
//! too.

use gpu_mode_common::stopping::{Caller, Question};
use gpu_mode_common::verdict::Verdict;
use gpu_mode_slurm::stop::batch_step;

use crate::exit::Exit;
use crate::surroundings::Surroundings;
use crate::tell_slurm::{BEFORE_JOB_LIMITS, StartedBy, stop_job};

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
    },
}

impl StopHook {
    pub fn run(&self, on: &dyn Surroundings) -> Exit {
        let (StopHook::StopJob { job_id, .. } | StopHook::BatchStep { job_id, .. }) = self;
        let Some(verdict) = on.jobs().read(*job_id) else {
            return Exit::Done;
        };
        match self {
            StopHook::BatchStep { question, .. } => check_batch_job(on, &verdict, *question),
            StopHook::StopJob { caller, .. } => {
                let _ = stop_job(on, &verdict, *caller, StartedBy::Other);
                Exit::Done
            }
        }
    }
}

/// What this prints is the line with which the batch step fails.
fn check_batch_job(on: &dyn Surroundings, verdict: &Verdict, question: Question) -> Exit {
    // Without `PrologFlags=Alloc`, no component of a heterogeneous job can have a mode.
    let lacks_alloc = on
        .stored_node()
        .is_some_and(|node| !node.prolog_at_allocation);
    if question == Question::OtherComponents && lacks_alloc {
        return Exit::Done;
    }
    let answer = match on.slurm(Some(verdict.facts()), BEFORE_JOB_LIMITS) {
        Ok(slurm) => batch_step::ask(&*slurm, verdict, question),
        Err(error) if question == Question::OtherNodes => {
            Err(batch_step::no_answer(verdict, &error))
        }
        Err(_) => Ok(()),
    };
    match answer {
        Ok(()) => Exit::Done,
        Err(line) => Exit::Tell(line),
    }
}
