//! Runs a Slurm program with no shell, a cleared environment, a deadline and a limit on its output.

use std::io;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use gpu_mode_core::node::Release;
use gpu_mode_job::child::{self, Finished};
use gpu_mode_job::files;
use nix::fcntl::OFlag;

const VERSION_LIMIT: Duration = Duration::from_secs(5);

/// How Slurm's commands say that no controller has answered, as opposed to one that has said no.
const NO_ANSWER: [&str; 6] = [
    "Unable to contact slurm controller",
    "Communication connection failure",
    "Connection re",
    "Socket timed out",
    "Zero Bytes were transmitted",
    "in standby mode",
];

/// Without `slurm_conf`, the program finds its configuration by itself. `library_path` is slurmd's.
pub fn new(program: &Path, slurm_conf: Option<&Path>, library_path: Option<&str>) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .envs(slurm_conf.map(|path| ("SLURM_CONF", path)));
    command.envs(library_path.map(|path| ("LD_LIBRARY_PATH", path)));
    command
}

/// Collects both its outputs as one.
pub fn run(mut command: Command, limit: Duration) -> io::Result<Finished> {
    let program = Path::new(command.get_program()).to_owned();
    let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
    command
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer);
    let spawned = command.spawn();
    // The command holds the pipe's other end, which would keep it open.
    drop(command);
    let finished = spawned.and_then(|child| child::finish(child, reader, limit));
    finished.map_err(files::at(&program))
}

/// What a program printed if it succeeded, and otherwise its last line as an error.
pub fn successful(finished: Finished) -> io::Result<String> {
    if finished.code == Some(0) {
        return Ok(finished.output);
    }
    let last_line = finished.output.lines().last().unwrap_or("failed");
    let kind = if NO_ANSWER.iter().any(|text| finished.output.contains(text)) {
        io::ErrorKind::NotConnected
    } else {
        io::ErrorKind::Other
    };
    Err(io::Error::new(kind, format!("{:.200}", last_line.trim())))
}

pub fn output(command: Command, limit: Duration) -> io::Result<String> {
    let program = Path::new(command.get_program()).to_owned();
    successful(run(command, limit)?).map_err(files::at(&program))
}

fn parse_release(version: &str) -> Option<Release> {
    let mut numbers = version.split('.');
    Some(Release(
        numbers.next()?.parse().ok()?,
        numbers.next()?.parse().ok()?,
    ))
}

/// Asks one of Slurm's programs, with `-V`.
pub fn release_of(mut program: Command) -> io::Result<Release> {
    let name = program.get_program().to_string_lossy().into_owned();
    program.arg("-V");
    let output = output(program, VERSION_LIMIT)?;
    // Warnings about the configuration come first.
    let last_line = output.lines().last().unwrap_or_default();
    let release = last_line.split_whitespace().find_map(parse_release);
    release.ok_or_else(|| io::Error::other(format!("{name} -V is not understood")))
}
