//! The work of Slurm's hooks, for the plugin or for a `Prolog=` or `Epilog=` script.
//!
//! `prolog`, `step` and `epilog` are the three ways in. The first two get a job its mode through
//! `grant`, and have it stopped through `refusal`.

#![forbid(unsafe_code)]

mod due;
mod epilog;
mod find_gpus;
mod grant;
pub mod mps;
mod other_nodes;
mod prolog;
pub mod refusal;
pub mod removal;
mod rule_facts;
mod start_mps;
mod step;
mod system;

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::ExitCode;

use gpu_mode_core::cause::Cause;
use gpu_mode_core::problem::Problem;
use gpu_mode_job::exit::Exit;
use gpu_mode_job::plugin_args::OnNodeFault;
use gpu_mode_job::step::Step;
use gpu_mode_job::text::printable;
use gpu_mode_slurm::slurmd::process::RunningSlurmd;
use gpu_mode_slurm::slurmd::setup;
use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};

pub use system::{RealSystem, System};

#[derive(clap::Subcommand)]
pub enum HelperCommand {
    #[command(flatten)]
    Hook(Hook),
    #[command(hide = true)]
    KeepMps(mps::JobsDaemon),
    #[command(hide = true)]
    BecomeMpsDaemon(mps::JobsDaemon),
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
    RecordNode,
    #[command(hide = true)]
    Step { words: Vec<String> },
    #[command(hide = true)]
    FailedProlog { on_node_fault: String, why: String },
}

impl HelperCommand {
    pub fn run(&self) -> ExitCode {
        // Slurm's daemons block signals, and what we start would inherit that.
        let _ = SigSet::empty().thread_set_mask();
        // slurmstepd has taken on the user's umask.
        umask(Mode::from_bits_truncate(0o022));
        match self {
            HelperCommand::Hook(hook) => print(&hook.run_fenced(&RealSystem::default())),
            HelperCommand::KeepMps(daemon) => print(&start_mps::keep(daemon)),
            HelperCommand::BecomeMpsDaemon(daemon) => {
                if let Err(error) = daemon.become_daemon() {
                    eprintln!("{error}");
                }
                ExitCode::FAILURE
            }
        }
    }
}

fn print(exit: &Exit) -> ExitCode {
    let (code, line) = exit.code_and_line();
    if *exit == Exit::NoJob {
        eprintln!(
            "gpu-mode: this command is for Slurm's prolog and epilog; SLURM_JOB_ID or SLURM_JOB_UID is not set"
        );
    } else if !line.is_empty() {
        let _ = writeln!(std::io::stdout(), "{}", printable(line));
    }
    code.into()
}

impl Hook {
    pub fn run(&self, system: &dyn System) -> Exit {
        match self {
            Hook::Prolog { on_node_fault } => prolog::run(
                system,
                on_node_fault.as_deref().and_then(OnNodeFault::named),
            ),
            Hook::Epilog => epilog::run(system),
            Hook::RecordNode => record_node(system),
            Hook::Step { words } => {
                Step::from_words(words).map_or(Exit::NoJob, |step| step::run(system, &step))
            }
            Hook::FailedProlog { on_node_fault, why } => prolog::after_failure(
                system,
                Problem::new(Cause::Internal, why),
                OnNodeFault::named(on_node_fault),
            ),
        }
    }

    /// As [`Hook::run`], but a panic in a prolog or an epilog is a failure of our own, which stops
    /// one job at most and never fails the hook. After any other, the plugin decides.
    fn run_fenced(&self, system: &dyn System) -> Exit {
        let crashed = Problem::new(Cause::Internal, "the helper crashed").advise("tell your admin");
        let fenced = |work: &dyn Fn() -> Exit| catch_unwind(AssertUnwindSafe(work)).ok();
        let exit = match self {
            Hook::Epilog if !nix::unistd::geteuid().is_root() => Some(epilog::without_root(system)),
            Hook::Epilog => fenced(&|| self.run(system)),
            Hook::Prolog { on_node_fault } => fenced(&|| self.run(system)).or_else(|| {
                let setting = on_node_fault.as_deref().and_then(OnNodeFault::named);
                fenced(&|| prolog::after_failure(system, crashed.clone(), setting))
            }),
            _ => Some(self.run(system)),
        };
        exit.unwrap_or_else(|| Exit::Tell(crashed.to_string()))
    }
}

/// Records what the slurmd that is starting knows of this node.
fn record_node(system: &dyn System) -> Exit {
    // `helper=` may name a script, which is then the parent.
    let slurmd = RunningSlurmd::ancestor().or_else(RunningSlurmd::parent);
    let (Some(slurmd), Some(slurm_conf)) = (slurmd, system.variable("SLURM_CONF")) else {
        return Exit::Tell("the GRES list is recorded by slurmd itself, when it starts".to_owned());
    };
    match setup::at_start(&slurmd, Path::new(&slurm_conf)) {
        Ok(node) => node.unprotected.map_or(Exit::Done, Exit::Tell),
        Err(problem) => Exit::Tell(problem.to_string()),
    }
}
