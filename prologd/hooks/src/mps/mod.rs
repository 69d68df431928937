//! Gives a job its own MPS daemon on this node.
//!
//! The job's first step here starts a [`keeper`], which so has the same `/dev/shm` as the job's
//! tasks, whichever plugin has given them one. Later steps and the epilog talk to that keeper.

mod cgroups;
mod daemon;
pub mod keeper;
pub mod program;
mod record;

use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Command, Stdio};
use std::time::Duration;

use gpu_mode_core::cause::Cause;
use gpu_mode_core::gpu::Uuid;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::util::join;
use gpu_mode_job::mps;
use gpu_mode_job::verdict::Facts;

pub use daemon::JobsDaemon;
pub use record::DaemonFile;
use record::LockedFile;

/// Longer than the keeper takes with a start of its own and then ours.
const ANSWER_LIMIT: Duration = Duration::from_secs(25);
const REMOVAL_LIMIT: Duration = Duration::from_secs(10);

/// The jobs' MPS daemons on this node. The property test puts a model behind this.
pub trait Mps {
    /// Fails if NVIDIA's programs are missing.
    fn check_installed(&self) -> Result<(), Problem>;
    /// Lets the job's logins know that it has `mps` here, before any step has come.
    fn announce(&self, job: &Facts) -> Result<(), Problem>;
    /// From a step of the job: makes sure that it has a daemon for these GPUs.
    fn ensure(&self, job: &Facts, gpus: &[Uuid]) -> Result<(), Problem>;
    /// The jobs that have had `mps` here, and have not been cleared away.
    fn jobs(&self) -> Vec<u32>;
    /// Removes all that a job which is over had.
    fn remove(&self, job_id: u32) -> io::Result<()>;
}

pub struct RealMps;

impl Mps for RealMps {
    fn check_installed(&self) -> Result<(), Problem> {
        program::check_installed()
    }

    fn announce(&self, job: &Facts) -> Result<(), Problem> {
        claim(job).map(drop).map_err(does_not_start)
    }

    fn ensure(&self, job: &Facts, gpus: &[Uuid]) -> Result<(), Problem> {
        find_or_start_keeper(job, gpus)
            .and_then(|keeper| ask(keeper, keeper::SERVE))
            .map_err(does_not_start)
    }

    fn jobs(&self) -> Vec<u32> {
        record::job_ids()
    }

    /// The record stays until all else has gone, so that a failure is tried again.
    fn remove(&self, job_id: u32) -> io::Result<()> {
        clear(job_id)?;
        record::remove(job_id)
    }
}

pub fn does_not_start(error: io::Error) -> Problem {
    let text = format!("this job's MPS daemon does not start: {error}");
    Problem::new(Cause::Mps, text)
}

/// Takes the job's record for this run. An earlier run's epilog may have been skipped.
fn claim(job: &Facts) -> io::Result<LockedFile> {
    let mut file = LockedFile::take(job.job_id)?;
    let recorded_run = DaemonFile::of(job.job_id).map(|it| it.run);
    if recorded_run != Some(job.run) {
        if recorded_run.is_some() {
            clear(job.job_id)?;
        }
        file.begin(job.run)?;
    }
    record::make_link(job)?;
    Ok(file)
}

fn find_or_start_keeper(job: &Facts, gpus: &[Uuid]) -> io::Result<UnixStream> {
    let mut file = claim(job)?;
    let socket = record::socket(job.job_id);
    if let Ok(keeper) = UnixStream::connect(&socket) {
        return Ok(keeper);
    }
    for cgroup in cgroups::for_daemon(job.job_id)? {
        file.add(&cgroup)?;
    }
    let _ = fs::remove_file(&socket);
    let listener = UnixListener::bind(&socket)?;
    fs::set_permissions(&socket, Permissions::from_mode(0o600))?;
    let daemon = JobsDaemon {
        job_id: job.job_id,
        uid: job.uid,
        gid: job.gid,
        user: job.user.clone(),
        gpus: join(gpus, ","),
    };
    let mut command = daemon.own_command("keep-mps");
    command.stdout(Stdio::null()).stderr(Stdio::null());
    command.stdin(OwnedFd::from(listener)).spawn()?;
    UnixStream::connect(&socket)
}

fn ask(mut keeper: UnixStream, request: u8) -> io::Result<()> {
    let mut complaint = String::new();
    keeper.set_read_timeout(Some(ANSWER_LIMIT))?;
    keeper.write_all(&[request])?;
    keeper.read_to_string(&mut complaint)?;
    match complaint.as_str() {
        "" => Ok(()),
        _ => Err(io::Error::other(complaint)),
    }
}

/// The folder is the user's, and may be of any depth. `rm` follows none of their links or mounts.
fn remove_folder(job_id: u32) -> io::Result<()> {
    let mut rm = Command::new("rm");
    rm.env_clear().env("PATH", program::PATH);
    rm.args(["-rf", "--one-file-system", &mps::folder(job_id)]);
    gpu_mode_slurm::program::run(rm, REMOVAL_LIMIT)
        .and_then(gpu_mode_slurm::program::successful)
        .map(drop)
}

fn clear(job_id: u32) -> io::Result<()> {
    let socket = record::socket(job_id);
    if let Ok(keeper) = UnixStream::connect(&socket) {
        ask(keeper, keeper::END)?;
    }
    let _ = fs::remove_file(socket);
    if let (Some(file), Ok(link)) = (
        DaemonFile::of(job_id),
        record::link(job_id).symlink_metadata(),
    ) {
        for cgroup in &file.cgroups {
            cgroups::remove(cgroup, link.uid());
        }
    }
    record::remove_link(job_id)?;
    remove_folder(job_id)
}
