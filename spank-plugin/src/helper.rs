//! Runs `gpu-mode`, with a cleared environment and a deadline.

use std::ffi::CString;
use std::io;
use std::time::{Duration, Instant};

use gpu_mode_common::EXIT_NODE_FAULT;
use gpu_mode_common::plugin_args::Args;
use gpu_mode_common::verdict::{PROLOG_VARIABLES, variable};

use crate::host::child::Child;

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

/// Runs a hook with the part of Slurm's environment that it needs.
pub fn run_hook(args: &Args, words: &[&str], limit: Duration) -> Ending {
    let passed = PROLOG_VARIABLES
        .iter()
        .filter_map(|name| Some(format!("{name}={}", variable(name)?)));
    run(args, words, &passed.collect::<Vec<_>>(), limit)
}

pub fn run(args: &Args, words: &[&str], environment: &[String], limit: Duration) -> Ending {
    run_program(&[&[&*args.helper], words].concat(), environment, limit)
}

/// Runs a program, and once more if a signal ended it: all that the helper does is idempotent.
pub fn run_program(words: &[&str], environment: &[String], limit: Duration) -> Ending {
    let program = words.first().copied().unwrap_or_default();
    let c_string = |text: &str| CString::new(text).unwrap_or_default();
    let words: Vec<CString> = words.iter().map(|word| c_string(word)).collect();
    let environment: &Vec<CString> = &environment.iter().map(|entry| c_string(entry)).collect();
    let deadline = Instant::now() + limit;
    let result = match run_once(&words, environment, deadline) {
        Ok((None, _)) => run_once(&words, environment, deadline),
        other => other,
    };
    let fault = match result {
        Ok((Some(0), output)) => return Ending::Done(output),
        Ok((Some(code), output)) if code == i32::from(EXIT_NODE_FAULT) => {
            return Ending::NodeFault(output);
        }
        Ok((Some(code), _)) => format!("exited with {code}"),
        Ok((None, _)) => "was killed".to_owned(),
        Err(error) => format!("cannot run: {error}"),
    };
    Ending::Broken(format!("the helper {program} {fault}; tell your admin"))
}

fn run_once(
    words: &[CString],
    environment: &[CString],
    deadline: Instant,
) -> io::Result<(Option<i32>, String)> {
    let mut child = Child::spawn(words, environment)?;
    let (mut output, mut chunk) = (Vec::new(), [0; 512]);
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        match child.read(&mut chunk, left) {
            Some(0) => {
                return Ok((
                    child.wait()?,
                    String::from_utf8_lossy(output.trim_ascii()).into_owned(),
                ));
            }
            Some(count) if output.len() < OUTPUT_LIMIT => output.extend(chunk.iter().take(count)),
            _ => {}
        }
    }
    child.kill();
    Err(io::ErrorKind::TimedOut.into())
}
