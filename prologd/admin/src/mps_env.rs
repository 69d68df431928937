//! `gpu-mode mps-env`: the variables that a task of the job gets, for an ssh login.

use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use gpu_mode_core::util::join;
use gpu_mode_hooks::{RealSystem, System};
use gpu_mode_job::{IN_FORCE_VARIABLE, mps, variable};
use gpu_mode_slurm::controller::batch_step::EMPTY_STEP;
use gpu_mode_slurm::controller::commands::{self, TimeLimits};
use nix::unistd::getuid;

use crate::{CommandResult, job_number, jobs_here, say};

#[derive(clap::Args)]
pub struct MpsEnv {
    /// The job [default: SLURM_JOB_ID, or else your only job with mps on this node]
    #[arg(long, value_name = "ID", value_parser = job_number)]
    job: Option<u32>,
}

/// The jobs whose link is the caller's.
fn own_jobs() -> Vec<u32> {
    let entries = fs::read_dir(mps::RECORDS).into_iter().flatten().flatten();
    let own = entries.filter(|entry| {
        entry
            .metadata()
            .is_ok_and(|it| it.uid() == getuid().as_raw())
    });
    let mut ids: Vec<u32> = own
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    ids.sort_unstable();
    ids
}

/// `None` if this login has no job with `mps`, which is no error in a `.bashrc`.
fn choose(named: Option<u32>, adopted_by: Option<u32>, own: &[u32]) -> Result<Option<u32>, String> {
    match (named.or(adopted_by), own) {
        (Some(job_id), _) if own.contains(&job_id) => Ok(Some(job_id)),
        (Some(job_id), _) if named.is_some() => Err(format!(
            "job {job_id} has no MPS daemon of yours that this login can reach"
        )),
        (Some(_), _) | (None, []) => Ok(None),
        (None, [job_id]) => Ok(Some(*job_id)),
        (None, _) => Err(format!(
            "your jobs {} have MPS daemons here; choose one with --job",
            join(own, " and ")
        )),
    }
}

/// Only a step can start the daemon inside the job's limits, so Slurm is asked for one.
fn run_empty_step(job_id: u32) -> io::Result<()> {
    let system = RealSystem::default();
    let job = format!("--jobid={job_id}");
    let node = format!("--nodelist={}", jobs_here::named_node(&system)?.name);
    let words = [&[&job, &node, "--nodes=1", "--ntasks=1"], &EMPTY_STEP[..]].concat();
    let slurm = system.slurm(None, TimeLimits::NO_WAITING)?;
    commands::output(&*slurm, "srun", &words).map(drop)
}

fn is_in_reach(folder: &str) -> bool {
    mps::is_users(folder, getuid().as_raw()) && mps::is_listening(&mps::pipe_folder(folder))
}

pub fn run(options: &MpsEnv) -> CommandResult {
    // This shell is a task of the job, or has a daemon of the user's own.
    if options.job.is_none() && variable(mps::PIPE_VARIABLE).is_some() {
        return Ok(true);
    }
    let adopted_by = variable("SLURM_JOB_ID").and_then(|id| id.parse().ok());
    let Some(job_id) = choose(options.job, adopted_by, &own_jobs())? else {
        return Ok(true);
    };
    let folder = mps::folder(job_id);
    if !is_in_reach(&folder) {
        run_empty_step(job_id)
            .map_err(|error| format!("cannot start the MPS daemon of job {job_id}: {error}"))?;
    }
    if !is_in_reach(&folder) {
        return Err(format!(
            "this login has another /dev/shm than the tasks of job {job_id}, so it cannot use \
             their MPS daemon; start your programs with srun"
        )
        .into());
    }
    say(&format!("export {IN_FORCE_VARIABLE}=mps"))?;
    for (name, value) in mps::variables(&folder) {
        if name != mps::LOG_VARIABLE || variable(name).is_none() {
            say(&format!("export {name}={value}"))?;
        }
    }
    Ok(true)
}
