//! The helper: what `gpu-mode` does when the plugin or a `Prolog=` or `Epilog=` script starts it.
//!
//! Only a node fault ends in a code other than 0. What a hook prints is for slurmd's log.

pub mod aftermath;
pub mod epilog;
mod grant;
pub mod prolog;
pub mod step;
pub mod unset_gpu;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use gpu_mode_common::EXIT_NODE_FAULT;
use gpu_mode_common::text::printable;
use gpu_mode_common::verdict::variable;

use gpu_mode_shared::problem::{Cause, Problem};
use gpu_mode_slurm::capture;
use gpu_mode_slurm::slurmd::Process;

/// How a hook ended.
pub enum Ending {
    Done,
    /// Something went wrong that must not drain the node.
    Trouble(Problem),
    NodeFault(Problem),
    /// The command was not started by Slurm.
    NoJob,
}

/// Runs a hook, so that not even a panic fails it.
pub fn fenced(hook: impl FnOnce() -> Ending + std::panic::UnwindSafe) -> ExitCode {
    let ending = std::panic::catch_unwind(hook).unwrap_or_else(|_| Ending::Trouble(crashed()));
    let (problem, code) = match ending {
        Ending::Done => return ExitCode::SUCCESS,
        Ending::Trouble(problem) => (problem, 0),
        Ending::NodeFault(problem) => (problem, EXIT_NODE_FAULT),
        Ending::NoJob => {
            eprintln!(
                "gpu-mode: this command is for Slurm's prolog and epilog; SLURM_JOB_ID or SLURM_JOB_UID is not set"
            );
            return ExitCode::from(2);
        }
    };
    let _ = writeln!(std::io::stdout(), "{}", printable(&problem.text));
    ExitCode::from(code)
}

fn crashed() -> Problem {
    Cause::Internal.says("the helper crashed; tell your admin")
}

/// Records what the slurmd that is starting knows of this node.
pub fn capture() -> Ending {
    let (Some(slurmd), Some(slurm_conf)) = (Process::ancestor(), variable("SLURM_CONF")) else {
        return Ending::Trouble(
            Cause::Internal.says("the GRES list is captured by slurmd itself, when it starts"),
        );
    };
    match capture::at_start(&slurmd, Path::new(&slurm_conf)) {
        Ok(()) => Ending::Done,
        Err(problem) => Ending::Trouble(problem),
    }
}
