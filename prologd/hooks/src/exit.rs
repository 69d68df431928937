//! How a hook ends. Only a node fault ends in a code that fails the hook.

use std::io::Write;
use std::process::ExitCode;

use gpu_mode_job::EXIT_NODE_FAULT;
use gpu_mode_job::text::printable;

const EXIT_USAGE: u8 = 2;

#[derive(Debug, PartialEq, Eq)]
pub enum Exit {
    Done,
    /// Something went wrong that must not drain the node. The line is for the plugin.
    Tell(String),
    NodeFault(String),
    /// The command was not started by Slurm.
    NoJob,
}

impl Exit {
    pub fn code(&self) -> u8 {
        match self {
            Exit::Done | Exit::Tell(_) => 0,
            Exit::NodeFault(_) => EXIT_NODE_FAULT,
            Exit::NoJob => EXIT_USAGE,
        }
    }

    pub fn print(&self) -> ExitCode {
        match self {
            Exit::Done => {}
            Exit::Tell(line) | Exit::NodeFault(line) => {
                drop(writeln!(std::io::stdout(), "{}", printable(line)))
            }
            Exit::NoJob => eprintln!(
                "gpu-mode: this command is for Slurm's prolog and epilog; SLURM_JOB_ID or \
                 SLURM_JOB_UID is not set"
            ),
        }
        ExitCode::from(self.code())
    }
}
