//! Runs a Slurm program with no shell, a cleared environment, a deadline and a limit on its output.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use gpu_mode_job::files;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::controller::commands::Finished;

const OUTPUT_LIMIT: usize = 16 << 20;

/// Without `slurm_conf`, the program finds its configuration by itself. `library_path` is slurmd's.
pub fn new(program: &Path, slurm_conf: Option<&Path>, library_path: Option<&str>) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .envs(slurm_conf.map(|path| ("SLURM_CONF", path)));
    command.envs(library_path.map(|path| ("LD_LIBRARY_PATH", path)));
    command
}

fn collect(mut pipe: File, limit: Duration) -> io::Result<Vec<u8>> {
    let (deadline, mut output, mut chunk) = (Instant::now() + limit, Vec::new(), [0; 8192]);
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let left = PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX);
        let ready = poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], left)?;
        if ready == 0 {
            return Err(io::Error::new(
                io::ErrorKind::TimedOut,
                format!("no answer in {} s", limit.as_secs()),
            ));
        }
        match pipe.read(&mut chunk)? {
            0 => return Ok(output),
            _ if output.len() > OUTPUT_LIMIT => {
                return Err(io::Error::other("its output is too long"));
            }
            count => output.extend_from_slice(&chunk[..count]),
        }
    }
}

/// Collects both its outputs as one.
pub fn run(mut command: Command, limit: Duration) -> io::Result<Finished> {
    let program = Path::new(command.get_program()).to_owned();
    let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
    let spawned = command
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn();
    drop(command);
    let mut child = spawned.map_err(files::at(&program))?;
    let bytes = collect(reader.into(), limit).map_err(|error| {
        // Not waited for: `slurmd -G` may be stuck in the driver.
        let _ = child.kill();
        files::at(&program)(error)
    })?;
    Ok(Finished {
        succeeded: child.wait()?.success(),
        output: String::from_utf8_lossy(&bytes).into_owned(),
    })
}

/// What the program wrote, if it succeeded.
pub fn output(command: Command, limit: Duration) -> io::Result<String> {
    let program = Path::new(command.get_program()).to_owned();
    run(command, limit)?
        .into_output()
        .map_err(files::at(&program))
}
