//! The two listening sockets, from systemd or made here, and the lock that keeps a second daemon
//! out.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::FromRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::Path;
use std::time::Duration;

use gpu_mode_core::protocol::{CONTROL_SOCKET, STATUS_SOCKET};
use gpu_mode_core::util::run_path;
use gpu_mode_job::files;
use gpu_mode_job::lock::{self, LockKind};
use nix::errno::Errno;

pub const LOCK_FILE: &str = "prologd.lock";

pub struct Sockets {
    pub control: UnixListener,
    pub status: UnixListener,
    _lock: File,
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

fn take_lock() -> io::Result<File> {
    let path = run_path(LOCK_FILE);
    lock::take_path(&path, LockKind::Exclusive, Duration::ZERO).map_err(|error| {
        match error.kind() {
            lock::BUSY => io::Error::other(format!(
                "another prologd is running and holds {}",
                path.display()
            )),
            _ => error,
        }
    })
}

impl Sockets {
    pub fn open() -> io::Result<Sockets> {
        let lock = take_lock()?;
        let mut passed = from_systemd()?;
        let control = listen(CONTROL_SOCKET, 0o600, &mut passed)?;
        control.set_nonblocking(true)?;
        let status = listen(STATUS_SOCKET, 0o666, &mut passed)?;
        status.set_nonblocking(false)?;
        Ok(Sockets {
            control,
            status,
            _lock: lock,
        })
    }
}
