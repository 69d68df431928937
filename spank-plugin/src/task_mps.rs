//! In each task of a job with `mps`: leads CUDA to the job's daemon.

use std::io::Read;
use std::path::Path;

use gpu_mode_job::device_check::{self, Access};
use gpu_mode_job::{files, mps};

use crate::host::Spank;

/// Slurm's default limit for a batch script.
const SCRIPT_LIMIT: u64 = 4 << 20;

const OTHER_SHARED_MEMORY: &str = "this task has another /dev/shm than the job's MPS daemon, so it \
    cannot use it; all the job's tasks on a node need the same one";
const OWN_FOLDER: &str = "no MPS daemon is in your CUDA_MPS_PIPE_DIRECTORY; take that variable out, \
    and the job's own daemon serves";
const OWN_DAEMON: &str = "this job has an MPS daemon already; take out the \
    nvidia-cuda-mps-control lines that start or quit one, and your CUDA_MPS_ variables";

fn read_script(path: &str) -> Option<String> {
    let mut file = files::open_regular(Path::new(path)).ok()?;
    let mut bytes = vec![0; 2];
    file.read_exact(&mut bytes)
        .ok()
        .filter(|()| bytes == b"#!")?;
    file.take(SCRIPT_LIMIT).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// A second daemon does not start beside the job's, which ends a script that has `set -e`.
fn manages_own_daemon(spank: &Spank) -> bool {
    let command = spank.command();
    let script = command.first().and_then(|path| read_script(path));
    mps::manages_daemon(&script.unwrap_or_else(|| command.join(" ")))
}

fn set_unless_users(spank: &Spank, name: &str, value: &str) {
    if spank.task_variable(name).is_none() {
        spank.set_task_variable(name, Some(value));
    }
}

fn jobs_folder(spank: &Spank) -> String {
    mps::folder(spank.job_id().unwrap_or_default())
}

/// A step can bring the MPS variables of another job, or of another component.
pub fn forget_inherited(spank: &Spank) {
    for name in mps::inherited(&|name| spank.long_task_variable(name)) {
        spank.set_task_variable(name, None);
    }
}

/// Sets the variables that are the same for all tasks, unless the user has a daemon of their own.
/// Slurm clears 256 kB for each, so this is done before the tasks are forked where that can be.
pub fn name_daemon(spank: &Spank) {
    forget_inherited(spank);
    if spank.task_variable(mps::PIPE_VARIABLE).is_none() {
        for (name, value) in mps::variables(&jobs_folder(spank)) {
            set_unless_users(spank, name, &value);
        }
    }
}

fn name_gpus(spank: &Spank, jobs_gpus: &str) {
    let from_slurm = spank.long_task_variable(mps::DEVICES_VARIABLE);
    // A container may lack the files of the GPUs that are not the task's.
    let can_open = |minor| device_check::access_to_gpu(minor) == Access::Open;
    if let Some(uuids) = mps::visible_devices(jobs_gpus, from_slurm.as_deref(), &can_open) {
        spank.set_task_variable(mps::DEVICES_VARIABLE, Some(&uuids));
        set_unless_users(spank, mps::APPTAINER_DEVICES_VARIABLE, &uuids);
    }
}

/// Returns a notice for the user, or why the task cannot start.
pub fn lead_to_daemon(
    spank: &Spank,
    jobs_gpus: &str,
) -> Result<Option<&'static str>, &'static str> {
    let notice = (spank.is_first_task() && manages_own_daemon(spank)).then_some(OWN_DAEMON);
    let folder = jobs_folder(spank);
    let pipe_folder = || spank.long_task_variable(mps::PIPE_VARIABLE);
    let is_users_own = |named: &String| *named != mps::pipe_folder(&folder);
    // slurmstepd has done this already, unless the job got its mode only as this step was decided.
    if pipe_folder().as_ref().is_none_or(is_users_own) {
        name_daemon(spank);
    }
    if let Some(own_folder) = pipe_folder().filter(is_users_own) {
        return Ok(notice.or((!mps::is_listening(&own_folder)).then_some(OWN_FOLDER)));
    }
    if !spank.uid().is_some_and(|uid| mps::is_users(&folder, uid)) {
        return Err(OTHER_SHARED_MEMORY);
    }
    name_gpus(spank, jobs_gpus);
    Ok(notice)
}
