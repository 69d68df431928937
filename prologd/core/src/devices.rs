//! What the kernel shows of the node's NVIDIA GPUs without the driver: their device files.

use gpu_mode_job::device_check::{Access, access_to_gpu};

use crate::gpu::Minor;

/// Minors from here on are control devices.
pub const FIRST_CONTROL_MINOR: u32 = 254;

/// The N of each `/dev/nvidiaN`.
pub fn present() -> Vec<Minor> {
    let entries = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    let numbers = entries.filter_map(|entry| {
        entry
            .file_name()
            .to_str()?
            .strip_prefix("nvidia")?
            .parse()
            .ok()
    });
    let mut minors: Vec<Minor> = numbers
        .filter(|number| *number < FIRST_CONTROL_MINOR)
        .map(Minor)
        .collect();
    minors.sort();
    minors
}

/// The GPUs that this process may not open. Nothing is opened, so the driver is not touched.
pub fn denied() -> Vec<Minor> {
    let is_denied = |minor: &Minor| access_to_gpu(minor.0) == Access::Denied;
    present().into_iter().filter(is_denied).collect()
}
