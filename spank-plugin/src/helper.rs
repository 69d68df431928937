//! Runs `gpu-mode`, with a cleared environment and a deadline.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use gpu_mode_common::EXIT_NODE_FAULT;
use gpu_mode_common::plugin_args::Args;

use crate::host;

/// A backstop only: the helper has deadlines of its own, which follow from the daemon's configuration.
pub const JOB_LIMIT: Duration = Duration::from_secs(2 * 3600);
const OUTPUT_LIMIT: usize = 2048;

/// How the helper ended.
pub enum Ending {
    /// It did its work. What it printed, if anything, is a cause that it could not put in the verdict.
    Done(String),
    NodeFault(String),
    /// It is missing, crashed or hung, which is our failure and never the node's.
    Broken(String),
}

pub fn command(args: &Args, subcommand: &str) -> Command {
    let mut command = Command::new(&args.helper);
    command.arg(subcommand).env_clear().stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    command
}

/// Runs the helper, and once more if a signal ended it: every hook is idempotent.
pub fn run(command: &mut Command, limit: Duration) -> Ending {
    let deadline = Instant::now() + limit;
    let result = match run_once(command, deadline) {
        Ok((None, _)) => run_once(command, deadline),
        other => other,
    };
    let fault = match result {
        Ok((Some(0), output)) => return Ending::Done(output),
        Ok((Some(code), output)) if code == i32::from(EXIT_NODE_FAULT) => return Ending::NodeFault(output),
        Ok((Some(code), _)) => format!("exited with {code}"),
        Ok((None, _)) => "was killed".to_owned(),
        Err(error) => format!("cannot run: {error}"),
    };
    Ending::Broken(format!("the helper {} {fault}; tell your admin", command.get_program().display()))
}

fn run_once(command: &mut Command, deadline: Instant) -> io::Result<(Option<i32>, String)> {
    let mut child = command.spawn()?;
    let mut pipe = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let (mut output, mut chunk) = (Vec::new(), [0; 512]);
    loop {
        let Some(left) = deadline.checked_duration_since(Instant::now()) else {
            let _ = child.kill();
            return Err(io::ErrorKind::TimedOut.into());
        };
        if host::wait_readable(pipe.as_fd(), left) {
            match pipe.read(&mut chunk) {
                Ok(0) | Err(_) => break,
                Ok(count) if output.len() < OUTPUT_LIMIT => output.extend(chunk.iter().take(count)),
                Ok(_) => {}
            }
        }
    }
    Ok((child.wait()?.code(), String::from_utf8_lossy(&output).trim().to_owned()))
}
