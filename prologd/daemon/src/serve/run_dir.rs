//! Makes `/run/gpu-mode`, and notices when something is removed from it. That costs an idle node no
//! wake-up.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use gpu_mode_core::protocol::{CONTROL_SOCKET, STATUS_SOCKET};
use gpu_mode_core::util::run_path;
use gpu_mode_job::{RUN_DIR, files};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use crate::nvml::child::BUSY_DIR;
use crate::serve::sockets::LOCK_FILE;

pub struct RunDir {
    /// `None` on a node that has no inotify instance to spare, where the daemon works all the same.
    watcher: Option<Inotify>,
}

impl RunDir {
    pub fn open() -> io::Result<RunDir> {
        let run_dir = RunDir {
            watcher: Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok(),
        };
        run_dir.make()?;
        Ok(run_dir)
    }

    pub fn make(&self) -> io::Result<()> {
        files::ensure_dir(Path::new(RUN_DIR), 0o755)?;
        if let Some(watcher) = &self.watcher {
            let removals = AddWatchFlags::IN_DELETE
                | AddWatchFlags::IN_DELETE_SELF
                | AddWatchFlags::IN_MOVE_SELF;
            let _ = watcher.add_watch(RUN_DIR, removals);
        }
        files::ensure_dir(&run_path(BUSY_DIR), 0o700)
    }

    /// Is readable when something has been removed.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.watcher.as_ref().map(Inotify::as_fd)
    }

    /// Whether anything has been removed since the last call.
    pub fn take_removals(&self) -> bool {
        self.watcher
            .as_ref()
            .is_some_and(|watcher| watcher.read_events().is_ok())
    }

    pub fn is_whole(&self) -> bool {
        let needed = [CONTROL_SOCKET, STATUS_SOCKET, LOCK_FILE, BUSY_DIR, "jobs"];
        needed.iter().all(|name| run_path(name).exists())
    }
}
