//! A view of the node in which Slurm's sockets, state and cgroups cannot be changed.

use std::io;
use std::path::Path;

use gpu_mode_job::files;
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use procfs::process::MountInfo;

use crate::mounts::mounts;

/// In the view, this is an empty file system of its own.
const PRIVATE_FOLDER: &str = "/dev/shm";
/// For a slurmd in a container that may not mount.
const SHARED_FOLDER: &str = "/run";
/// Where Slurm keeps things, besides the root. NVML has to write to /dev.
const PROTECTED: [&str; 4] = ["/run", "/sys/fs/cgroup", "/var/log", "/var/spool"];
/// Other file systems are left alone, since touching one may wait for a server that hangs.
const LOCAL_KINDS: [&str; 9] = [
    "btrfs", "cgroup", "cgroup2", "ext4", "overlay", "ramfs", "tmpfs", "xfs", "zfs",
];
const NONE: Option<&str> = None;

/// The flags that a container may not drop, and that a remount must therefore repeat.
fn flags_to_keep(mount: &MountInfo) -> MsFlags {
    let mut flags = MsFlags::empty();
    flags.set(
        MsFlags::MS_NOSUID,
        mount.mount_options.contains_key("nosuid"),
    );
    flags.set(MsFlags::MS_NODEV, mount.mount_options.contains_key("nodev"));
    flags.set(
        MsFlags::MS_NOEXEC,
        mount.mount_options.contains_key("noexec"),
    );
    flags
}

fn is_protected(mount: &MountInfo) -> bool {
    let point = &mount.mount_point;
    let overlaps = |top: &&str| point.starts_with(top) || Path::new(top).starts_with(point);
    let is_local = LOCAL_KINDS.contains(&mount.fs_type.as_str());
    point == Path::new("/") || (is_local && PROTECTED.iter().any(overlaps))
}

/// Moves this thread, and what it starts, into a mount namespace from which no mount reaches the
/// node's.
fn enter() -> io::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
    let private = Some("mode=700");
    mount(
        Some("tmpfs"),
        PRIVATE_FOLDER,
        Some("tmpfs"),
        MsFlags::empty(),
        private,
    )?;
    // Its complaints would pass for the running slurmd's in the system log. A node need not have
    // one.
    let _ = mount(Some("/dev/null"), "/dev/log", NONE, MsFlags::MS_BIND, NONE);
    Ok(())
}

/// Tries every mount, and returns the last failure.
fn make_read_only() -> io::Result<()> {
    let mut result = Ok(());
    for protected in mounts()?.into_iter().filter(is_protected) {
        let flags =
            flags_to_keep(&protected) | MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
        match mount(NONE, &protected.mount_point, NONE, flags, NONE) {
            // Nothing can be written to a mount that another covers, or that has gone.
            Ok(()) | Err(Errno::EINVAL | Errno::ENOENT) => {}
            Err(errno) => result = Err(files::at(&protected.mount_point)(errno.into())),
        }
    }
    result
}

/// Does `work` in the view, with a folder that it may write in. Where the view cannot be had whole,
/// the work is done all the same, and the second result says why not.
pub fn with_view<T: Send>(work: impl FnOnce(&Path) -> T + Send) -> (T, io::Result<()>) {
    let in_view = || match enter() {
        Ok(()) => {
            let view = make_read_only();
            (work(Path::new(PRIVATE_FOLDER)), view)
        }
        Err(error) => (work(Path::new(SHARED_FOLDER)), Err(error)),
    };
    // The namespace is the thread's alone, and ends with it.
    let ended = std::thread::scope(|scope| scope.spawn(in_view).join());
    ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
