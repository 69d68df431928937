//! What the plugin, the helper and `gpu-mode mps-env` agree on for a job that has NVIDIA's
//! Multi-Process Service.

/// Has a folder for each job, with a small file system of its own. It is not below
/// [`RUN_DIR`](crate::RUN_DIR), which holds nothing of a user's.
pub const FOLDERS: &str = "/run/gpu-mode-mps";

pub const PIPE_VARIABLE: &str = "CUDA_MPS_PIPE_DIRECTORY";
pub const LOG_VARIABLE: &str = "CUDA_MPS_LOG_DIRECTORY";
pub const DEVICES_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";

/// The helper's answer for a step whose daemon works starts with one of these. The job's GPUs
/// follow in NVML's order, as `NUMBER=UUID` with commas.
pub const BY_MINOR: &str = "by minor ";
pub const BY_POSITION: &str = "by position ";

/// The variables that lead CUDA to the daemon of the folder with this name, which for a job is its
/// id.
pub fn variables(name: &dyn std::fmt::Display) -> [(&'static str, String); 2] {
    [
        (PIPE_VARIABLE, format!("{FOLDERS}/{name}/pipe")),
        (LOG_VARIABLE, format!("{FOLDERS}/{name}/log")),
    ]
}

/// The variables that lead to some job's daemon. A user's own folders are not among them.
pub fn inherited(get: &dyn Fn(&str) -> Option<String>) -> impl Iterator<Item = &'static str> {
    [PIPE_VARIABLE, LOG_VARIABLE]
        .into_iter()
        .filter(|name| get(name).is_some_and(|folder| folder.starts_with(FOLDERS)))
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

/// The GPUs that Slurm has bound a task to, by UUID, because MPS numbers them anew. `None` leaves
/// the variable as it is.
pub fn visible_devices(
    answer: &str,
    from_slurm: Option<&str>,
    can_open: &dyn Fn(u32) -> bool,
) -> Option<String> {
    let mut uuids = Vec::new();
    if let Some(list) = answer.strip_prefix(BY_MINOR) {
        for (minor, uuid) in numbered_uuids(list) {
            if can_open(minor.parse().ok()?) {
                uuids.push(uuid);
            }
        }
        uuids = in_cgroup(uuids, from_slurm);
    } else {
        let list = answer.strip_prefix(BY_POSITION)?;
        for name in from_slurm?.split(',') {
            let found = numbered_uuids(list).find(|(position, _)| *position == name);
            uuids.push(found.map_or(name, |(_, uuid)| uuid));
        }
    }
    Some(uuids.join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_is_told_the_uuids_of_its_own_gpus() {
        for (kind, from_slurm, open, expected) in [
            (BY_MINOR, Some("0"), &[2][..], Some("GPU-b")),
            (BY_MINOR, Some("0,1"), &[2, 3, 7], Some("GPU-a,GPU-b")),
            (BY_MINOR, Some("1"), &[2, 3], Some("GPU-b")),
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
    }
}
