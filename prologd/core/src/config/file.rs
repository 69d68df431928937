//! Reads a configuration file. It is read by root and in every prolog that fails, so no file can
//! make that hang or use up memory.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use gpu_mode_job::files;
use nix::fcntl::OFlag;
use sha2::{Digest, Sha256};

const MAX_BYTES: u64 = 1_000_000;

/// Opens a regular file. Opening a named pipe does not wait for its writer.
pub fn open(path: &Path) -> io::Result<File> {
    let flags = (OFlag::O_NONBLOCK | OFlag::O_NOCTTY).bits();
    let opened = OpenOptions::new().read(true).custom_flags(flags).open(path);
    let file = opened.map_err(files::at(path))?;
    let metadata = file.metadata().map_err(files::at(path))?;
    if !metadata.is_file() {
        return Err(io::Error::other(format!(
            "{} is not a regular file",
            path.display()
        )));
    }
    Ok(file)
}

pub fn read(file: File, path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_BYTES + 1)
        .read_to_end(&mut bytes)
        .map_err(files::at(path))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other(format!(
            "{} is larger than 1 MB, the limit for a configuration",
            path.display()
        )));
    }
    Ok(bytes)
}

/// Reads a file that only root can have written. A missing one is empty.
pub(crate) fn read_trusted(path: &Path) -> io::Result<Vec<u8>> {
    let file = match open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        other => other?,
    };
    files::check_trusted(path, &file.metadata().map_err(files::at(path))?)?;
    read(file, path)
}

/// As `sha256sum` prints it.
pub fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}
