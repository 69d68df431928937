//! Reads what a child process prints, under a deadline.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Child;
use std::time::{Duration, Instant};

const OUTPUT_LIMIT: usize = 16 << 20;

/// How a program ended, and what it printed.
pub struct Finished {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub output: String,
}

/// False if the limit came first, or a signal did.
fn becomes_readable(pipe: &File, limit: Duration) -> bool {
    let mut watch = libc::pollfd {
        fd: pipe.as_raw_fd(),
        events: libc::POLLIN,
        revents: 0,
    };
    let milliseconds = limit.as_millis().try_into().unwrap_or(i32::MAX);
    // SAFETY: this is one valid pollfd.
    unsafe { libc::poll(&mut watch, 1, milliseconds) > 0 }
}

fn read_to_end(mut pipe: File, limit: Duration) -> io::Result<Vec<u8>> {
    let (start, mut output, mut chunk) = (Instant::now(), Vec::new(), [0; 8192]);
    while let Some(left) = limit.checked_sub(start.elapsed()) {
        if !becomes_readable(&pipe, left) {
            continue;
        }
        match pipe.read(&mut chunk)? {
            0 => return Ok(output),
            _ if output.len() > OUTPUT_LIMIT => {
                return Err(io::Error::other("its output is too long"));
            }
            count => output.extend(chunk.iter().take(count)),
        }
    }
    let text = format!("no answer in {:.0} s", limit.as_secs_f32());
    Err(io::Error::new(ErrorKind::TimedOut, text))
}

/// Waits for the child to close `pipe` and end, and kills it at the limit.
pub fn finish(mut child: Child, pipe: OwnedFd, limit: Duration) -> io::Result<Finished> {
    // A killed child is not waited for, because it may be stuck in the driver.
    let bytes = read_to_end(pipe.into(), limit).inspect_err(|_| drop(child.kill()))?;
    Ok(Finished {
        code: child.wait()?.code(),
        output: String::from_utf8_lossy(&bytes).into_owned(),
    })
}
