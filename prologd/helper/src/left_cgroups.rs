//! Removes the empty cgroups that Slurm leaves behind because of us, under cgroup v2.
//!
//! Before 25.05, slurmstepd moves each new task through its step's `task_special` cgroup while the
//! plugin's task hook is already running. A helper that starts at that moment stays there. Slurm
//! tries only once to remove that cgroup, and later cannot remove the step's or the job's.
//!
//! The kernel refuses to remove a cgroup that has a process or a cgroup in it.

use std::fs;
use std::path::{Path, PathBuf};

/// Those releases have slurmstepd's scope here, and have no setting that moves it.
pub const SLICE: &str = "/sys/fs/cgroup/system.slice";
const SCOPE_SUFFIX: &str = "slurmstepd.scope";

/// The names and paths of what is in a folder, which need not exist.
fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

fn remove_from_job(job: &Path) {
    for (_, step) in entries(job).filter(|(name, _)| name.starts_with("step_")) {
        // slurmstepd's own cgroup, which it removes first when it is done with the step.
        let is_in_use = step.join("slurm").exists();
        if is_in_use {
            continue;
        }
        // This one, `user`, the step's and the job's.
        let special = step.join("user/task_special");
        let _ = special.ancestors().take(4).try_for_each(fs::remove_dir);
    }
}

pub fn remove(slice: &Path, is_over: &dyn Fn(u32) -> bool) {
    for (_, scope) in entries(slice).filter(|(name, _)| name.ends_with(SCOPE_SUFFIX)) {
        for (name, job) in entries(&scope) {
            let job_id = name.strip_prefix("job_").and_then(|id| id.parse().ok());
            if job_id.is_some_and(is_over) {
                remove_from_job(&job);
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

        remove(slice, &|job_id| job_id != 9);

        for job in ["slurmstepd.scope/job_1", "n1_slurmstepd.scope/job_2"] {
            assert!(!slice.join(job).exists(), "{job}");
        }
        for cgroup in kept.iter().chain(&["n1_slurmstepd.scope"]) {
            assert!(slice.join(cgroup).exists(), "{cgroup}");
        }
    }
}
