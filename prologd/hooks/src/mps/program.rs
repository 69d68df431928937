//! NVIDIA's `nvidia-cuda-mps-control`, which is both the daemon and the command that talks to it.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use gpu_mode_core::cause::Cause;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::util::exits_within;
use gpu_mode_job::mps;
use nix::errno::Errno;

pub const CONTROL: &str = "nvidia-cuda-mps-control";
pub const SERVER: &str = "nvidia-cuda-mps-server";
/// The daemon looks for the server here too. No folder of a user's is among them.
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// An answer takes milliseconds, but the daemon may be busy with a server that is starting.
pub(super) const ANSWER_LIMIT: Duration = Duration::from_secs(20);
/// It changes nothing, and starts no server.
const QUESTION: &[u8] = b"get_server_list\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MpsAnswer {
    Yes,
    No,
    TooLate,
}

fn find(name: &str) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| {
        path.metadata()
            .is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o001 != 0)
    };
    PATH.split(':')
        .map(|folder| Path::new(folder).join(name))
        .find(is_program)
}

pub fn check_installed() -> Result<(), Problem> {
    match [CONTROL, SERVER]
        .into_iter()
        .find(|name| find(name).is_none())
    {
        None => Ok(()),
        Some(name) => Err(Problem::new(
            Cause::Mps,
            format!("mps needs {name}, which this node lacks"),
        )
        .advise("an admin must install NVIDIA's MPS programs, or link them into /usr/local/bin")),
    }
}

/// The program, with nothing in its environment but the way to the named folder.
pub fn command(folder: &dyn Display) -> Command {
    let mut command = Command::new(find(CONTROL).unwrap_or_else(|| CONTROL.into()));
    command
        .env_clear()
        .env("PATH", PATH)
        .envs(mps::variables(folder));
    command
        .current_dir("/")
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    command
}

pub(super) fn wait_for(child: &mut Child, limit: Duration) -> io::Result<Option<ExitStatus>> {
    if !exits_within(child, limit) {
        child.kill()?;
        return Ok(None);
    }
    child.wait().map(Some)
}

/// The daemon's socket is of another type, so this makes no connection. A stale file gives another
/// error.
fn is_listening(folder: &dyn Display) -> bool {
    let [(_, pipe), _] = mps::variables(folder);
    match UnixDatagram::unbound().and_then(|socket| socket.connect(format!("{pipe}/control"))) {
        Ok(()) => false,
        Err(error) => error.raw_os_error() == Some(Errno::EPROTOTYPE as i32),
    }
}

/// Whether the daemon of the named folder answers this process's own user.
pub fn ask(folder: &dyn Display, limit: Duration) -> io::Result<MpsAnswer> {
    let mut child = command(folder).stdin(Stdio::piped()).spawn()?;
    if let Some(mut input) = child.stdin.take() {
        // One that has found no daemon may have ended already.
        let _ = input.write_all(QUESTION);
    }
    let Some(status) = wait_for(&mut child, limit)? else {
        return Ok(MpsAnswer::TooLate);
    };
    // The daemon talks to one such command at a time. That it has turned this one away shows that
    // it works.
    let works = status.success() || is_listening(folder);
    Ok(if works { MpsAnswer::Yes } else { MpsAnswer::No })
}
