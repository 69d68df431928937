//! `flock(2)`, which the standard library has only from Rust 1.89. A lock lasts until its file is
//! closed.

#![allow(unsafe_code)]

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use crate::{files, wait};

#[derive(Clone, Copy)]
pub enum LockKind {
    Shared = libc::LOCK_SH as isize,
    Exclusive = libc::LOCK_EX as isize,
}

/// The kind of error for a lock that another process has kept until the limit.
pub const BUSY: ErrorKind = ErrorKind::WouldBlock;

fn try_once(file: &File, kind: LockKind) -> io::Result<()> {
    // SAFETY: the descriptor is open for as long as `file` is borrowed.
    match unsafe { libc::flock(file.as_raw_fd(), kind as libc::c_int | libc::LOCK_NB) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub fn take(file: File, kind: LockKind, limit: Duration) -> io::Result<File> {
    let mut result = Ok(());
    wait::until(limit, wait::SHORT_PAUSE, || {
        result = try_once(&file, kind);
        !result.as_ref().is_err_and(|error| error.kind() == BUSY)
    });
    result.map(|()| file)
}

/// Makes the file if it is missing. Whoever can open a file can lock it, so only the owner may.
pub fn take_path(path: &Path, kind: LockKind, limit: Duration) -> io::Result<File> {
    let opened = OpenOptions::new()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path);
    opened
        .and_then(|file| take(file, kind, limit))
        .map_err(files::at(path))
}
