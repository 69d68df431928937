//! `gpu-mode-stop-job`: the part of the helper that stops a refused job, as a program of its own.
//!
//! It is installed with the plugin, so it is there on a node where `gpu-mode` is missing, broken or
//! older.

use std::process::ExitCode;

use clap::Parser;
use gpu_mode_helper::{StopHook, ThisNode};

/// Stops a job that gpu_mode.so has refused. Only that plugin runs this
#[derive(Parser)]
#[command(name = "gpu-mode-stop-job", version)]
struct Cli {
    #[command(subcommand)]
    hook: StopHook,
}

pub fn main() -> ExitCode {
    Cli::parse().hook.run(&ThisNode::default()).print()
}
