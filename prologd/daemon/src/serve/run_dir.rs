//! Makes `/run/gpu-mode`, and notices when something is removed from it. That costs an idle node no
//! wake-up.

use std::io;
use std::path::Path;

use gpu_mode_core::protocol::{CONTROL_SOCKET, STATUS_SOCKET};
use gpu_mode_core::util::run_path;
use gpu_mode_job::{RUN_DIR, files};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use crate::nvml::child::BUSY_DIR;
use crate::serve::sockets::LOCK_FILE;

pub fn make() -> io::Result<()> {
    files::ensure_dir(Path::new(RUN_DIR), 0o755)?;
    files::ensure_dir(&run_path(BUSY_DIR), 0o700)
}

/// `None` on a node that has no inotify instance to spare, where the daemon works all the same.
pub fn watch_for_removals() -> Option<Inotify> {
    let watcher = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok()?;
    watcher
        .add_watch(
            RUN_DIR,
            AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVE_SELF,
        )
        .ok()?;
    Some(watcher)
}

pub fn is_whole() -> bool {
    let needed = [CONTROL_SOCKET, STATUS_SOCKET, LOCK_FILE, BUSY_DIR, "jobs"];
    needed.iter().all(|name| run_path(name).exists())
}
