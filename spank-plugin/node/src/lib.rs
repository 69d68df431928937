//! What the plugin does on a compute node: in slurmd, in the prolog and the epilog, and before each
//! step.
//!
//! Everything outside the folder of verdicts is reached through [`Host`], so this crate has no
//! unsafe code and runs in tests without Slurm.

#![forbid(unsafe_code)]

pub mod epilog;
pub mod helper;
pub mod prolog;
pub mod slurmd_start;
pub mod step;

use std::io;
use std::time::Duration;

use gpu_mode_job::child::Finished;
use gpu_mode_job::device_check::Access;
use gpu_mode_job::jobs::Jobs;

/// A hook failed, and has already said why.
#[derive(Debug, PartialEq, Eq)]
pub struct Failed;

pub type HookResult = Result<(), Failed>;

/// The Slurm program that has loaded the plugin, and the node around it.
pub trait Host {
    fn jobs(&self) -> Jobs;
    /// A variable of this process.
    fn variable(&self, name: &str) -> Option<String>;
    fn process_id(&self) -> u32;
    fn hostname(&self) -> String;
    /// The folder that the plugin was loaded from.
    fn plugin_folder(&self) -> String;
    /// Runs a program with exactly this environment, and kills it at the limit.
    fn run(
        &self,
        words: &[&str],
        environment: &[(&str, String)],
        limit: Duration,
    ) -> io::Result<Finished>;
    fn access_to_gpu(&self, minor: u32) -> Access;
    /// Writes to the user's terminal or the job's output.
    fn tell_user(&self, line: &str);
    /// Writes to slurmd's log.
    fn log_error(&self, line: &str);
    fn syslog(&self, line: &str);
}

/// Puts on record what the helper could not.
fn report(host: &dyn Host, job_id: u32, text: &str) {
    host.syslog(&format!("gpu-mode: job {job_id}: {text}"));
}

/// Fails a prolog or an epilog, which drains the node.
fn node_fault(host: &dyn Host, fault: &str) -> HookResult {
    host.log_error(&format!("gpu-mode: {fault}"));
    Err(Failed)
}
