//! A job's folder, and root's own file beside it.
//!
//! The folder is a small tmpfs that only the job's user can enter. So they cannot fill `/run`, and
//! one unmount removes whatever they have put there.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpu_mode_job::files;
use gpu_mode_job::lock::{self, LockKind};
use gpu_mode_job::mps::FOLDERS;
use gpu_mode_slurm::mounts::mounts;
use nix::mount::{self, MntFlags, MsFlags};

const LIMITS: &str = "size=16m,nr_inodes=1024";
const RECORD_SUFFIX: &str = ".lock";
/// Longer than another helper takes with a daemon that does not answer.
const LOCK_LIMIT: Duration = Duration::from_secs(35);

/// The user can put mounts of their own on top of ours, with FUSE.
const MOUNTS_LIMIT: usize = 1000;

pub fn of(job_id: u32) -> PathBuf {
    Path::new(FOLDERS).join(job_id.to_string())
}

fn record_path(job_id: u32) -> PathBuf {
    Path::new(FOLDERS).join(format!("{job_id}{RECORD_SUFFIX}"))
}

pub fn job_ids() -> Vec<u32> {
    let names = fs::read_dir(FOLDERS)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name());
    names
        .filter_map(|name| name.to_str()?.strip_suffix(RECORD_SUFFIX)?.parse().ok())
        .collect()
}

/// In this process's mount namespace, unless it is there already.
pub fn mount(job_id: u32, uid: u32, gid: u32) -> io::Result<()> {
    let path = of(job_id);
    if mounts()?.iter().any(|mount| mount.mount_point == path) {
        return Ok(());
    }
    files::ensure_dir(&path, 0o700)?;
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    let options = format!("{LIMITS},mode=700,uid={uid},gid={gid}");
    let mounted = mount::mount(
        Some("gpu-mode-mps"),
        &path,
        Some("tmpfs"),
        flags,
        Some(options.as_str()),
    );
    mounted.map_err(|errno| files::at(&path)(errno.into()))
}

/// It does not wait for processes that still use the folder. Removing the empty one beneath
/// detaches it in every other mount namespace.
pub fn unmount(job_id: u32) {
    let flags = MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW;
    let _ = (0..MOUNTS_LIMIT).try_for_each(|_| mount::umount2(&of(job_id), flags));
    let _ = fs::remove_dir(of(job_id));
}

/// The record stays for as long as the folder does, so that this is tried again.
pub fn remove(job_id: u32) -> io::Result<()> {
    unmount(job_id);
    let path = of(job_id);
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => fs::remove_file(record_path(job_id)),
        _ => Err(io::Error::other(format!(
            "{} cannot be removed",
            path.display()
        ))),
    }
}

/// What root's file says of a job's daemon.
pub struct DaemonFile {
    pub run: u64,
    /// Where the daemon's processes are.
    pub cgroup: PathBuf,
}

impl DaemonFile {
    pub fn of(job_id: u32) -> Option<DaemonFile> {
        DaemonFile::parse(
            &String::from_utf8(files::read_trusted(&record_path(job_id)).ok()??).ok()?,
        )
    }

    pub fn parse(text: &str) -> Option<DaemonFile> {
        let mut lines = text.lines();
        Some(DaemonFile {
            run: lines.next()?.parse().ok()?,
            cgroup: lines.next()?.into(),
        })
    }

    pub fn store(&self, mut locked: &File) -> io::Result<()> {
        locked.set_len(0)?;
        locked.write_all(format!("{}\n{}\n", self.run, self.cgroup.display()).as_bytes())
    }
}

/// Locks root's file, so that one helper at a time sees to the job's daemon.
pub fn lock(job_id: u32) -> io::Result<File> {
    files::ensure_dir(Path::new(FOLDERS), 0o755)?;
    lock::take_path(&record_path(job_id), LockKind::Exclusive, LOCK_LIMIT).map_err(|error| {
        match error.kind() {
            lock::BUSY => io::Error::other("another step of the job is still waiting for it"),
            _ => error,
        }
    })
}
