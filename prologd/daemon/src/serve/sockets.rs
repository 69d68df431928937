//! The two listening sockets, from systemd or made here, and the lock that keeps a second daemon
//! out.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::Path;

use gpu_mode_core::protocol::{CONTROL_SOCKET, STATUS_SOCKET};
use gpu_mode_core::util::{run_path, try_lock_file};
use gpu_mode_job::files;
use nix::errno::Errno;
use nix::fcntl::Flock;
use nix::sys::socket::{Shutdown, shutdown};

pub const LOCK_FILE: &str = "prologd.lock";

pub struct Sockets {
    pub control: UnixListener,
    pub status: UnixListener,
    lock: Flock<File>,
}

#[allow(unsafe_code)]
fn from_systemd() -> io::Result<Vec<UnixListener>> {
    // SAFETY: systemd passed these descriptors to this process, and this is the only place that
    // takes them.
    let take = |fd| unsafe { UnixListener::from_raw_fd(fd) };
    Ok(sd_notify::listen_fds()?.map(take).collect())
}

/// Whether a stream socket is bound to this file. A datagram socket finds that out without making a
/// connection.
fn is_bound(path: &Path) -> bool {
    let connected = UnixDatagram::unbound().and_then(|probe| probe.connect(path));
    connected.is_err_and(|error| error.raw_os_error() == Some(Errno::EPROTOTYPE as i32))
}

/// systemd's socket, unless its file has been removed since systemd made it. Otherwise a new one.
fn listen(name: &str, mode: u32, passed: &mut Vec<UnixListener>) -> io::Result<UnixListener> {
    let path = run_path(name);
    let is_it = |listener: &UnixListener| {
        listener
            .local_addr()
            .is_ok_and(|at| at.as_pathname() == Some(&path))
    };
    let is_reachable = is_bound(&path);
    if let Some(at) = passed.iter().position(is_it).filter(|_| is_reachable) {
        return Ok(passed.swap_remove(at));
    }
    // With the lock in hand, a socket that is there is a dead daemon's.
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path).map_err(files::at(&path))?;
    fs::set_permissions(&path, Permissions::from_mode(mode)).map_err(files::at(&path))?;
    Ok(listener)
}

fn control_socket(passed: &mut Vec<UnixListener>) -> io::Result<UnixListener> {
    let listener = listen(CONTROL_SOCKET, 0o600, passed)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn status_socket(passed: &mut Vec<UnixListener>) -> io::Result<UnixListener> {
    let listener = listen(STATUS_SOCKET, 0o666, passed)?;
    listener.set_nonblocking(false)?;
    Ok(listener)
}

fn take_lock() -> io::Result<Flock<File>> {
    let path = run_path(LOCK_FILE);
    let lock = try_lock_file(&path)?;
    lock.ok_or_else(|| {
        io::Error::other(format!(
            "another prologd is running and holds {}",
            path.display()
        ))
    })
}

impl Sockets {
    pub fn open() -> io::Result<Sockets> {
        let lock = take_lock()?;
        let mut passed = from_systemd()?;
        Ok(Sockets {
            control: control_socket(&mut passed)?,
            status: status_socket(&mut passed)?,
            lock,
        })
    }

    /// Makes again those whose files are gone. `serve_status` is given a new status socket.
    pub fn replace_missing(
        &mut self,
        serve_status: impl FnOnce(&UnixListener) -> io::Result<()>,
    ) -> io::Result<()> {
        let [has_lock, has_control, has_status] =
            [LOCK_FILE, CONTROL_SOCKET, STATUS_SOCKET].map(|name| run_path(name).exists());
        if !has_lock {
            self.lock = take_lock()?;
        }
        if !has_control {
            self.control = control_socket(&mut Vec::new())?;
        }
        if !has_status {
            let new = status_socket(&mut Vec::new())?;
            // This ends the thread that waits on the old one.
            let _ = shutdown(self.status.as_raw_fd(), Shutdown::Both);
            self.status = new;
            serve_status(&self.status)?;
        }
        Ok(())
    }
}
