//! Runs NVIDIA's MPS control daemon for a job: as its user, in its extern step's cgroups, and in
//! its mount namespace.
//!
//! Root never looks into the daemon's folders, and knows its processes only by the cgroup that they
//! are in.

mod enter;
mod extern_step;
mod folder;
mod processes;
pub mod program;

use std::io;
use std::path::Path;

use gpu_mode_core::cause::Cause;
use gpu_mode_core::gpu::Uuid;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::util::join;
use gpu_mode_job::verdict::Facts;
use nix::sys::signal::Signal;

use enter::Errand;
use extern_step::ExternStep;
pub use folder::DaemonFile;
use processes::Processes;
use program::MpsAnswer;

pub use enter::Enter;

/// The jobs' MPS daemons on this node. The property test puts a model behind this.
pub trait Mps {
    /// Fails if NVIDIA's programs are missing.
    fn check_installed(&self) -> Result<(), Problem>;
    /// Makes sure that the job has a daemon for these GPUs that answers.
    fn ensure(&self, job: &Facts, gpus: &[Uuid]) -> Result<(), Problem>;
    /// The jobs that have had a daemon here, and have not been cleared away.
    fn jobs(&self) -> Vec<u32>;
    /// Removes all that a job which is over had.
    fn remove(&self, job_id: u32) -> io::Result<()>;
}

pub struct RealMps;

impl Mps for RealMps {
    fn check_installed(&self) -> Result<(), Problem> {
        program::check_installed()
    }

    fn ensure(&self, job: &Facts, gpus: &[Uuid]) -> Result<(), Problem> {
        ensure(job, gpus)
    }

    fn jobs(&self) -> Vec<u32> {
        folder::job_ids()
    }

    fn remove(&self, job_id: u32) -> io::Result<()> {
        if let Some(file) = DaemonFile::of(job_id) {
            clear(job_id, &file);
        }
        folder::remove(job_id)
    }
}

fn problem(what_happened: impl std::fmt::Display) -> Problem {
    Problem::new(Cause::Mps, format!("this job's MPS daemon {what_happened}"))
}

fn cannot_start(error: io::Error) -> Problem {
    let advice = match error.kind() {
        extern_step::HAS_ENDED => "signal only the script, with --signal=B: or scancel --batch",
        _ => "submit the job again, or tell your admin",
    };
    problem(format!("cannot start: {error}")).advise(advice)
}

fn ensure(job: &Facts, gpus: &[Uuid]) -> Result<(), Problem> {
    let lock = folder::lock(job.job_id).map_err(cannot_start)?;
    if let Some(stale) = DaemonFile::of(job.job_id).filter(|file| file.run != job.run) {
        clear(job.job_id, &stale);
    }
    let step = ExternStep::find(job.job_id).map_err(cannot_start)?;
    let file = DaemonFile {
        run: job.run,
        cgroup: step.tracked.clone(),
    };
    file.store(&lock).map_err(cannot_start)?;
    let enter = |action| {
        Enter::new(job, &step, action, join(gpus, ","))
            .run_as_child()
            .map_err(cannot_start)
    };
    let found = Processes::in_cgroup(&step.tracked);
    found.signal(Signal::SIGCONT);
    let answer = if found.is_empty() {
        MpsAnswer::No
    } else {
        enter(Errand::Ask)?
    };
    match answer {
        MpsAnswer::Yes => {}
        MpsAnswer::TooLate => {
            return Err(problem("does not answer").advise(
                "end it with `pkill -KILL -f nvidia-cuda-mps`, and the next step gets a new one",
            ));
        }
        MpsAnswer::No => {
            end_what_is_left(&step.tracked)?;
            if enter(Errand::Start)? != MpsAnswer::Yes {
                return Err(problem("does not start").advise(format!(
                    "see its log in {}",
                    folder::of(job.job_id).display()
                )));
            }
        }
    }
    Ok(())
}

/// A server that has outlived its daemon may still work for running tasks, and keeps a new one off
/// the GPUs.
fn end_what_is_left(cgroup: &Path) -> Result<(), Problem> {
    let left = Processes::in_cgroup(cgroup);
    if left.has_server() {
        return Err(problem("is gone, and its server still has the GPUs")
            .advise("end that with `pkill -f nvidia-cuda-mps-server`"));
    }
    processes::kill_all(cgroup);
    Ok(())
}

fn clear(job_id: u32, file: &DaemonFile) {
    // Slurm has done both, unless the daemon is in a cgroup that Slurm did not make.
    processes::kill_all(&file.cgroup);
    extern_step::remove_own_cgroup(&file.cgroup);
    folder::unmount(job_id);
}
