//! Small things that several modules need.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Child;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gpu_mode_job::files;
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};

/// Takes a lock file until the result is dropped. `None` if another process has it.
pub fn try_lock_file(path: &Path) -> io::Result<Option<Flock<File>>> {
    match Flock::lock(files::lock_file(path)?, FlockArg::LockExclusiveNonblock) {
        Ok(lock) => Ok(Some(lock)),
        Err((_, Errno::EWOULDBLOCK)) => Ok(None),
        Err((_, errno)) => Err(files::at(path)(errno.into())),
    }
}

/// Locks a mutex even after a panic in another request, which must not stop later restores.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Reaps the child if it ends in time. A process that is stuck in the driver never does.
pub fn exits_within(child: &mut Child, limit: Duration) -> bool {
    let (start, mut pause) = (Instant::now(), Duration::from_micros(20));
    while matches!(child.try_wait(), Ok(None)) {
        if start.elapsed() > limit {
            return false;
        }
        std::thread::sleep(pause);
        pause = (pause * 5 / 4).min(Duration::from_millis(10));
    }
    true
}

pub fn run_path(name: &str) -> PathBuf {
    Path::new(gpu_mode_job::RUN_DIR).join(name)
}

pub fn hostname() -> String {
    nix::unistd::gethostname()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

pub fn short_hostname() -> String {
    hostname().split('.').next().unwrap_or_default().to_owned()
}

pub fn join<T: ToString>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(separator)
}

/// The word that stands for an enum's variant in JSON.
pub fn name_of(variant: &impl serde::Serialize) -> String {
    serde_json::to_string(variant)
        .unwrap_or_default()
        .trim_matches('"')
        .to_owned()
}
