//! Keeps two requests off the same job or GPU, and lets all others run side by side.
//!
//! A request takes its job first and then all its GPUs at once, so two never wait for each other.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use gpu_mode_core::cause::Cause;
use gpu_mode_core::gpu::{GpuId, Uuid};
use gpu_mode_core::problem::Problem;
use gpu_mode_core::util::lock;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Job(u32),
    /// All admins' commands that hold GPUs.
    Admin,
    Gpu(Uuid),
    RootSnapshot,
    Metrics,
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Key::Job(job_id) => write!(f, "job {job_id}"),
            Key::Admin => f.write_str("an admin's command"),
            other => write!(f, "{other:?}"),
        }
    }
}

impl Key {
    pub fn owner(job_id: Option<u32>) -> Key {
        job_id.map_or(Key::Admin, Key::Job)
    }

    pub fn gpus<'a>(gpus: impl IntoIterator<Item = &'a GpuId>) -> Vec<Key> {
        gpus.into_iter()
            .map(|gpu| Key::Gpu(gpu.uuid.clone()))
            .collect()
    }
}

#[derive(Default)]
pub struct Claims {
    taken: Mutex<BTreeSet<Key>>,
    freed: Condvar,
}

/// Frees its keys when it is dropped.
pub struct Claim<'a> {
    claims: &'a Claims,
    keys: Vec<Key>,
}

impl Claims {
    pub fn take(&self, keys: Vec<Key>, limit: Duration) -> Result<Claim<'_>, Problem> {
        let busy = |taken: &mut BTreeSet<Key>| keys.iter().any(|key| taken.contains(key));
        let waited = self
            .freed
            .wait_timeout_while(lock(&self.taken), limit, busy);
        let (mut taken, wait) = waited.unwrap_or_else(PoisonError::into_inner);
        if wait.timed_out() {
            return Err(Problem::new(
                Cause::Internal,
                "an earlier request on the same GPUs is still at work",
            )
            .advise("try again"));
        }
        taken.extend(keys.iter().cloned());
        Ok(Claim { claims: self, keys })
    }

    pub fn is_taken(&self, key: &Key) -> bool {
        lock(&self.taken).contains(key)
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        lock(&self.claims.taken).retain(|key| !self.keys.contains(key));
        self.claims.freed.notify_all();
    }
}
