//! Root's files about a job's MPS daemon: the record of its run and cgroups, the keeper's socket, and
//! a link to the daemon's folder. The job's user owns the link, by which their logins find the job.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpu_mode_job::lock::{self, LockKind};
use gpu_mode_job::verdict::Facts;
use gpu_mode_job::{files, mps};
use nix::mount::{self, MntFlags};

const RECORD_SUFFIX: &str = ".lock";
/// Longer than another helper takes to clear an earlier run away.
const LOCK_LIMIT: Duration = Duration::from_secs(20);

fn path(job_id: u32, suffix: &str) -> PathBuf {
    Path::new(mps::RECORDS).join(format!("{job_id}{suffix}"))
}

/// For a job that release 0.2.0 started, this is the folder itself, with a file system of its own.
pub fn link(job_id: u32) -> PathBuf {
    path(job_id, "")
}

pub fn socket(job_id: u32) -> PathBuf {
    path(job_id, ".socket")
}

pub fn job_ids() -> Vec<u32> {
    let entries = fs::read_dir(mps::RECORDS).into_iter().flatten().flatten();
    entries
        .map(|entry| entry.file_name())
        .filter_map(|name| name.to_str()?.strip_suffix(RECORD_SUFFIX)?.parse().ok())
        .collect()
}

pub fn make_link(job: &Facts) -> io::Result<()> {
    let link = link(job.job_id);
    match symlink(mps::folder(job.job_id), &link) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => lchown(&link, Some(job.uid), None),
    }
    .map_err(files::at(&link))
}

pub fn remove_link(job_id: u32) -> io::Result<()> {
    let link = link(job_id);
    match link.symlink_metadata() {
        Ok(found) if found.is_dir() => {
            let _ = mount::umount2(&link, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW);
            fs::remove_dir(&link)
        }
        Ok(_) => fs::remove_file(&link),
        Err(_) => Ok(()),
    }
    .map_err(files::at(&link))
}

pub struct DaemonFile {
    pub run: u64,
    /// Where the job's daemons have been.
    pub cgroups: Vec<PathBuf>,
}

impl DaemonFile {
    pub fn of(job_id: u32) -> Option<DaemonFile> {
        let bytes = files::read_trusted(&path(job_id, RECORD_SUFFIX)).ok()??;
        DaemonFile::parse(&String::from_utf8(bytes).ok()?)
    }

    pub fn parse(text: &str) -> Option<DaemonFile> {
        let mut lines = text.lines();
        Some(DaemonFile {
            run: lines.next()?.parse().ok()?,
            cgroups: lines.map(PathBuf::from).collect(),
        })
    }
}

/// The record, open for adding lines. One helper at a time has it.
pub struct LockedFile(File);

impl LockedFile {
    pub fn take(job_id: u32) -> io::Result<LockedFile> {
        files::ensure_dir(Path::new(mps::RECORDS), 0o755)?;
        let record = path(job_id, RECORD_SUFFIX);
        lock::take_path(&record, LockKind::Exclusive, LOCK_LIMIT).map(LockedFile)
    }

    pub fn begin(&mut self, run: u64) -> io::Result<()> {
        self.0.set_len(0)?;
        self.0.write_all(format!("{run}\n").as_bytes())
    }

    pub fn add(&mut self, cgroup: &Path) -> io::Result<()> {
        self.0
            .write_all(format!("{}\n", cgroup.display()).as_bytes())
    }
}

pub fn remove(job_id: u32) -> io::Result<()> {
    fs::remove_file(path(job_id, RECORD_SUFFIX))
}
