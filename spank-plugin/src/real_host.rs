//! Connects the hooks of a compute node to the real Slurm and kernel.

use std::io;
use std::process::{Command, Stdio};
use std::time::Duration;

use gpu_mode_job::child::{self, Finished};
use gpu_mode_job::device_check::{self, Access};
use gpu_mode_job::jobs::Jobs;
use gpu_mode_node::Host;

use crate::host;

pub struct RealHost;

impl Host for RealHost {
    fn jobs(&self) -> Jobs {
        Jobs::default()
    }

    fn variable(&self, name: &str) -> Option<String> {
        gpu_mode_job::variable(name)
    }

    fn process_id(&self) -> u32 {
        std::process::id()
    }

    fn hostname(&self) -> String {
        host::hostname()
    }

    fn plugin_folder(&self) -> String {
        // A site may have put only a link to the plugin where Slurm looks.
        let loaded = host::plugin_file();
        let mut folder = std::fs::canonicalize(&loaded).unwrap_or_else(|_| loaded.into());
        folder.pop();
        folder.to_string_lossy().into_owned()
    }

    fn run(
        &self,
        words: &[&str],
        environment: &[(&str, String)],
        limit: Duration,
    ) -> io::Result<Finished> {
        let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut command = Command::new(program);
        command
            .args(arguments)
            .env_clear()
            .envs(environment.iter().cloned());
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut child = command.spawn()?;
        let pipe = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        child::finish(child, pipe.into(), limit)
    }

    fn access_to_gpu(&self, minor: u32) -> Access {
        device_check::access_to_gpu(minor)
    }

    fn tell_user(&self, line: &str) {
        host::tell_user(line);
    }

    fn log_error(&self, line: &str) {
        host::log_error(line);
    }

    fn syslog(&self, line: &str) {
        host::syslog(line);
    }
}
