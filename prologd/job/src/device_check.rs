//! The last line of defence: slurmstepd compares the GPUs that were set for a job with those that
//! its device cgroup admits. The kernel answers, so this holds even where Slurm's configuration was
//! misread.

use std::ffi::CString;
use std::{fmt, io};

/// What the kernel says to opening a GPU's device file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Open,
    /// By a device cgroup.
    Denied,
    /// The file is missing, for one.
    Unknown,
}

/// The node's GPUs by minor number, as the helper had them when it set the job's mode.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceCheck {
    /// Those that were verified to be in the job's mode.
    pub set: Vec<u32>,
    /// The rest of slurmd's GRES list.
    pub others: Vec<u32>,
    /// Those that the admin has left out of Slurm, which denies them to no job.
    pub outside_slurm: Vec<u32>,
    /// The GPUs were chosen by their device files, which is right only if a cgroup is at work.
    pub needs_cgroup: bool,
}

pub fn device_file(minor: u32) -> String {
    format!("/dev/nvidia{minor}")
}

fn write_list(f: &mut fmt::Formatter<'_>, minors: &[u32]) -> fmt::Result {
    for (at, minor) in minors.iter().enumerate() {
        write!(f, "{}{minor}", if at == 0 { "" } else { "," })?;
    }
    Ok(())
}

fn parse_list(text: &str) -> Option<Vec<u32>> {
    text.split_terminator(',')
        .map(|minor| minor.parse().ok())
        .collect()
}

/// As the verdict has it: the three lists, parted by slashes.
impl fmt::Display for DeviceCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_list(f, &self.set)?;
        f.write_str("/")?;
        write_list(f, &self.others)?;
        f.write_str("/")?;
        write_list(f, &self.outside_slurm)
    }
}

impl DeviceCheck {
    pub fn parse(text: &str) -> Option<DeviceCheck> {
        let (set, rest) = text.split_once('/')?;
        let (others, outside_slurm) = rest.split_once('/')?;
        Some(DeviceCheck {
            set: parse_list(set)?,
            others: parse_list(others)?,
            outside_slurm: parse_list(outside_slurm)?,
            needs_cgroup: false,
        })
    }

    /// A GPU that a confined process can open although it was not set. One that is denied no GPU is
    /// not confined.
    pub fn unset_gpu(&self, access: impl Fn(u32) -> Access) -> Option<u32> {
        let first = |minors: &[u32], answer: Access| {
            minors
                .iter()
                .copied()
                .find(|minor| access(*minor) == answer)
        };
        let other = first(&self.others, Access::Open);
        // Slurm denies only what it manages. So the GRES list that we have is wrong, and excuses no
        // GPU.
        let list_is_wrong = first(&self.outside_slurm, Access::Denied).is_some();
        if list_is_wrong {
            return other.or_else(|| first(&self.outside_slurm, Access::Open));
        }
        let is_confined = first(&self.set, Access::Denied).is_some()
            || first(&self.others, Access::Denied).is_some();
        other.filter(|_| is_confined || self.needs_cgroup)
    }
}

/// Asks the kernel, and so the device cgroup, without opening the file. The driver is not touched.
#[allow(unsafe_code)]
pub fn access_to_gpu(minor: u32) -> Access {
    let file = CString::new(device_file(minor)).unwrap_or_default();
    // SAFETY: the C string outlives the call.
    let result = unsafe { libc::access(file.as_ptr(), libc::R_OK | libc::W_OK) };
    match (result, io::Error::last_os_error().raw_os_error()) {
        (0, _) => Access::Open,
        (_, Some(libc::EPERM)) => Access::Denied,
        _ => Access::Unknown,
    }
}

/// What the user is told of a GPU that [`DeviceCheck::unset_gpu`] found.
pub fn unset_gpu_cause(minor: u32) -> String {
    format!(
        "this job can open GPU {minor} (/dev/nvidia{minor}), which was not set for it; an admin \
         must restart slurmd and run `gpu-mode doctor`"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_confined_task_that_can_open_an_unset_gpu_is_stopped() {
        // The GPUs as set/others/outside, those that the task can open, and the finding.
        for (lists, open, expected) in [
            ("0,1/2,3/", &[0, 1][..], None),
            ("0,1/2,3/", &[1], None),
            ("0,1/2,3/", &[], None),
            ("0,1/2,3/", &[0, 1, 2, 3], None),
            ("0,1,2,3//", &[0, 1, 2, 3], None),
            ("2/0,1,3/", &[0], Some(0)),
            ("0/1/", &[1], Some(1)),
            ("0/1,2/", &[0, 1], Some(1)),
            ("/0,1/", &[1], Some(1)),
            ("2/3/0,1", &[0, 1, 2], None),
            ("0/1/2,3", &[0, 1, 2], Some(1)),
            ("0,1//2,3", &[0, 1, 2], Some(2)),
        ] {
            let check = DeviceCheck::parse(lists).unwrap();
            let access = |minor| {
                if open.contains(&minor) {
                    Access::Open
                } else {
                    Access::Denied
                }
            };
            assert_eq!(check.unset_gpu(access), expected, "{lists} {open:?}");
            assert_eq!(check.to_string(), lists);
        }
    }

    #[test]
    fn a_cgroup_that_has_no_effect_is_noticed() {
        let check = DeviceCheck {
            needs_cgroup: true,
            ..DeviceCheck::parse("0/1/").unwrap()
        };
        assert_eq!(check.unset_gpu(|_| Access::Open), Some(1));
    }

    #[test]
    fn a_missing_device_file_is_no_sign_of_a_cgroup() {
        let access = |minor| {
            if minor == 2 {
                Access::Unknown
            } else {
                Access::Open
            }
        };
        assert_eq!(
            DeviceCheck::parse("0/1,2/").unwrap().unset_gpu(access),
            None
        );
    }
}
