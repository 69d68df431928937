//! `gpu-mode-helper`, which is installed beside the plugin and does the hooks' work.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use gpu_mode_hooks::{HelperCommand, removal};

/// Does the work of gpu_mode.so's hooks. Only that plugin and its package run this
#[derive(Parser)]
#[command(name = "gpu-mode-helper", version)]
enum HelperCli {
    #[command(flatten)]
    Hook(HelperCommand),
    #[command(hide = true)]
    CheckRemoval { slurm_prefix: Option<PathBuf> },
}

fn main() -> ExitCode {
    match HelperCli::parse() {
        HelperCli::Hook(command) => command.run(),
        HelperCli::CheckRemoval { slurm_prefix } => removal::check_plugin(slurm_prefix.as_deref()),
    }
}
