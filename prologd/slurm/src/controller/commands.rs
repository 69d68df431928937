//! Slurm's commands, and waiting for a controller that is away.

use std::io;
use std::path::Path;
use std::time::Duration;

use gpu_mode_job::child::Finished;
use gpu_mode_job::files;
use gpu_mode_job::text::printable;
use gpu_mode_job::verdict::Facts;

use crate::program::successful;

/// How often something is tried while the controller is up.
const ATTEMPTS: u32 = 3;
const BETWEEN_ATTEMPTS: Duration = Duration::from_secs(1);

/// How long a caller can spend on the controller.
#[derive(Clone, Copy, Debug)]
pub struct TimeLimits {
    /// After this, it no longer waits for a controller that is away.
    pub waiting: Duration,
    /// After this, even a command that is running is given up.
    pub total: Duration,
}

impl TimeLimits {
    /// For a caller that tries each command once.
    pub const NO_WAITING: TimeLimits = TimeLimits::of_seconds(0, 3600);
    /// For a question that a hook can do without, if it has to.
    pub const THROUGH_A_RESTART: TimeLimits = TimeLimits::of_seconds(15, 60);
    /// The plugin gives a step's helper 45 seconds in all.
    pub const IN_A_STEP: TimeLimits = TimeLimits::of_seconds(10, 30);

    pub const fn of_seconds(waiting: u64, total: u64) -> TimeLimits {
        TimeLimits {
            waiting: Duration::from_secs(waiting),
            total: Duration::from_secs(total),
        }
    }
}

pub trait Commands {
    /// Runs `squeue`, `sinfo`, `scontrol` or `scancel`, with no shell and under a deadline.
    fn run(&self, program: &str, words: &[&str]) -> io::Result<Finished>;
    /// Runs `srun` in the same way, but as a job's user, since nobody else may start its steps.
    fn run_as(&self, job: &Facts, program: &str, words: &[&str]) -> io::Result<Finished>;

    /// Sleeps, or fails if the caller's time for waiting is used up.
    fn pause(&self, length: Duration) -> io::Result<()>;
}

/// What a command printed, if it succeeded.
pub fn output(slurm: &dyn Commands, program: &str, words: &[&str]) -> io::Result<String> {
    let output = successful(slurm.run(program, words)?);
    output.map_err(files::at(Path::new(program)))
}

pub fn is_controller_away(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::NotConnected | io::ErrorKind::TimedOut
    )
}

/// Repeats an attempt that fails: a few times, or for as long as the controller is away and there
/// is time.
pub fn persist<T>(
    slurm: &dyn Commands,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let mut attempts_left = ATTEMPTS;
    loop {
        let error = match attempt() {
            Ok(result) => return Ok(result),
            Err(error) => error,
        };
        let paused = slurm.pause(BETWEEN_ATTEMPTS);
        if paused.is_err() {
            return Err(error);
        }
        let is_away = is_controller_away(&error);
        attempts_left = if is_away { ATTEMPTS } else { attempts_left - 1 };
        if attempts_left == 0 {
            return Err(error);
        }
    }
}

/// The states of `sinfo` in which a node is out of service for a reason. One that was just resumed
/// still shows its last.
const OUT_OF_SERVICE: [&str; 4] = ["drain", "drng", "down", "fail"];

/// Drains a node with our reason, unless it is out of service already. Slurm's own "Prolog error"
/// then leaves ours in place.
pub fn drain(slurm: &dyn Commands, node: &str, cause: &str, text: &str) -> io::Result<()> {
    let nodes = format!("--nodes={node}");
    let rows = output(
        slurm,
        "sinfo",
        &["--noheader", "--all", "--Node", "--format=state %t", &nodes],
    )?;
    let mut states = rows.lines().filter_map(|row| row.strip_prefix("state "));
    if states.any(|state| OUT_OF_SERVICE.iter().any(|name| state.starts_with(name))) {
        return Ok(());
    }
    // The cause comes first, since `sinfo -R` shows only 20 characters.
    let reason = printable(&format!("Reason=gpu-mode: {cause}: {text}"));
    output(
        slurm,
        "scontrol",
        &[
            "update",
            &format!("NodeName={node}"),
            "State=DRAIN",
            &reason,
        ],
    )
    .map(drop)
}
