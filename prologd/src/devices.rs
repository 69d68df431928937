//! The node's NVIDIA device files, and which of them this process's device cgroup denies.

use gpu_mode_common::device_check::device_file;
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use crate::gpu::Minor;

/// Minors from here on are control devices.
pub const FIRST_CONTROL_MINOR: u32 = 254;

/// The N of each `/dev/nvidiaN`.
pub fn present() -> Vec<Minor> {
    let entries = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix("nvidia")?.parse().ok());
    let mut minors: Vec<Minor> = numbers.filter(|number| *number < FIRST_CONTROL_MINOR).map(Minor).collect();
    minors.sort();
    minors
}

/// The GPUs that this process may not open. Nothing is opened, so the driver is not touched.
pub fn denied() -> Vec<Minor> {
    let is_denied = |minor: &Minor| {
        access(device_file(minor.0).as_str(), AccessFlags::R_OK | AccessFlags::W_OK) == Err(Errno::EPERM)
    };
    present().into_iter().filter(is_denied).collect()
}
