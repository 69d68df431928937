//! Finds a job's extern step by the kernel's own files, from inside any of the job's steps. Slurm's
//! calls for that are internal, and differ by release.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use gpu_mode_job::files;
use gpu_mode_slurm::mounts::mounts;
use procfs::process::MountInfo;

const STEP: &str = "step_extern";
/// Below a step's cgroup, under cgroup v2. Slurm puts the processes that it adopts there.
const TASK_SPECIAL: &str = "user/task_special";

/// The kind of error for an extern step that is gone.
pub const HAS_ENDED: ErrorKind = ErrorKind::NotConnected;

pub struct ExternStep {
    /// The cgroup whose processes Slurm kills when the job ends.
    pub tracked: PathBuf,
    /// That one, and the step's cgroup in each other hierarchy.
    pub cgroups: Vec<PathBuf>,
    /// The job's mount namespace under `job_container/tmpfs`, unless this process is in it and
    /// cannot see it.
    pub namespace: Option<PathBuf>,
}

fn path_of(mount: &MountInfo, cgroup: &str) -> Option<PathBuf> {
    Some(
        mount
            .mount_point
            .join(Path::new(cgroup).strip_prefix(&mount.root).ok()?),
    )
}

/// The extern step's cgroup, as `/proc/self/cgroup` would name it.
#[derive(Debug, PartialEq, Eq)]
enum Cgroup {
    V1(String),
    V2(String),
}

/// Under v1, slurmstepd is in its job's freezer cgroup. Under v2 it is below its step's, and the
/// job's need not be named by its id.
fn locate(own_cgroups: &str, job_id: u32) -> Option<Cgroup> {
    let path_for = |controller: &str| {
        let mut lines = own_cgroups
            .lines()
            .filter_map(|line| line.split_once(':')?.1.split_once(':'));
        lines
            .find(|(controllers, _)| controllers.split(',').any(|it| it == controller))
            .map(|(_, path)| format!("{path}/"))
    };
    let job = format!("/job_{job_id}/");
    let v1 = path_for("freezer").and_then(|path| {
        Some(Cgroup::V1(format!(
            "{}{job}{STEP}",
            path.split_once(&job)?.0
        )))
    });
    v1.or_else(|| {
        Some(Cgroup::V2(format!(
            "{}/{STEP}",
            path_for("")?.rsplit_once("/step_")?.0
        )))
    })
}

fn has_ended() -> io::Error {
    io::Error::new(HAS_ENDED, "a signal has ended the job's extern step")
}

/// Slurm accounts for the processes in a step's `task_0`, where it has one.
fn v1_cgroup(mount: &MountInfo, step: &str) -> Option<PathBuf> {
    let step = path_of(mount, step)?;
    [step.join("task_0"), step]
        .into_iter()
        .find(|path| path.is_dir())
}

/// From Slurm 25.11 an extern step has no process of its own, and so has not made this cgroup yet.
fn v2_cgroup(mount: &MountInfo, step: &str) -> io::Result<PathBuf> {
    let path = path_of(mount, step)
        .ok_or_else(has_ended)?
        .join(TASK_SPECIAL);
    match fs::create_dir(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Err(has_ended()),
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(files::at(&path)(error)),
        Ok(()) | Err(_) => Ok(path),
    }
}

impl ExternStep {
    pub fn find(job_id: u32) -> io::Result<ExternStep> {
        let (own_cgroups, mountinfo) = (fs::read_to_string("/proc/self/cgroup")?, mounts()?);
        let of_kind =
            |kind: &'static str| mountinfo.iter().filter(move |mount| mount.fs_type == kind);
        let (tracked, cgroups) = match locate(&own_cgroups, job_id) {
            Some(Cgroup::V1(step)) => {
                let tracked = of_kind("cgroup")
                    .filter(|mount| mount.super_options.contains_key("freezer"))
                    .find_map(|mount| v1_cgroup(mount, &step));
                (
                    tracked.ok_or_else(has_ended)?,
                    of_kind("cgroup")
                        .filter_map(|mount| v1_cgroup(mount, &step))
                        .collect(),
                )
            }
            Some(Cgroup::V2(step)) => {
                let tracked = v2_cgroup(of_kind("cgroup2").next().ok_or_else(has_ended)?, &step)?;
                (tracked.clone(), vec![tracked])
            }
            None => return Err(io::Error::other("Slurm has not put the job in a cgroup")),
        };
        let holder = format!("{job_id}/.ns");
        let namespace = of_kind("nsfs")
            .map(|mount| mount.mount_point.clone())
            .find(|point| point.ends_with(&holder));
        Ok(ExternStep {
            tracked,
            cgroups,
            namespace,
        })
    }
}

/// Slurm cannot remove a job's cgroups while they hold one that it did not make. Only empty ones
/// can be removed.
pub fn remove_own_cgroup(tracked: &Path) {
    if tracked.ends_with(TASK_SPECIAL) {
        // Above it are `user`, the step's cgroup and the job's.
        let _ = tracked.ancestors().take(4).try_for_each(fs::remove_dir);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_extern_step_is_found_from_any_step_of_the_job() {
        let v1 = || Some(Cgroup::V1("/slurm/uid_5/job_7/step_extern".into()));
        let v2 = || Some(Cgroup::V2("/s.scope/s8FX/step_extern".into()));
        for (own, expected) in [
            ("3:cpu,freezer:/slurm/uid_5/job_7\n0::/system.slice", v1()),
            ("2:devices:/\n3:freezer:/slurm/uid_5/job_7/step_0", v1()),
            ("3:freezer:/slurm/uid_5/job_77\n0::/system.slice", None),
            ("0::/s.scope/s8FX/step_extern/slurm", v2()),
            ("0::/s.scope/s8FX/step_3/user/task_1", v2()),
        ] {
            assert_eq!(locate(own, 7), expected, "{own}");
        }
    }
}
