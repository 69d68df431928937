//! A child process by `posix_spawn`. Unlike `std::process`, this clears the signal mask that
//! slurmd's threads have, and is sure to be safe after a fork.

use std::ffi::{CString, c_char, c_int};
use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd};
use std::time::{Duration, Instant};

use gpu_mode_node::ProgramEnd;

const OUTPUT_LIMIT: usize = 2048;

struct Child {
    pid: libc::pid_t,
    output: File,
}

fn pointers(strings: &[CString]) -> Vec<*mut c_char> {
    strings
        .iter()
        .map(|string| string.as_ptr().cast_mut())
        .chain([std::ptr::null_mut()])
        .collect()
}

/// The end to read from, and the end to write to.
fn pipe() -> io::Result<(File, File)> {
    let mut ends = [0; 2];
    // SAFETY: `ends` has room for two descriptors.
    let result = unsafe { libc::pipe2(ends.as_mut_ptr(), libc::O_CLOEXEC) };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: both descriptors are new, and nothing else owns them.
    Ok(unsafe { (File::from_raw_fd(ends[0]), File::from_raw_fd(ends[1])) })
}

/// Runs a program until it ends, or kills it at the limit.
pub fn run(words: &[&str], environment: &[String], limit: Duration) -> io::Result<ProgramEnd> {
    let c_string = |text: &str| CString::new(text).unwrap_or_default();
    let words: Vec<CString> = words.iter().map(|word| c_string(word)).collect();
    let environment: Vec<CString> = environment.iter().map(|entry| c_string(entry)).collect();
    let deadline = Instant::now() + limit;
    let mut child = Child::spawn(&words, &environment)?;
    let (mut output, mut chunk) = (Vec::new(), [0; 512]);
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            child.kill();
            return Err(io::ErrorKind::TimedOut.into());
        }
        match child.read(&mut chunk, left) {
            Some(0) => break,
            Some(count) if output.len() < OUTPUT_LIMIT => output.extend(chunk.iter().take(count)),
            _ => {}
        }
    }
    let output = String::from_utf8_lossy(output.trim_ascii()).into_owned();
    Ok(ProgramEnd {
        code: child.wait()?,
        output,
    })
}

impl Child {
    /// Runs `words` with exactly this environment. Its standard output is a pipe, and its other two
    /// are /dev/null.
    fn spawn(words: &[CString], environment: &[CString]) -> io::Result<Child> {
        let program = words.first().ok_or(io::ErrorKind::InvalidInput)?;
        let (output, writer) = pipe()?;
        let (words, environment, mut pid) = (pointers(words), pointers(environment), 0);
        let (mut actions, mut attributes, mut mask) = (
            MaybeUninit::zeroed(),
            MaybeUninit::zeroed(),
            MaybeUninit::zeroed(),
        );
        let (actions, attributes, mask) = (
            actions.as_mut_ptr(),
            attributes.as_mut_ptr(),
            mask.as_mut_ptr(),
        );
        // SAFETY: each structure is initialised before use and destroyed after it. Both lists end
        // in null, and their strings outlive the call.
        let error = unsafe {
            libc::posix_spawn_file_actions_init(actions);
            libc::posix_spawn_file_actions_adddup2(actions, writer.as_raw_fd(), 1);
            libc::posix_spawn_file_actions_addopen(
                actions,
                0,
                c"/dev/null".as_ptr(),
                libc::O_RDWR,
                0,
            );
            libc::posix_spawn_file_actions_adddup2(actions, 0, 2);
            libc::posix_spawnattr_init(attributes);
            libc::sigemptyset(mask);
            libc::posix_spawnattr_setsigmask(attributes, mask);
            libc::posix_spawnattr_setflags(attributes, libc::POSIX_SPAWN_SETSIGMASK as _);
            let error = libc::posix_spawn(
                &mut pid,
                program.as_ptr(),
                actions,
                attributes,
                words.as_ptr(),
                environment.as_ptr(),
            );
            libc::posix_spawnattr_destroy(attributes);
            libc::posix_spawn_file_actions_destroy(actions);
            error
        };
        if error == 0 {
            Ok(Child { pid, output })
        } else {
            Err(io::Error::from_raw_os_error(error))
        }
    }

    /// Reads some output, or 0 bytes at its end. `None` if there was neither within `limit`.
    fn read(&mut self, buffer: &mut [u8], limit: Duration) -> Option<usize> {
        let mut watch = libc::pollfd {
            fd: self.output.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: one valid pollfd.
        let ready = unsafe {
            libc::poll(
                &mut watch,
                1,
                limit.as_millis().try_into().unwrap_or(c_int::MAX),
            )
        } > 0;
        ready.then(|| self.output.read(buffer).unwrap_or(0))
    }

    /// Does not wait: a process that hangs may not die either.
    fn kill(self) {
        // SAFETY: the child has not been waited for, so the id is still its own.
        unsafe { libc::kill(self.pid, libc::SIGKILL) };
    }

    /// The exit code, or `None` if a signal ended it.
    fn wait(self) -> io::Result<Option<c_int>> {
        let mut status = 0;
        loop {
            // SAFETY: `status` is valid to write.
            let result = unsafe { libc::waitpid(self.pid, &mut status, 0) };
            if result >= 0 {
                break;
            }
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        Ok(libc::WIFEXITED(status).then_some(libc::WEXITSTATUS(status)))
    }
}
