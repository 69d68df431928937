//! The MPS processes in a job's extern step. A user can give any process of theirs such a name, and
//! gains only that it gets our signals.

use std::fs;
use std::path::Path;
use std::time::Duration;

use gpu_mode_job::wait;
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

use super::program::SERVER;

/// The kernel keeps 15 characters of a name, which the daemon and its server share.
const NAME: &[u8] = b"nvidia-cuda-mps\n";
const KILL_LIMIT: Duration = Duration::from_secs(2);
const KILL_RETRY: Duration = Duration::from_millis(5);

pub struct Processes(Vec<Pid>);

impl Processes {
    pub fn in_cgroup(cgroup: &Path) -> Processes {
        let listed = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
        // A process of another PID namespace is listed as 0, which `kill` takes for our own group.
        let ids = listed
            .lines()
            .filter_map(|line| line.parse().ok())
            .filter(|id| *id > 0);
        let is_mps = |id: &i32| fs::read(format!("/proc/{id}/comm")).is_ok_and(|name| name == NAME);
        Processes(ids.filter(is_mps).map(Pid::from_raw).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_server(&self) -> bool {
        self.0.iter().any(|id| {
            fs::read_link(format!("/proc/{id}/exe"))
                .is_ok_and(|program| program.to_string_lossy().contains(SERVER))
        })
    }

    pub fn signal(&self, signal: Signal) {
        for id in &self.0 {
            let _ = signal::kill(*id, signal);
        }
    }
}

/// Waits for them only briefly: one may be stuck in the driver.
pub fn kill_all(cgroup: &Path) {
    wait::until(KILL_LIMIT, KILL_RETRY, || {
        let left = Processes::in_cgroup(cgroup);
        left.signal(Signal::SIGKILL);
        left.is_empty()
    });
}
