//! The helper: the work of Slurm's hooks, for the plugin or for a `Prolog=` or `Epilog=` script.
//!
//! A prolog goes in a straight line: `find_gpus`, then `give_mode`, which asks the daemon and
//! stores the verdict, then `tell_slurm`. Everything outside the folder of verdicts is reached
//! through [`Surroundings`].

#![forbid(unsafe_code)]

mod batch_step;
mod due;
mod epilog;
mod exit;
mod find_gpus;
mod give_mode;
pub mod late_refusal;
mod left_cgroups;
pub mod mps;
mod mps_hooks;
mod prolog;
mod rule_facts;
mod step;
mod surroundings;
pub mod tell_slurm;
mod this_node;
mod unset_gpu;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::ExitCode;

use gpu_mode_core::problem::Problem;
use gpu_mode_job::cause::Cause;
use gpu_mode_job::consequence::OnNodeFault;
use gpu_mode_job::stopping::{Caller, Question, Wait};
use gpu_mode_slurm::slurmd::process::Process;
use gpu_mode_slurm::slurmd::setup;

pub use exit::Exit;
pub use surroundings::{NodeFor, Surroundings};
pub use this_node::ThisNode;

#[derive(clap::Subcommand)]
pub enum Command {
    #[command(flatten)]
    Hook(Hook),
    #[command(hide = true)]
    MpsEnter(mps::Enter),
}

impl Command {
    pub fn run(&self) -> ExitCode {
        match self {
            Command::Hook(hook) => hook.run_fenced(&ThisNode::default()).print(),
            Command::MpsEnter(enter) => enter.run(),
        }
    }
}

#[derive(clap::Subcommand)]
pub enum Hook {
    /// Slurm's prolog hook; run again for a job, it checks the job's GPUs and mends them
    Prolog {
        /// What a node fault does, if not what plugstack.conf says
        #[arg(long, value_name = "ACTION", value_parser = ["drain", "fail-job"])]
        on_node_fault: Option<String>,
    },
    /// Slurm's epilog hook
    Epilog,
    #[command(hide = true)]
    Capture,
    #[command(hide = true)]
    Step(step::Step),
    #[command(hide = true)]
    UnsetGpu(unset_gpu::UnsetGpu),
    #[command(hide = true)]
    UntoldGpus { job_id: u32, step_id: u32 },
    #[command(hide = true)]
    MpsStep(mps_hooks::MpsStep),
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

impl Hook {
    pub fn run(&self, node: &dyn Surroundings) -> Exit {
        match self {
            Hook::Prolog { on_node_fault } => {
                prolog::run(node, on_node_fault.as_deref().and_then(OnNodeFault::named))
            }
            Hook::Epilog => epilog::run(node),
            Hook::Capture => capture_node(node),
            Hook::Step(step) => step::run(node, step),
            Hook::UnsetGpu(found) => unset_gpu::run(node, found),
            Hook::UntoldGpus { job_id, step_id } => unset_gpu::untold_gpus(node, *job_id, *step_id),
            Hook::MpsStep(step) => mps_hooks::run(node, step),
            Hook::StopJob { job_id, caller } => stop_job(node, *job_id, *caller),
            Hook::BatchStep {
                job_id,
                question,
                wait,
            } => batch_step::run(node, *job_id, *question, *wait),
            Hook::FailedProlog { on_node_fault, why } => {
                let setting = OnNodeFault::named(on_node_fault).unwrap_or_default();
                prolog::after_failure(node, &Problem::new(Cause::Internal, why), setting)
            }
        }
    }

    /// As [`Hook::run`], but a panic is a failure of our own, which stops one job at most and never
    /// fails the hook.
    fn run_fenced(&self, node: &dyn Surroundings) -> Exit {
        if matches!(self, Hook::Epilog) && !nix::unistd::geteuid().is_root() {
            return epilog::without_root(node);
        }
        let crashed = Problem::new(Cause::Internal, "the helper crashed").advise("tell your admin");
        let result = catch_unwind(AssertUnwindSafe(|| self.run(node)));
        let result = match (result, self) {
            (Err(_), Hook::Prolog { on_node_fault }) => catch_unwind(AssertUnwindSafe(|| {
                let from_plugin = on_node_fault.as_deref().and_then(OnNodeFault::named);
                let setting = from_plugin.or_else(|| Some(node.stored_node()?.on_node_fault()));
                prolog::after_failure(node, &crashed, setting.unwrap_or_default())
            })),
            (result, _) => result,
        };
        result.unwrap_or_else(|_| Exit::Tell(crashed.to_string()))
    }
}

/// A failure is in the system log, and the verdict still says what Slurm has to be told.
fn stop_job(node: &dyn Surroundings, job_id: u32, caller: Caller) -> Exit {
    if let Some(verdict) = node.jobs().read(job_id) {
        let _ = match caller {
            // This is the extern step, which Slurm counts as part of the prolog, and which cannot fail.
            Caller::Prolog => tell_slurm::keep_trying_to_stop_job(node, &verdict),
            Caller::BatchStep | Caller::Step | Caller::Other => {
                tell_slurm::stop_job(node, &verdict, caller)
            }
        };
    }
    Exit::Done
}

/// Records what the slurmd that is starting knows of this node.
fn capture_node(node: &dyn Surroundings) -> Exit {
    // `helper=` may name a script, which is then the parent.
    let slurmd = Process::ancestor().or_else(Process::parent);
    let (Some(slurmd), Some(slurm_conf)) = (slurmd, node.variable("SLURM_CONF")) else {
        return Exit::Tell("the GRES list is captured by slurmd itself, when it starts".to_owned());
    };
    match setup::at_start(&slurmd, Path::new(&slurm_conf)) {
        Ok(node) => node.unprotected.map_or(Exit::Done, Exit::Tell),
        Err(problem) => Exit::Tell(problem.to_string()),
    }
}
