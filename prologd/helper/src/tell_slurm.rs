//! Tells the controller what a refusal or a node fault calls for, and how long that may take.

use std::io;
use std::time::Duration;

use gpu_mode_common::consequence::{Asker, Consequence, OnNodeFault, consequence};
use gpu_mode_common::stopping::{Caller, Question};
use gpu_mode_common::verdict::Verdict;
use gpu_mode_shared::audit::Record;
use gpu_mode_slurm::commands;
use gpu_mode_slurm::controller::COMMAND_LIMIT;
use gpu_mode_slurm::stop::batch_step;
use gpu_mode_slurm::stop::{self, Action};

use crate::exit::Exit;
use crate::step;
use crate::surroundings::Surroundings;

/// A job cannot start while the controller is away, so waiting for it costs the job nothing.
const BEFORE_JOB_LIMIT: Duration = Duration::from_secs(3600);
/// In a prolog whose `PrologEpilogTimeout` is not known.
const UNKNOWN_NODE_LIMIT: Duration = Duration::from_secs(60);
/// What is still owed after this stays in the verdict, for the next task or `reconcile`.
const LATER_LIMIT: Duration = Duration::from_secs(10);

/// The commands that the spare program has too.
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
                let _ = stop_job(on, &verdict, *caller);
                Exit::Done
            }
        }
    }
}

/// A prolog that overruns `PrologEpilogTimeout` drains the node, so it leaves time for the commands
/// that come after its last pause.
fn wait_limit_in_prolog(on: &dyn Surroundings) -> Duration {
    let Some(node) = on.stored_node() else {
        return UNKNOWN_NODE_LIMIT;
    };
    let Some(seconds) = node.prolog_timeout_secs else {
        return BEFORE_JOB_LIMIT;
    };
    let left = Duration::from_secs(seconds).saturating_sub(on.age() + COMMAND_LIMIT * 3);
    left.min(BEFORE_JOB_LIMIT)
}

/// Does what a refused job's verdict owes. A failure is in the system log too.
pub fn stop_job(on: &dyn Surroundings, verdict: &Verdict, caller: Caller) -> io::Result<Action> {
    let job = verdict.facts();
    let wait_limit = match caller {
        Caller::Prolog => wait_limit_in_prolog(on),
        Caller::BatchStep | Caller::Step | Caller::Other => LATER_LIMIT,
    };
    let result = on
        .slurm(&job.slurm_conf, wait_limit)
        .and_then(|slurm| stop::stop_job(&*slurm, verdict, caller));
    if let Err(error) = &result {
        on.log_error(
            job.job_id,
            &format!("cannot stop the refused job yet: {error}"),
        );
    }
    result
}

/// For a job that is still on the node when no prolog is at work. One whose prolog was killed is
/// refused first.
pub fn stop_if_refused(on: &dyn Surroundings, verdict: &Verdict) -> io::Result<Action> {
    if verdict.status().awaits_mode() {
        let refused = step::refuse_job(on, verdict, &step::prolog_cut_short());
        return stop_job(on, &refused, Caller::Other);
    }
    match verdict.status().owed() {
        Some(_) => stop_job(on, verdict, Caller::Other),
        None => Ok(Action::Nothing),
    }
}

/// What this prints is the line with which the batch step fails.
fn check_batch_job(on: &dyn Surroundings, verdict: &Verdict, question: Question) -> Exit {
    let answer = match on.slurm(&verdict.facts().slurm_conf, BEFORE_JOB_LIMIT) {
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

/// The reason of the first record whose cause drains the node.
pub fn reason_to_drain(records: &[Record], asker: Asker, setting: OnNodeFault) -> Option<&str> {
    let drains = |record: &&Record| {
        record
            .cause
            .is_some_and(|cause| consequence(cause, asker, setting) == Consequence::Drain)
    };
    records.iter().find(drains)?.reason.as_deref()
}

pub fn drain(on: &dyn Surroundings, slurm_conf: &str, node: &str, reason: &str) -> io::Result<()> {
    commands::drain(&*on.slurm(slurm_conf, Duration::ZERO)?, node, reason)
}
