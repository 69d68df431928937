//! Keeps an NVML child from the GPUs that its request is not about, as a container is kept from
//! them.
//!
//! NVML attaches every GPU that it can open, one after another, as soon as it starts. It passes
//! over a GPU whose device file it may not open. The file has to stay where it is, since NVML would
//! make a missing one anew.

use std::collections::BTreeSet;

use gpu_mode_job::device_check::device_file;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use gpu_mode_core::gpu::Minor;

const NONE: Option<&str> = None;

/// Makes these GPUs' device files unusable for this process alone. It must not have started a
/// thread yet.
pub fn hide(minors: &BTreeSet<Minor>) -> nix::Result<()> {
    if minors.is_empty() {
        return Ok(());
    }
    unshare(CloneFlags::CLONE_NEWNS)?;
    // From here on, no mount below /dev reaches another process.
    mount(
        NONE,
        "/dev",
        NONE,
        MsFlags::MS_REC | MsFlags::MS_SLAVE,
        NONE,
    )?;
    for minor in minors {
        let file = device_file(minor.0);
        mount(
            Some(file.as_str()),
            file.as_str(),
            NONE,
            MsFlags::MS_BIND,
            NONE,
        )?;
        // In a user namespace, a remount must keep the limits that `/dev` has.
        let limits = MsFlags::MS_NODEV | MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC;
        let flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | limits;
        mount(NONE, file.as_str(), NONE, flags, NONE)?;
    }
    Ok(())
}
