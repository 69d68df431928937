//! Reads a configuration file. It is read by root and in every prolog that fails, so no file can
//! make that hang or use up memory.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use gpu_mode_job::files;
use sha2::{Digest, Sha256};

const MAX_BYTES: u64 = 1_000_000;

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

/// As `sha256sum` prints it.
pub fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}
