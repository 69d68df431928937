//! Slurm's commands, and waiting for a controller that is away.

use std::io;
use std::path::Path;
use std::time::Duration;

use gpu_mode_common::files;
use gpu_mode_common::text::printable;

/// How often something is tried while the controller is up.
const ATTEMPTS: u32 = 3;
const BETWEEN_ATTEMPTS: Duration = Duration::from_secs(1);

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
        Err(io::Error::other(format!("{:.200}", last_line.trim())))
    }
}

pub trait Commands {
    /// Runs `squeue`, `sinfo`, `scontrol` or `scancel`, with no shell and under a deadline.
    fn run(&self, program: &str, words: &[&str]) -> io::Result<Finished>;
    /// Sleeps, or fails if the caller's time for waiting is used up.
    fn pause(&self, length: Duration) -> io::Result<()>;
}

/// What a command printed, if it succeeded.
pub fn output(slurm: &dyn Commands, program: &str, words: &[&str]) -> io::Result<String> {
    let output = slurm.run(program, words)?.into_output();
    output.map_err(files::at(Path::new(program)))
}

/// A backup that is up may not have taken over yet, so any controller that is down counts.
fn controller_is_away(slurm: &dyn Commands) -> bool {
    match slurm.run("scontrol", &["ping"]) {
        Ok(finished) => finished.output.contains("is DOWN"),
        Err(error) => error.kind() == io::ErrorKind::TimedOut,
    }
}

/// Repeats an attempt that fails: a few times, or for as long as the controller is away and there
/// is time.
pub(crate) fn persist<T>(
    slurm: &dyn Commands,
    attempt: &dyn Fn() -> io::Result<T>,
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
        let is_away = controller_is_away(slurm);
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
pub fn drain(slurm: &dyn Commands, node: &str, reason: &str) -> io::Result<()> {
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
    let reason = printable(&format!("Reason=gpu-mode: {reason}"));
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
