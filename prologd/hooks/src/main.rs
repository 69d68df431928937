//! `gpu-mode-helper`, which is installed beside the plugin and does the hooks' work.

use std::process::ExitCode;

use clap::Parser;
use gpu_mode_hooks::Command;

/// Does the work of gpu_mode.so's hooks. Only that plugin runs this
#[derive(Parser)]
#[command(name = "gpu-mode-helper", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    Cli::parse().command.run()
}
