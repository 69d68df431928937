//! Starts a job's MPS daemon as the job's user, in a folder of theirs.

use std::ffi::CString;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::UNIX_EPOCH;

use gpu_mode_job::{files, mps, wait};
use nix::fcntl::{AT_FDCWD, OFlag, RenameFlags, renameat2};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{self, Gid, Pid, Uid};

use super::{program, record};

/// How much of a failed daemon's output is read for its last line.
const WORDS_LIMIT: u64 = 4096;
const RENAMES_LIMIT: usize = 100;

#[derive(clap::Args)]
pub struct JobsDaemon {
    pub(crate) job_id: u32,
    pub(super) uid: u32,
    pub(super) gid: u32,
    pub(super) user: String,
    /// UUIDs, with commas.
    pub(super) gpus: String,
}

fn last_line(mut log: File, start: u64) -> io::Result<Option<String>> {
    let mut bytes = Vec::new();
    log.seek(SeekFrom::Start(start))?;
    log.take(WORDS_LIMIT).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    Ok(text.trim().lines().last().map(str::to_owned))
}

/// Another user may have taken the name, and may do so again and again. What is theirs gets the draft's.
fn take_name(draft: &str, name: &str) -> io::Result<()> {
    let ways = [RenameFlags::RENAME_NOREPLACE, RenameFlags::RENAME_EXCHANGE];
    let mut tries = ways.into_iter().cycle().take(RENAMES_LIMIT);
    if tries.any(|way| renameat2(AT_FDCWD, draft, AT_FDCWD, name, way).is_ok()) {
        return Ok(());
    }
    Err(io::Error::last_os_error())
}

impl JobsDaemon {
    /// This program once more, with one of its hidden commands for this daemon.
    pub(super) fn own_command(&self, name: &str) -> Command {
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("gpu-mode")
            .args([name, "--"])
            .args([self.job_id, self.uid, self.gid].map(|number| number.to_string()))
            .args([&self.user, &self.gpus])
            .env_clear()
            .current_dir("/");
        command
    }

    /// The user can put links in their folder, so files there are touched with only their rights.
    fn as_user<T>(&self, work: impl FnOnce() -> T) -> T {
        let own_gid = unistd::setfsgid(Gid::from_raw(self.gid));
        let own_uid = unistd::setfsuid(Uid::from_raw(self.uid));
        let result = work();
        unistd::setfsuid(own_uid);
        unistd::setfsgid(own_gid);
        result
    }

    pub(super) fn is_listening(&self) -> bool {
        let folder = mps::folder(self.job_id);
        mps::is_users(&folder, self.uid)
            && self.as_user(|| mps::is_listening(&mps::pipe_folder(&folder)))
    }

    fn make_folder(&self) -> io::Result<()> {
        let folder = mps::folder(self.job_id);
        if mps::is_users(&folder, self.uid) {
            return Ok(());
        }
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        let draft = format!("{folder}.{}", now.as_nanos());
        // A job that release 0.2.0 started has its daemon in another folder already.
        let link = record::link(self.job_id);
        let made = if link.symlink_metadata().is_ok_and(|it| it.is_dir()) {
            self.as_user(|| symlink(&link, &draft))
        } else {
            self.as_user(|| DirBuilder::new().mode(0o700).create(&draft))
        };
        made.and_then(|()| take_name(&draft, &folder))
            .map_err(files::at(Path::new(&folder)))
    }

    fn open_log(&self) -> io::Result<File> {
        let folder = mps::log_folder(&mps::folder(self.job_id));
        let path = Path::new(&folder).join("control.log");
        let mut options = OpenOptions::new();
        options.read(true).append(true).create(true);
        // A named pipe in the log's place must not make this wait.
        options.custom_flags((OFlag::O_NONBLOCK | OFlag::O_NOCTTY).bits());
        self.as_user(|| fs::create_dir_all(&folder).and_then(|()| options.open(&path)))
            .map_err(files::at(&path))
    }

    /// Returns the new daemon once it listens, or `None` if another does. An error has the daemon's
    /// own last words.
    pub(super) fn start(&self) -> io::Result<Option<Pid>> {
        self.make_folder()?;
        if self.is_listening() {
            return Ok(None);
        }
        let mut log = self.open_log()?;
        let start_of_words = log.seek(SeekFrom::End(0))?;
        let mut command = self.own_command("become-mps-daemon");
        command.stdout(log.try_clone()?).stderr(log.try_clone()?);
        let mut child = command.stdin(Stdio::null()).spawn()?;
        let mut end = None;
        wait::until(program::START_LIMIT, wait::SHORT_PAUSE, || {
            end = child.try_wait().ok().flatten();
            end.is_some() || self.is_listening()
        });
        if self.is_listening() {
            return Ok(end.is_none().then(|| Pid::from_raw(child.id() as i32)));
        }
        let _ = child.kill();
        Err(match (last_line(log, start_of_words)?, end) {
            (Some(words), _) => io::Error::other(words),
            (None, Some(status)) => io::Error::other(status.to_string()),
            (None, None) => ErrorKind::TimedOut.into(),
        })
    }

    /// `become-mps-daemon`, which returns only if it fails.
    pub fn become_daemon(&self) -> io::Result<()> {
        // slurmstepd, and so the keeper, is spared by the out-of-memory killer.
        fs::write("/proc/self/oom_score_adj", "0")?;
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        unistd::initgroups(&CString::new(self.user.as_str())?, gid)?;
        unistd::setgid(gid)?;
        unistd::setuid(uid)?;
        // A change of user clears this, so it comes last.
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        Err(program::daemon(&mps::folder(self.job_id), &self.gpus).exec())
    }
}
