//! A view of the node in which Slurm's sockets, state and cgroups cannot be changed.

use std::io;
use std::path::{Path, PathBuf};

use gpu_mode_job::files;
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use crate::slurmd::conf::read_text;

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

/// A row of /proc's mountinfo.
struct Mount {
    point: PathBuf,
    /// The flags that a container may not drop, and that a remount must therefore repeat.
    flags: MsFlags,
    kind: String,
}

impl Mount {
    fn parse(row: &str) -> Option<Mount> {
        let (own_fields, file_system) = row.split_once(" - ")?;
        let mut fields = own_fields.split(' ').skip(4);
        let point = PathBuf::from(fields.next()?.replace("\\040", " "));
        let options: Vec<&str> = fields.next()?.split(',').collect();
        let mut flags = MsFlags::empty();
        flags.set(MsFlags::MS_NOSUID, options.contains(&"nosuid"));
        flags.set(MsFlags::MS_NODEV, options.contains(&"nodev"));
        flags.set(MsFlags::MS_NOEXEC, options.contains(&"noexec"));
        Some(Mount {
            point,
            flags,
            kind: file_system.split(' ').next()?.to_owned(),
        })
    }

    fn is_protected(&self) -> bool {
        let overlaps =
            |top: &&str| self.point.starts_with(top) || Path::new(top).starts_with(&self.point);
        let is_local = LOCAL_KINDS.contains(&self.kind.as_str());
        self.point == Path::new("/") || (is_local && PROTECTED.iter().any(overlaps))
    }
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
    let table = read_text(Path::new("/proc/thread-self/mountinfo"))?;
    let mut result = Ok(());
    for protected in table
        .lines()
        .filter_map(Mount::parse)
        .filter(Mount::is_protected)
    {
        let flags = protected.flags | MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
        match mount(NONE, &protected.point, NONE, flags, NONE) {
            // Nothing can be written to a mount that another covers, or that has gone.
            Ok(()) | Err(Errno::EINVAL | Errno::ENOENT) => {}
            Err(errno) => result = Err(files::at(&protected.point)(errno.into())),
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
