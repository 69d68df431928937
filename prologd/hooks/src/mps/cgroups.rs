//! Finds a home for a job's MPS daemon in the job's own cgroups, from inside any of its steps.
//!
//! Slurm sets a job's limits on devices, memory and CPUs there, and signals only its steps' cgroups,
//! which are below. So the daemon has the job's limits, and gets none of its signals.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use gpu_mode_job::{files, wait};
use gpu_mode_slurm::mounts::mounts;
use gpu_mode_slurm::program;
use procfs::process::MountInfo;

/// Under cgroup v2 only a leaf may have processes, so we make this one beside the steps.
const LEAF: &str = "gpu_mode_mps";
/// The keeper leaves its cgroups a moment after its last answer.
const EXIT_LIMIT: Duration = Duration::from_millis(250);
const NO_GROUP: u32 = 65534;

/// The job's cgroup, as `/proc/self/cgroup` would name it.
#[derive(Debug, PartialEq, Eq)]
enum JobCgroup {
    V1(String),
    V2(String),
}

/// Under v2, the job's cgroup need not be named by its id.
fn locate(own_cgroups: &str, job_id: u32) -> Option<JobCgroup> {
    let job = format!("/job_{job_id}");
    own_cgroups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        if controllers.is_empty() {
            return Some(JobCgroup::V2(path.rsplit_once("/step_")?.0.to_owned()));
        }
        let end = format!("{path}/").find(&format!("{job}/"))? + job.len();
        Some(JobCgroup::V1(path[..end].to_owned()))
    })
}

fn path_of(mount: &MountInfo, cgroup: &str) -> Option<PathBuf> {
    let below_mount = Path::new(cgroup).strip_prefix(&mount.root).ok()?;
    Some(mount.mount_point.join(below_mount))
}

/// One cgroup in each hierarchy that Slurm uses for this job, and so none at a site without cgroups.
pub fn for_daemon(job_id: u32) -> io::Result<Vec<PathBuf>> {
    let (kind, cgroup) = match locate(&fs::read_to_string("/proc/self/cgroup")?, job_id) {
        Some(JobCgroup::V1(job)) => ("cgroup", job),
        Some(JobCgroup::V2(job)) => ("cgroup2", format!("{job}/{LEAF}")),
        None => return Ok(Vec::new()),
    };
    let all = mounts()?;
    let of_kind = all.iter().filter(|mount| mount.fs_type == kind);
    Ok(of_kind
        .filter_map(|mount| path_of(mount, &cgroup))
        .filter(|path| path.is_dir() || path.ends_with(LEAF))
        .collect())
}

pub fn join(cgroup: &Path) -> io::Result<()> {
    fs::create_dir_all(cgroup)
        .and_then(|()| fs::write(cgroup.join("cgroup.procs"), "0"))
        .map_err(files::at(cgroup))
}

/// For what no keeper has ended, because root has killed it or the job is from release 0.2.0. The
/// signals are sent as the job's user, so an id that has been reused since the listing can hit nobody else.
fn kill_users_processes(cgroup: &Path, uid: u32) {
    let listed = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    let mut kill = Command::new("/bin/sh");
    kill.env_clear().uid(uid).gid(NO_GROUP);
    kill.args(["-c", r#"kill -KILL "$@""#, "kill"]);
    // A process of another PID namespace is listed as 0, which `kill` takes for its own group.
    kill.args(listed.lines().filter(|id| *id != "0"));
    let _ = program::run(kill, EXIT_LIMIT);
}

/// Slurm could not remove the job's cgroup while the daemon was in it.
pub fn remove(cgroup: &Path, uid: u32) {
    let is_gone = || fs::remove_dir(cgroup).is_ok() || !cgroup.exists();
    if !wait::until(EXIT_LIMIT, wait::SHORT_PAUSE, is_gone) {
        kill_users_processes(cgroup, uid);
        wait::until(EXIT_LIMIT, wait::SHORT_PAUSE, is_gone);
    }
    let levels_above = match cgroup.file_name().and_then(|name| name.to_str()) {
        // Release 0.2.0 put the daemon in the extern step's `user/task_special`.
        Some("task_special") => 3,
        Some(LEAF) => 1,
        _ => 0,
    };
    // Only an empty cgroup can be removed.
    for path in cgroup.ancestors().skip(1).take(levels_above) {
        let _ = fs::remove_dir(path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_jobs_cgroup_is_found_from_any_of_its_steps() {
        let v1 = || Some(JobCgroup::V1("/slurm/uid_5/job_7".into()));
        let v2 = || Some(JobCgroup::V2("/s.scope/s8FX".into()));
        for (own, expected) in [
            ("3:cpu,freezer:/slurm/uid_5/job_7\n0::/system.slice", v1()),
            ("3:freezer:/\n2:devices:/slurm/uid_5/job_7/step_0", v1()),
            ("3:freezer:/slurm/uid_5/job_77\n0::/system.slice", None),
            ("0::/s.scope/s8FX/step_batch/slurm", v2()),
            ("0::/s.scope/s8FX/step_3/user/task_1", v2()),
        ] {
            assert_eq!(locate(own, 7), expected, "{own}");
        }
    }
}
