//! Runs the helper, with a cleared environment and a deadline.

use std::time::Duration;

use gpu_mode_job::plugin_args::{Args, HELPER_PROGRAM};
use gpu_mode_job::verdict::PROLOG_VARIABLES;
use gpu_mode_job::{EXIT_NODE_FAULT, STEP_HOLDS_STAGE};

use crate::{Host, ProgramEnd};

/// A backstop only: the helper has deadlines of its own, which follow from the daemon's
/// configuration.
pub const JOB_LIMIT: Duration = Duration::from_secs(3 * 3600);

pub enum HelperResult {
    /// It did its work. What it printed, if anything, is what it could not put in the verdict.
    Done(String),
    NodeFault(String),
    /// It is missing, crashed or hung, which is our failure and never the node's.
    Broken(String),
}

fn installed_program(host: &dyn Host) -> String {
    format!("{}/{HELPER_PROGRAM}", host.plugin_folder())
}

fn program(host: &dyn Host, args: &Args) -> String {
    args.helper
        .clone()
        .unwrap_or_else(|| installed_program(host))
}

/// The part of Slurm's environment that a hook needs.
fn hooks_environment(host: &dyn Host) -> Vec<String> {
    let entry = |name: &&str| Some(format!("{name}={}", host.variable(name)?));
    PROLOG_VARIABLES.iter().filter_map(entry).collect()
}

/// Runs a command that takes its job from Slurm's environment.
pub fn run_hook(host: &dyn Host, args: &Args, words: &[&str], limit: Duration) -> HelperResult {
    run_with(
        host,
        &program(host, args),
        words,
        &hooks_environment(host),
        limit,
    )
}

/// Runs a command that is given all it needs as arguments.
pub fn run(host: &dyn Host, args: &Args, words: &[&str]) -> HelperResult {
    run_with(host, &program(host, args), words, &[], JOB_LIMIT)
}

/// The same, for a step that holds its stage lock.
pub fn run_in_stage(host: &dyn Host, args: &Args, words: &[&str]) -> HelperResult {
    run_with(
        host,
        &program(host, args),
        words,
        &[format!("{STEP_HOLDS_STAGE}=1")],
        JOB_LIMIT,
    )
}

/// As [`run_hook`], but passes over `helper=`, which may be what has failed.
pub fn run_installed(host: &dyn Host, words: &[&str]) -> HelperResult {
    run_with(
        host,
        &installed_program(host),
        words,
        &hooks_environment(host),
        JOB_LIMIT,
    )
}

/// Runs the helper once more if a signal ended it. It goes on from the verdict, so nothing is done
/// twice.
fn run_with(
    host: &dyn Host,
    program: &str,
    words: &[&str],
    environment: &[String],
    limit: Duration,
) -> HelperResult {
    let words = [&[program], words].concat();
    let deadline = host.now() + limit;
    let mut result = host.run(&words, environment, limit);
    if let Ok(ProgramEnd { code: None, .. }) = result {
        result = host.run(
            &words,
            environment,
            deadline.saturating_duration_since(host.now()),
        );
    }
    let fault = match result {
        Ok(ProgramEnd {
            code: Some(0),
            output,
        }) => return HelperResult::Done(output),
        Ok(ProgramEnd {
            code: Some(code),
            output,
        }) if code == i32::from(EXIT_NODE_FAULT) => return HelperResult::NodeFault(output),
        Ok(ProgramEnd {
            code: Some(code), ..
        }) => format!("exited with {code}"),
        Ok(ProgramEnd { code: None, .. }) => "was killed".to_owned(),
        Err(error) => format!("cannot run: {error}"),
    };
    HelperResult::Broken(format!("the helper {program} {fault}; tell your admin"))
}
