//! A view of the node in which Slurm's sockets, state and cgroups cannot be changed.

use std::io;
use std::path::{Path, PathBuf};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::statvfs::{FsFlags, statvfs};

use super::conf::read_text;

/// In the view, this is an empty file system of its own.
const PRIVATE_FOLDER: &str = "/dev/shm";
/// For a slurmd in a container that may not mount.
const SHARED_FOLDER: &str = "/run";
/// Other mounts, apart from the root, are left alone: one may be a file server that hangs, and NVML writes to /dev.
const PROTECTED: [&str; 4] = ["/run", "/sys/fs/cgroup", "/var/log", "/var/spool"];
const NONE: Option<&str> = None;

fn protected_mounts() -> io::Result<Vec<PathBuf>> {
    let table = read_text(Path::new("/proc/thread-self/mountinfo"))?;
    let points = table.lines().filter_map(|line| line.split(' ').nth(4)).map(PathBuf::from);
    let is_protected =
        |point: &PathBuf| PROTECTED.iter().any(|top| point.starts_with(top) || Path::new(top).starts_with(point));
    Ok(points.filter(is_protected).collect())
}

/// Affects this view of the mount alone. Its other flags are repeated, since a container may not drop them.
fn make_read_only(point: &Path) -> nix::Result<()> {
    let present = statvfs(point)?.flags();
    let mut flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
    flags.set(MsFlags::MS_NOSUID, present.contains(FsFlags::ST_NOSUID));
    flags.set(MsFlags::MS_NODEV, present.contains(FsFlags::ST_NODEV));
    flags.set(MsFlags::MS_NOEXEC, present.contains(FsFlags::ST_NOEXEC));
    mount(NONE, point, NONE, flags, NONE)
}

/// Moves this thread, and what it starts, into a mount namespace from which no change reaches the node's.
fn enter() -> io::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
    let points = protected_mounts()?;
    mount(Some("tmpfs"), PRIVATE_FOLDER, Some("tmpfs"), MsFlags::empty(), Some("mode=700"))?;
    for point in points {
        // This fails for a mount that another covers, or that has gone. Nothing can be written to those.
        let _ = make_read_only(&point);
    }
    Ok(())
}

/// Does `work` in the view, with a folder that it may write in. Where no view can be had, it is done without.
pub fn with_view<T: Send>(work: impl FnOnce(&Path) -> T + Send) -> T {
    let in_view = || match enter() {
        Ok(()) => work(Path::new(PRIVATE_FOLDER)),
        Err(_) => work(Path::new(SHARED_FOLDER)),
    };
    // The namespace is the thread's alone, and ends with it.
    let ended = std::thread::scope(|scope| scope.spawn(in_view).join());
    ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
