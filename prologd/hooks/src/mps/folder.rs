//! A job's folder, and root's own file beside it.
//!
//! The folder is a small tmpfs that only the job's user can enter. So they cannot fill `/run`, and
//! one unmount removes whatever they have put there.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpu_mode_job::files;
use gpu_mode_job::lock::{self, Attempt, LockKind};
use gpu_mode_job::mps::FOLDERS;
use nix::mount::{self, MntFlags, MsFlags};

use super::extern_step::{mounts, read_mountinfo};

const LIMITS: &str = "size=16m,nr_inodes=1024";
const RECORD_SUFFIX: &str = ".lock";
/// Longer than another helper can take with the daemon.
const TURN_LIMIT: Duration = Duration::from_secs(90);
const TURN_RETRY: Duration = Duration::from_millis(2);
/// The user can put mounts of their own on top of ours, with FUSE.
const MOUNTS_LIMIT: usize = 1000;

pub fn of(job_id: u32) -> PathBuf {
    Path::new(FOLDERS).join(job_id.to_string())
}

fn record_path(job_id: u32) -> PathBuf {
    Path::new(FOLDERS).join(format!("{job_id}{RECORD_SUFFIX}"))
}

/// The jobs that have had a daemon here, and have not been cleared away.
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
    let mountinfo = read_mountinfo()?;
    if mounts(&mountinfo).any(|mount| mount.point == path) {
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

pub struct Record {
    pub run: u64,
    /// Where the daemon's processes are.
    pub cgroup: PathBuf,
    /// The last step for which the daemon has answered.
    pub served_step: Option<u32>,
}

impl Record {
    pub fn of(job_id: u32) -> Option<Record> {
        let text = String::from_utf8(files::read_trusted(&record_path(job_id)).ok()??).ok()?;
        let mut lines = text.lines();
        Some(Record {
            run: lines.next()?.parse().ok()?,
            cgroup: lines.next()?.into(),
            served_step: lines.next()?.parse().ok(),
        })
    }
}

/// The lock on a job's record, which lets one helper at a time see to its daemon.
pub struct Turn {
    job_id: u32,
    file: File,
}

impl Turn {
    pub fn take(job_id: u32) -> io::Result<Turn> {
        files::ensure_dir(Path::new(FOLDERS), 0o755)?;
        let file = files::lock_file(&record_path(job_id))?;
        let deadline = Instant::now() + TURN_LIMIT;
        loop {
            let attempt = lock::try_lock(&file, LockKind::Exclusive)?;
            if attempt == Attempt::Taken {
                return Ok(Turn { job_id, file });
            }
            if Instant::now() >= deadline {
                return Err(io::Error::other(
                    "another step of the job is still waiting for it",
                ));
            }
            std::thread::sleep(TURN_RETRY);
        }
    }

    pub fn record(&self) -> Option<Record> {
        Record::of(self.job_id)
    }

    pub fn store(&mut self, record: &Record) -> io::Result<()> {
        let step = record
            .served_step
            .map_or("-".to_owned(), |id| id.to_string());
        self.file.set_len(0)?;
        self.file
            .write_all(format!("{}\n{}\n{step}\n", record.run, record.cgroup.display()).as_bytes())
    }
}
