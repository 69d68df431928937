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

use gpu_mode_core::gpu::Uuid;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::util::join;
use gpu_mode_job::cause::Cause;
use gpu_mode_job::verdict::Facts;
use nix::sys::signal::Signal;

use enter::Action;
pub use enter::Enter;
use extern_step::ExternStep;
pub use folder::job_ids;
use folder::{Record, Turn};
use processes::Processes;
use program::Answer;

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

/// Makes sure that the job has a daemon that answers. It is asked once for each step.
pub fn ensure(job: &Facts, step_id: u32, gpus: &[Uuid]) -> Result<(), Problem> {
    let mut turn = Turn::take(job.job_id).map_err(cannot_start)?;
    let earlier = turn.record();
    if let Some(stale) = earlier.as_ref().filter(|record| record.run != job.run) {
        clear(job.job_id, stale);
    }
    if earlier.is_some_and(|record| (record.run, record.served_step) == (job.run, Some(step_id))) {
        return Ok(());
    }
    let step = ExternStep::find(job.job_id).map_err(cannot_start)?;
    let mut record = Record {
        run: job.run,
        cgroup: step.tracked.clone(),
        served_step: None,
    };
    turn.store(&record).map_err(cannot_start)?;

    let enter = |action| {
        Enter::new(job, &step, action, join(gpus, ","))
            .run_as_child()
            .map_err(cannot_start)
    };
    let found = Processes::in_cgroup(&step.tracked);
    found.signal(Signal::SIGCONT);
    let answer = if found.is_empty() {
        Answer::No
    } else {
        enter(Action::Ask)?
    };
    match answer {
        Answer::Yes => {}
        Answer::TooLate => {
            return Err(problem("does not answer").advise(
                "end it with `pkill -KILL -f nvidia-cuda-mps`, and the next step gets a new one",
            ));
        }
        Answer::No => {
            end_what_is_left(&step.tracked)?;
            if enter(Action::Start)? != Answer::Yes {
                return Err(problem("does not start").advise(format!(
                    "see its log in {}",
                    folder::of(job.job_id).display()
                )));
            }
        }
    }
    record.served_step = Some(step_id);
    turn.store(&record).map_err(cannot_start)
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

fn clear(job_id: u32, record: &Record) {
    // Slurm has done both, unless the daemon is in a cgroup that Slurm did not make.
    processes::kill_all(&record.cgroup);
    extern_step::remove_own_cgroup(&record.cgroup);
    folder::unmount(job_id);
}

/// Removes all that a job which is over had.
pub fn remove(job_id: u32) -> io::Result<()> {
    if let Some(record) = Record::of(job_id) {
        clear(job_id, &record);
    }
    folder::remove(job_id)
}
