//! Slurm's commands, and waiting for a controller that is away.

use std::io;
use std::path::Path;
use std::time::Duration;

use gpu_mode_job::cause::Cause;
use gpu_mode_job::files;
use gpu_mode_job::text::printable;
use gpu_mode_job::verdict::Facts;

/// How often something is tried while the controller is up.
const ATTEMPTS: u32 = 3;
const BETWEEN_ATTEMPTS: Duration = Duration::from_secs(1);

/// How Slurm's commands say that no controller has answered, as opposed to one that has said no.
const NO_ANSWER: [&str; 6] = [
    "Unable to contact slurm controller",
    "Communication connection failure",
    "Connection re",
    "Socket timed out",
    "Zero Bytes were transmitted",
    "in standby mode",
];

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
    pub const NO_WAITING: TimeLimits = TimeLimits {
        waiting: Duration::ZERO,
        total: Duration::from_secs(3600),
    };

    /// For a question that a hook can do without, if it has to.
    pub const THROUGH_A_RESTART: TimeLimits = TimeLimits {
        waiting: Duration::from_secs(15),
        total: Duration::from_secs(60),
    };
}

/// What a command printed, and how it ended.
pub struct Finished {
    pub succeeded: bool,
    pub output: String,
}

impl Finished {
    /// A failure is told by the last line.
    pub fn into_output(self) -> io::Result<String> {
        if self.succeeded {
            return Ok(self.output);
        }
        let last_line = self.output.lines().last().unwrap_or("failed");
        let is_unanswered = NO_ANSWER.iter().any(|text| self.output.contains(text));
        let kind = if is_unanswered {
            io::ErrorKind::NotConnected
        } else {
            io::ErrorKind::Other
        };
        Err(io::Error::new(kind, format!("{:.200}", last_line.trim())))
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
    let output = slurm.run(program, words)?.into_output();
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
pub fn persist<T>(slurm: &dyn Commands, attempt: &dyn Fn() -> io::Result<T>) -> io::Result<T> {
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
pub fn drain(slurm: &dyn Commands, node: &str, cause: Cause, text: &str) -> io::Result<()> {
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
    let reason = printable(&format!("Reason=gpu-mode: {}: {text}", cause.name()));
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
