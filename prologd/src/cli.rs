//! The command line of `gpu-mode`.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use gpu_mode_common::text::printable;

use gpu_mode_admin::{self as admin, Output};
use gpu_mode_helper as hooks;

/// Compute modes for Slurm jobs' GPUs: status, diagnosis, audit search, and Slurm's hooks
#[derive(Parser)]
#[command(name = "gpu-mode", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show each GPU of this node with its mode and owner
    Status(Output),
    /// Check this node's set-up, and print the fix for each finding
    Doctor(Output),
    /// Search the audit log, rotated files too
    Audit(admin::audit::Query),
    /// Put GPUs back (root)
    Restore(admin::repair::Restore),
    /// Reclaim GPUs from ended jobs, mend drift and apply the baseline (root)
    Reconcile(Output),
    /// Validate a configuration file
    CheckConfig {
        /// The file to check instead of this node's; wrong ownership is then only a warning
        file: Option<PathBuf>,
        #[command(flatten)]
        output: Output,
    },
    /// Set and restore one idle GPU, and report what the driver really does (root)
    Selftest(admin::selftest::Selftest),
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
    Step(hooks::step::Step),
    #[command(hide = true)]
    UnsetGpu(hooks::unset_gpu::UnsetGpu),
    #[command(hide = true)]
    EndJob(hooks::aftermath::EndJob),
    #[command(hide = true)]
    CudaProbe,
}

pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Prolog { on_node_fault } => {
            return hooks::fenced(|| {
                hooks::prolog::run(on_node_fault.map(|action| action == "fail-job"))
            });
        }
        Command::Epilog => return hooks::fenced(hooks::epilog::run),
        Command::Capture => return hooks::fenced(hooks::capture),
        Command::Step(step) => return hooks::fenced(|| hooks::step::run(&step)),
        Command::UnsetGpu(found) => return hooks::fenced(|| hooks::unset_gpu::run(&found)),
        Command::EndJob(job) => return hooks::fenced(|| job.run()),
        Command::Status(output) => admin::status::run(output),
        Command::Doctor(output) => admin::doctor::run(output),
        Command::Audit(query) => admin::audit::run(&query),
        Command::Restore(restore) => admin::repair::restore(&restore),
        Command::Reconcile(output) => admin::repair::reconcile(output),
        Command::CheckConfig { file, output } => admin::check_config::run(file.as_deref(), output),
        Command::Selftest(selftest) => admin::selftest::run(&selftest),
        Command::CudaProbe => admin::cuda::probe(),
    };
    match result {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        // As in `gpu-mode audit | head`.
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|it| it.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            error
                .to_string()
                .lines()
                .for_each(|line| eprintln!("gpu-mode: {}", printable(line)));
            ExitCode::FAILURE
        }
    }
}
