//! The two listening sockets, from systemd or made here, and the lock that keeps a second daemon out.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::FromRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use gpu_mode_common::files;
use nix::fcntl::Flock;

use gpu_mode_shared::protocol::{CONTROL_SOCKET, STATUS_SOCKET};
use gpu_mode_shared::util::{run_path, try_lock_file};

const LOCK_FILE: &str = "prologd.lock";

pub struct Sockets {
    pub control: UnixListener,
    pub status: UnixListener,
    _lock: Flock<File>,
}

#[allow(unsafe_code)]
fn from_systemd() -> io::Result<Vec<UnixListener>> {
    // SAFETY: systemd passed these descriptors to this process, and this is the only place that takes them.
    Ok(sd_notify::listen_fds()?
        .map(|fd| unsafe { UnixListener::from_raw_fd(fd) })
        .collect())
}

fn listen(name: &str, mode: u32, passed: &mut Vec<UnixListener>) -> io::Result<UnixListener> {
    let path = run_path(name);
    let is_it = |listener: &UnixListener| {
        listener
            .local_addr()
            .is_ok_and(|at| at.as_pathname() == Some(&path))
    };
    if let Some(at) = passed.iter().position(is_it) {
        return Ok(passed.swap_remove(at));
    }
    // With the lock in hand, a socket that is there is a dead daemon's.
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path).map_err(files::at(&path))?;
    fs::set_permissions(&path, Permissions::from_mode(mode)).map_err(files::at(&path))?;
    Ok(listener)
}

impl Sockets {
    pub fn open() -> io::Result<Sockets> {
        let path = run_path(LOCK_FILE);
        let lock = try_lock_file(&path)?.ok_or_else(|| {
            io::Error::other(format!(
                "another prologd is running and holds {}",
                path.display()
            ))
        })?;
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
