//! Finds the commands that talk to the Slurm controller, and runs them.

pub mod accounts;
mod admin_comment;
pub mod batch_step;
pub mod commands;
mod glance;
pub mod job_gres;
mod listing;
pub mod queries;
mod squeue;
pub mod stop_job;

use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use gpu_mode_core::config::Config;
use gpu_mode_core::node::Slurmd;
use gpu_mode_job::child::Finished;
use gpu_mode_job::verdict::Facts;

use crate::controller::commands::{Commands, TimeLimits};
use crate::program;

/// Slurm's commands retry for minutes if they are left to.
pub const COMMAND_LIMIT: Duration = Duration::from_secs(20);

/// Without `--local`, these first ask for the federation, and then wait for each of its clusters.
const KNOW_FEDERATIONS: [&str; 3] = ["squeue", "sinfo", "scontrol"];

pub struct Controller {
    /// The folder of `scontrol` and its siblings.
    pub bin: PathBuf,
    slurm_conf: Option<PathBuf>,
    library_path: Option<String>,
    since: Instant,
    limits: TimeLimits,
}

impl Controller {
    /// The commands under `slurm_prefix`, or else beside this slurmd, or else on `PATH`.
    pub fn beside(slurmd: Option<&Slurmd>, slurm_conf: Option<&Path>) -> io::Result<Controller> {
        let library_path = slurmd.and_then(|slurmd| slurmd.library_path.clone());
        let slurmd = slurmd.map(|slurmd| slurmd.program.as_path());
        let prefix = Config::load().ok().and_then(|config| config.slurm_prefix);
        let mut folders: Vec<PathBuf> = prefix.iter().map(|prefix| prefix.join("bin")).collect();
        folders.extend(
            slurmd
                .iter()
                .flat_map(|path| path.ancestors().skip(1).take(2))
                .map(|up| up.join("bin")),
        );
        folders.extend(slurmd.and_then(Path::parent).map(Path::to_owned));
        folders.extend(
            std::env::var_os("PATH")
                .iter()
                .flat_map(std::env::split_paths)
                .filter(|dir| dir.is_absolute()),
        );
        folders.push("/usr/bin".into());
        let bin = folders
            .into_iter()
            .find(|folder| folder.join("scontrol").is_file());
        let bin = bin.ok_or_else(|| {
            io::Error::other("scontrol is not beside slurmd; set slurm_prefix in prologd.toml")
        })?;
        Ok(Controller {
            bin,
            slurm_conf: slurm_conf.map(Path::to_owned),
            library_path,
            since: Instant::now(),
            limits: TimeLimits::NO_WAITING,
        })
    }

    pub fn within(self, limits: TimeLimits) -> Controller {
        Controller { limits, ..self }
    }

    pub fn command(&self, program: &str) -> Command {
        program::new(
            &self.bin.join(program),
            self.slurm_conf.as_deref(),
            self.library_path.as_deref(),
        )
    }

    fn run_in_time(&self, command: Command) -> io::Result<Finished> {
        let left = self.limits.total.saturating_sub(self.since.elapsed());
        if left.is_zero() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        program::run(command, left.min(COMMAND_LIMIT))
    }
}

impl Commands for Controller {
    fn run(&self, program: &str, words: &[&str]) -> io::Result<Finished> {
        let mut command = self.command(program);
        if KNOW_FEDERATIONS.contains(&program) {
            command.arg("--local");
        }
        command.args(words);
        self.run_in_time(command)
    }

    fn run_as(&self, job: &Facts, program: &str, words: &[&str]) -> io::Result<Finished> {
        let mut command = self.command(program);
        command.args(words).current_dir("/");
        command.uid(job.uid).gid(job.gid);
        self.run_in_time(command)
    }

    fn pause(&self, length: Duration) -> io::Result<()> {
        let spent = self.since.elapsed();
        if spent + length > self.limits.waiting {
            return Err(io::ErrorKind::TimedOut.into());
        }
        std::thread::sleep(length);
        Ok(())
    }
}
