//! Runs the helper, with a cleared environment and a deadline.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use gpu_mode_job::exit::Exit;
use gpu_mode_job::plugin_args::{Args, HELPER_PROGRAM};
use gpu_mode_job::verdict::PROLOG_VARIABLES;

use crate::Host;

/// A backstop only: the helper has deadlines of its own, which follow from the daemon's
/// configuration.
pub const HOOK_LIMIT: Duration = Duration::from_secs(3 * 3600);

/// An error says that the helper is missing, crashed or hung, which is our failure and never the
/// node's.
pub type HelperResult = Result<Exit, String>;

pub fn installed_program(host: &dyn Host) -> String {
    format!("{}/{HELPER_PROGRAM}", host.plugin_folder())
}

pub fn program(host: &dyn Host, args: &Args) -> String {
    args.helper
        .clone()
        .unwrap_or_else(|| installed_program(host))
}

/// Runs the helper once more if a signal ended it. It goes on from the verdict, so nothing is done
/// twice.
pub fn run(host: &dyn Host, program: &str, words: &[&str], limit: Duration) -> HelperResult {
    let entry = |name: &&'static str| Some((*name, host.variable(name)?));
    let environment: Vec<_> = PROLOG_VARIABLES.iter().filter_map(entry).collect();
    let (words, start) = ([&[program], words].concat(), Instant::now());
    let mut result = host.run(&words, &environment, limit);
    if result.as_ref().is_ok_and(|end| end.code.is_none()) {
        result = host.run(&words, &environment, limit.saturating_sub(start.elapsed()));
    }
    let broken = |fault: &str| format!("the helper {program} {fault}; tell your admin");
    let end = result.map_err(|error| match error.kind() {
        ErrorKind::TimedOut => broken(&format!(
            "gave {error}, so a GPU or the controller may hang"
        )),
        _ => broken(&format!("cannot run: {error}")),
    })?;
    let code = end.code.ok_or_else(|| broken("was killed"))?;
    Exit::of(code, &end.output).ok_or_else(|| broken(&format!("exited with {code}")))
}
