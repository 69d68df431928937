//! A job as a node knows it: its modes, its verdict and its steps. The plugin shares this with the
//! programs, and is loaded into all of Slurm's, so here it depends on nothing but libc.

pub mod child;
pub mod device_check;
pub mod exit;
pub mod files;
pub mod jobs;
pub mod lock;
pub mod mode;
pub mod mps;
pub mod plugin_args;
pub mod step;
pub mod text;
pub mod verdict;
pub mod wait;

/// Holds the sockets, the ledger and the verdicts. Like a compute mode, it lasts until the next
/// boot.
pub const RUN_DIR: &str = "/run/gpu-mode";

/// What the helper learned of slurmd when it started, in [`RUN_DIR`].
pub const NODE_FILE: &str = "node.json";

/// Goes with a job in the place of a mode that `disabled=yes` has dropped. The job-submit module
/// then knows that the option was read.
pub const DISABLED_CONTROL_NAME: &str = "GPU_MODE_DISABLED";
/// The mode in force, for tasks to read.
pub const IN_FORCE_VARIABLE: &str = "SLURM_JOB_GPU_MODE";

/// The name under which the job's mode travels in Slurm's job control environment.
pub const JOB_CONTROL_NAME: &str = "GPU_MODE";

/// A variable of this process, which need not be UTF-8. An empty one counts as absent.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}
