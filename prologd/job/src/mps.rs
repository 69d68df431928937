//! What the plugin, the helper and `gpu-mode mps-env` agree on for a job that has NVIDIA's
//! Multi-Process Service.

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

/// Root's files about each job's daemon. This is not below [`RUN_DIR`](crate::RUN_DIR), so that
/// emptying that folder loses track of no daemon.
pub const RECORDS: &str = "/run/gpu-mode-mps";

pub const CONTROL: &str = "nvidia-cuda-mps-control";

pub const PIPE_VARIABLE: &str = "CUDA_MPS_PIPE_DIRECTORY";
pub const LOG_VARIABLE: &str = "CUDA_MPS_LOG_DIRECTORY";
pub const DEVICES_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";
/// Apptainer passes these two on, without their prefix, even with `--cleanenv`.
pub const APPTAINER_PIPE_VARIABLE: &str = "APPTAINERENV_CUDA_MPS_PIPE_DIRECTORY";
pub const APPTAINER_DEVICES_VARIABLE: &str = "APPTAINERENV_CUDA_VISIBLE_DEVICES";

/// The helper's answer for a step whose daemon works starts with one of these. The job's GPUs
/// follow in NVML's order, as `NUMBER=UUID` with commas.
pub const BY_MINOR: &str = "by minor ";
pub const BY_POSITION: &str = "by position ";

/// A client must share `/dev/shm` with its server anyway. So whatever can use the daemon can also
/// reach the job's folder there, with no mount of ours, in a container too.
pub const FOLDER_PREFIX: &str = "/dev/shm/gpu-mode-mps-";

pub fn folder(job_id: u32) -> String {
    format!("{FOLDER_PREFIX}{job_id}")
}

/// Anyone can make a file of that name, and so stand in for the daemon.
pub fn is_users(folder: &str, uid: u32) -> bool {
    Path::new(folder)
        .symlink_metadata()
        .is_ok_and(|it| it.uid() == uid)
}

pub fn pipe_folder(folder: &str) -> String {
    format!("{folder}/pipe")
}

pub fn log_folder(folder: &str) -> String {
    format!("{folder}/log")
}

/// The variables that lead CUDA to the daemon of this folder.
pub fn variables(folder: &str) -> [(&'static str, String); 3] {
    [
        (PIPE_VARIABLE, pipe_folder(folder)),
        (LOG_VARIABLE, log_folder(folder)),
        (APPTAINER_PIPE_VARIABLE, pipe_folder(folder)),
    ]
}

/// The variables that we have set for some job. A user's own are not among them.
pub fn inherited(get: &dyn Fn(&str) -> Option<String>) -> Vec<&'static str> {
    let has = |name: &str, text| get(name).is_some_and(|value| value.contains(text));
    let mut names = vec![PIPE_VARIABLE, LOG_VARIABLE, APPTAINER_PIPE_VARIABLE];
    names.retain(|name| has(name, "/gpu-mode-mps"));
    if !names.is_empty() && has(APPTAINER_DEVICES_VARIABLE, "GPU-") {
        names.push(APPTAINER_DEVICES_VARIABLE);
    }
    names
}

/// The daemon's socket is of another type, so this makes no connection. A stale file gives another
/// error.
pub fn is_listening(pipe_folder: &str) -> bool {
    let socket = Path::new(pipe_folder).join("control");
    UnixDatagram::unbound()
        .and_then(|probe| probe.connect(socket))
        .is_err_and(|error| error.raw_os_error() == Some(libc::EPROTOTYPE))
}

/// Whether a script has a line that starts an MPS daemon or quits one.
pub fn manages_daemon(script: &str) -> bool {
    let manages = |code: &str| {
        code.split_once(CONTROL).is_some_and(|(_, options)| {
            let options = options.trim_start();
            options.starts_with("-d") || options.starts_with("-f") || code.contains("quit")
        })
    };
    let mut code = script.lines().filter_map(|line| line.split('#').next());
    code.any(manages)
}

fn numbered_uuids(list: &str) -> impl Iterator<Item = (&str, &str)> {
    list.split(',').filter_map(|gpu| gpu.split_once('='))
}

