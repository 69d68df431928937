//! `gpu-mode mps-env`: the variables that a task of the job gets, for an ssh login.

use std::fs;
use std::os::unix::fs::MetadataExt;

use std::time::Duration;

use gpu_mode_core::util::join;
use gpu_mode_hooks::mps::program::{self, MpsAnswer};
use gpu_mode_job::{mps, variable};
use nix::unistd::getuid;

use crate::{CommandResult, job_number, say};

/// Every login waits this long for a daemon that is stopped.
const LOGIN_LIMIT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct MpsEnv {
    /// The job [default: SLURM_JOB_ID, or else your only job with mps on this node]
    #[arg(long, value_name = "ID", value_parser = job_number)]
    job: Option<u32>,
}

/// The jobs whose folder is the caller's.
fn own_jobs() -> Vec<u32> {
    let entries = fs::read_dir(mps::FOLDERS).into_iter().flatten().flatten();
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

pub fn run(options: &MpsEnv) -> CommandResult {
    let adopted_by = variable("SLURM_JOB_ID").and_then(|id| id.parse().ok());
    let Some(job_id) = choose(options.job, adopted_by, &own_jobs())? else {
        return Ok(true);
    };
    let answer = program::ask(&job_id, LOGIN_LIMIT)?;
    if answer != MpsAnswer::Yes {
        return Err(format!(
            "the MPS daemon of job {job_id} does not answer; any step on this node wakes it or \
             starts a new one"
        )
        .into());
    }
    say("export SLURM_JOB_GPU_MODE=mps")?;
    for (name, value) in mps::variables(&job_id) {
        say(&format!("export {name}={value}"))?;
    }
    Ok(true)
}
