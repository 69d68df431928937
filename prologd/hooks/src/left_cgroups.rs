//! Removes the empty cgroups that Slurm leaves behind because of us, under cgroup v2.
//!
//! Before 25.05, slurmstepd moves each new task through its step's `task_special` cgroup while the
//! plugin's task hook is already running. A helper that starts at that moment stays there. Slurm
//! tries only once to remove that cgroup, and later cannot remove the step's or the job's.
//!
//! The kernel refuses to remove a cgroup that has a process or a cgroup in it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use gpu_mode_job::lock::{self, Attempt, LockKind};

/// Those releases have slurmstepd's scope here, unless `CgroupMountpoint` or a container moves it.
pub const SLICE: &str = "/sys/fs/cgroup/system.slice";
const SCOPE_SUFFIX: &str = "slurmstepd.scope";
/// Below a step's cgroup. Slurm also puts the processes that it adopts there.
pub const TASK_SPECIAL: &str = "user/task_special";

/// The names and paths of what is in a folder, which need not exist.
fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

/// Removes a `task_special`, and then `user`, the step's cgroup and the job's, as far as they are
/// empty.
pub fn remove_upwards(task_special: &Path) {
    let _ = task_special
        .ancestors()
        .take(4)
        .try_for_each(fs::remove_dir);
}

/// slurmstepd has its own cgroup, `slurm`, from before the step's first task until after its last.
fn is_forgotten(step: &Path) -> bool {
    step.join(TASK_SPECIAL).exists() && !step.join("slurm").exists()
}

/// slurmstepd locks the scope while it makes a job's and a step's cgroups. If one has that lock, the
/// step is left for the next time.
fn remove_step(scope: &Path, step: &Path) -> io::Result<()> {
    let scope = File::open(scope)?;
    let attempt = lock::try_lock(&scope, LockKind::Exclusive)?;
    if attempt == Attempt::Taken {
        remove_upwards(&step.join(TASK_SPECIAL));
    }
    Ok(())
}

/// Jobs with a verdict are spared, because a requeued one makes its steps' cgroups again, and
/// partly outside Slurm's lock. A running job lacks a verdict only in unusual cases, such as under
/// `disabled=yes`.
pub fn remove(slice: &Path, has_no_verdict: &dyn Fn(u32) -> bool) {
    for (_, scope) in entries(slice).filter(|(name, _)| name.ends_with(SCOPE_SUFFIX)) {
        for (name, job) in entries(&scope) {
            let job_id = name.strip_prefix("job_").and_then(|id| id.parse().ok());
            if !job_id.is_some_and(has_no_verdict) {
                continue;
            }
            for (_, step) in entries(&job).filter(|(_, step)| is_forgotten(step)) {
                let _ = remove_step(&scope, &step);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_slurm_has_forgotten_of_an_ended_job_is_removed() {
        let forgotten = [
            "slurmstepd.scope/job_1/step_0/user/task_special",
            "slurmstepd.scope/job_1/step_batch/user/task_special",
            "n1_slurmstepd.scope/job_2/step_0/user/task_special",
        ];
        let kept = [
            "locked_slurmstepd.scope/job_1/step_0/user/task_special",
            "slurmstepd.scope/job_3/step_0/slurm",
            "slurmstepd.scope/job_3/step_0/user/task_special",
            "slurmstepd.scope/job_4/step_0/user",
            "slurmstepd.scope/job_5",
            "slurmstepd.scope/job_9/step_0/user/task_special",
            "other.scope/job_1/step_0/user/task_special",
        ];
        let folder = tempfile::tempdir().unwrap();
        let slice = folder.path();
        for cgroup in forgotten.iter().chain(&kept) {
            fs::create_dir_all(slice.join(cgroup)).unwrap();
        }

        let locked = File::open(slice.join("locked_slurmstepd.scope")).unwrap();
        lock::try_lock(&locked, LockKind::Exclusive).unwrap();

        remove(slice, &|job_id| job_id != 9);

        for job in ["slurmstepd.scope/job_1", "n1_slurmstepd.scope/job_2"] {
            assert!(!slice.join(job).exists(), "{job}");
        }
        for cgroup in kept.iter().chain(&["n1_slurmstepd.scope"]) {
            assert!(slice.join(cgroup).exists(), "{cgroup}");
        }
    }
}
