//! What the plugin shares with the helper and the daemon. It is loaded into Slurm's programs, so it
//! depends on nothing but libc.

pub mod cause;
pub mod consequence;
pub mod device_check;
pub mod files;
pub mod jobs;
pub mod lock;
pub mod mode;
pub mod mps;
pub mod plugin_args;
pub mod stopping;
pub mod text;
pub mod verdict;

/// Holds the sockets, the ledger and the verdicts. Like a compute mode, it lasts until the next
/// boot.
pub const RUN_DIR: &str = "/run/gpu-mode";

/// What the helper learned of slurmd when it started, in [`RUN_DIR`].
pub const NODE_FILE: &str = "node.json";

/// Goes with a job in the place of a mode that `disabled=yes` has dropped. The job-submit module
/// then knows that the option was read.
pub const DISABLED_CONTROL_NAME: &str = "GPU_MODE_DISABLED";

/// The name under which the job's mode travels in Slurm's job control environment.
pub const JOB_CONTROL_NAME: &str = "GPU_MODE";

/// Set for the helper of a step that holds its stage lock.
pub const STEP_HOLDS_STAGE: &str = "GPU_MODE_STEP_HOLDS_STAGE";

/// The only exit code of the helper that fails a hook, and so drains the node.
pub const EXIT_NODE_FAULT: u8 = 3;

/// A variable of this process, which need not be UTF-8. An empty one counts as absent.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}
