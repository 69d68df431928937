//! This program once more, in one of its roles, with a socket to its parent as standard input.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use gpu_mode_core::protocol::Channel;
use gpu_mode_core::util::exits_within;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::interrupt;

/// Enough for eight GPUs to be attached, or for sixteen processes to start CUDA.
pub const ANSWER_LIMIT: Duration = Duration::from_secs(90);
const EXIT_LIMIT: Duration = Duration::from_secs(10);

pub struct RunningRole {
    process: Child,
    channel: Channel,
}

pub fn command(role: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg(role).stdout(Stdio::null());
    command
}

/// The child's end.
pub fn channel_to_parent() -> io::Result<Channel> {
    Channel::new(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?))
}

fn failed(error: io::Error) -> String {
    format!("its process failed ({error})")
}

impl RunningRole {
    pub fn start(mut command: Command) -> Result<RunningRole, String> {
        interrupt::check()?;
        let (ours, theirs) = UnixStream::pair().map_err(failed)?;
        Ok(RunningRole {
            channel: Channel::new(ours).map_err(failed)?,
            process: command
                .stdin(OwnedFd::from(theirs))
                .spawn()
                .map_err(failed)?,
        })
    }

    pub fn tell(&mut self, message: &impl Serialize) -> Result<(), String> {
        self.channel.send(message).map_err(failed)
    }

    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T, String> {
        self.channel.receive(ANSWER_LIMIT).map_err(failed)
    }
}

impl Drop for RunningRole {
    /// It is let end by itself, because killing a client can harm the others of its MPS server.
    fn drop(&mut self) {
        self.channel.hang_up(EXIT_LIMIT);
        if !exits_within(&mut self.process, EXIT_LIMIT) {
            let _ = self.process.kill();
        }
    }
}