/// In a device cgroup, Slurm's numbers count the GPUs that the task can open. Those can be more
/// than it is bound to, as with `--gres-flags=allow-task-sharing`. Where its names do not fit them,
/// the cgroup alone decides.
fn in_cgroup<'a>(open: Vec<&'a str>, from_slurm: Option<&str>) -> Vec<&'a str> {
    let find = |name: &str| match name.parse::<u32>() {
        Ok(number) => open.get(number as usize).copied(),
        Err(_) => open.iter().copied().find(|uuid| *uuid == name),
    };
    let bound: Option<Vec<&str>> =
        from_slurm.and_then(|names| names.split(',').map(find).collect());
    bound.unwrap_or(open)
}

/// Whether these numbers select these GPUs under MPS too, which counts all the job's from 0.
fn keep_their_meaning(numbers: &str, uuids: &[&str], list: &str) -> bool {
    let under_mps = |number: &str| Some(numbered_uuids(list).nth(number.parse().ok()?)?.1);
    let meant = uuids.iter().copied().map(Some);
    numbers.split(',').map(under_mps).eq(meant)
}

/// The GPUs that Slurm has bound a task to, by UUID, where MPS would take Slurm's numbers for others.
/// `None` leaves the variable as it is.
pub fn visible_devices(
    answer: &str,
    from_slurm: Option<&str>,
    can_open: &dyn Fn(u32) -> bool,
) -> Option<String> {
    let list = answer
        .strip_prefix(BY_MINOR)
        .or(answer.strip_prefix(BY_POSITION))?;
    let mut uuids = Vec::new();
    if answer.starts_with(BY_MINOR) {
        for (minor, uuid) in numbered_uuids(list) {
            if can_open(minor.parse().ok()?) {
                uuids.push(uuid);
            }
        }
        uuids = in_cgroup(uuids, from_slurm);
    } else {
        for name in from_slurm?.split(',') {
            let found = numbered_uuids(list).find(|(position, _)| *position == name);
            uuids.push(found.map_or(name, |(_, uuid)| uuid));
        }
    }
    let stays = from_slurm.is_some_and(|numbers| keep_their_meaning(numbers, &uuids, list));
    (!stays).then(|| uuids.join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_is_told_uuids_only_where_slurms_numbers_would_mislead() {
        for (kind, from_slurm, open, expected) in [
            (BY_MINOR, Some("0"), &[2][..], Some("GPU-b")),
            (BY_MINOR, Some("0,1"), &[2, 3, 7], None),
            (BY_MINOR, Some("1"), &[2, 3], None),
            (BY_MINOR, Some("0"), &[3], None),
            (BY_MINOR, Some("GPU-a,GPU-b"), &[2], Some("GPU-b")),
            (BY_MINOR, None, &[], Some("")),
            (BY_POSITION, Some("2"), &[2, 3], Some("GPU-b")),
            (BY_POSITION, Some("2,3"), &[2, 3], Some("GPU-b,GPU-a")),
            (BY_POSITION, Some("GPU-a"), &[2, 3], Some("GPU-a")),
            (BY_POSITION, None, &[2, 3], None),
        ] {
            let answer = format!("{kind}3=GPU-a,2=GPU-b");
            let told = visible_devices(&answer, from_slurm, &|minor| open.contains(&minor));
            assert_eq!(told.as_deref(), expected, "{kind}{from_slurm:?}");
        }
        let first_two = format!("{BY_POSITION}0=GPU-a,1=GPU-b");
        assert_eq!(visible_devices(&first_two, Some("1"), &|_| true), None);
    }

    #[test]
    fn only_a_line_that_starts_or_quits_a_daemon_counts() {
        for (script, expected) in [
            ("set -e\nnvidia-cuda-mps-control -d\r\n", true),
            (
                "trap 'echo \"quit\"|/usr/bin/nvidia-cuda-mps-control' EXIT",
                true,
            ),
            ("# nvidia-cuda-mps-control -d", false),
            ("echo get_server_list | nvidia-cuda-mps-control", false),
            ("ls -d .; echo quit", false),
        ] {
            assert_eq!(manages_daemon(script), expected, "{script}");
        }
    }
}
