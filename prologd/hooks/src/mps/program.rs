//! NVIDIA's `nvidia-cuda-mps-control`, which is the daemon.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use gpu_mode_core::cause::Cause;
use gpu_mode_core::problem::Problem;
use gpu_mode_job::mps::{self, CONTROL};
use gpu_mode_slurm::program;

const SERVER: &str = "nvidia-cuda-mps-server";
/// The daemon looks for the server here too. No folder of a user's is among them.
pub(super) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The daemon listens within milliseconds, and does not open a GPU for that.
pub const START_LIMIT: Duration = Duration::from_secs(10);

fn find(name: &str) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| {
        path.metadata()
            .is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o001 != 0)
    };
    PATH.split(':')
        .map(|folder| Path::new(folder).join(name))
        .find(is_program)
}

pub fn command() -> Command {
    let mut command = Command::new(find(CONTROL).unwrap_or_else(|| CONTROL.into()));
    command.env_clear().env("PATH", PATH).current_dir("/");
    command
}

/// A daemon starts only with a job's first step here, so this also tries whether the program runs.
pub fn check_installed() -> Result<(), Problem> {
    let lacks = |what: String| {
        Problem::new(Cause::Mps, format!("mps needs {what}"))
            .advise("an admin must install NVIDIA's MPS programs, or link them into /usr/local/bin")
    };
    if let Some(name) = [CONTROL, SERVER].into_iter().find(|it| find(it).is_none()) {
        return Err(lacks(format!("{name}, which this node lacks")));
    }
    let mut help = command();
    help.arg("-h");
    match program::run(help, START_LIMIT).and_then(program::successful) {
        Ok(_) => Ok(()),
        Err(error) => Err(lacks(format!("{CONTROL}, which does not run: {error}"))),
    }
}

/// A daemon for these GPUs that stays in the foreground, and so writes its log to its output.
pub fn daemon(folder: &str, gpus: &str) -> Command {
    let mut command = command();
    command
        .arg("-f")
        .envs(mps::variables(folder))
        .env(mps::DEVICES_VARIABLE, gpus);
    command
}
