//! Small things that several modules need.

use std::path::{Path, PathBuf};
use std::process::Child;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gpu_mode_job::wait;

/// Locks a mutex even after a panic in another request, which must not stop later restores.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Reaps the child if it ends in time. A process that is stuck in the driver never does.
pub fn exits_within(child: &mut Child, limit: Duration) -> bool {
    wait::until(limit, wait::SHORT_PAUSE, || {
        !matches!(child.try_wait(), Ok(None))
    })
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
