//! The command line of `gpu-mode`.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use gpu_mode_job::text::printable;

use gpu_mode_admin::{self as admin, Output};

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
    Doctor(admin::doctor::Doctor),
    /// Search the audit log, rotated files too
    Audit(admin::audit::Query),
    /// Put GPUs back (root)
    Restore(admin::restore::Restore),
    /// Reclaim GPUs from ended jobs, mend drift and apply the baseline (root)
    Reconcile(Output),
    /// Validate a configuration file
    CheckConfig {
        /// The file to check instead of this node's; wrong ownership is then only a warning
        file: Option<PathBuf>,
        #[command(flatten)]
        output: Output,
    },
    /// Say which rule applies to a job, and what it gives
    Explain(admin::explain::Explain),
    /// Print a Lua module for job_submit.lua that checks the rules at submission
    JobSubmit(admin::job_submit::JobSubmit),
    /// Set and restore an idle GPU, and report what the driver really does (root)
    Selftest(admin::selftest::Selftest),
    /// Print the variables that lead an ssh login to its job's MPS daemon
    MpsEnv(admin::mps_env::MpsEnv),
    // For `Prolog=` and `Epilog=` scripts, and for `helper=`.
    #[command(flatten)]
    Helper(gpu_mode_hooks::HelperCommand),
    #[command(hide = true)]
    SelftestMpsDaemon { gpus: String },
    #[command(hide = true)]
    CudaProbe,
    #[command(hide = true)]
    CheckRemoval,
}

pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Helper(command) => return command.run(),
        Command::CheckRemoval => return admin::removal::run(),
        Command::Status(output) => admin::status::run(output),
        Command::Doctor(doctor) => admin::doctor::run(&doctor),
        Command::Audit(query) => admin::audit::run(&query),
        Command::Restore(restore) => admin::restore::run(&restore),
        Command::Reconcile(output) => admin::reconcile::run(output),
        Command::CheckConfig { file, output } => admin::check_config::run(file.as_deref(), output),
        Command::Explain(explain) => admin::explain::run(&explain),
        Command::JobSubmit(options) => admin::job_submit::run(&options),
        Command::Selftest(selftest) => admin::selftest::run(&selftest),
        Command::MpsEnv(options) => admin::mps_env::run(&options),
        Command::SelftestMpsDaemon { gpus } => admin::selftest::mps::become_daemon(&gpus),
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
