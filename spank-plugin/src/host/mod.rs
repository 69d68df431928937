//! The border with Slurm and libc: the exported symbols, the panic fence, and safe wrappers for the rest of the crate.

#![allow(unsafe_code, non_upper_case_globals)]

pub mod child;

use std::ffi::{CStr, CString, c_char, c_int};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::panic::{self, AssertUnwindSafe};

use gpu_mode_common::device_check::{self, Access};
use gpu_mode_common::plugin_args::Args;
use gpu_mode_common::text::printable;
use slurm_sys as sys;

use crate::{Failed, HookResult, node, submit, task};

#[unsafe(no_mangle)]
static plugin_name: [u8; 9] = *b"gpu_mode\0";
#[unsafe(no_mangle)]
static plugin_type: [u8; 6] = *b"spank\0";
#[unsafe(no_mangle)]
static plugin_version: u32 = sys::SLURM_VERSION_NUMBER;

/// Exports a hook. The last argument is its result if it panics.
macro_rules! hook {
    ($symbol:ident, $body:expr, $on_panic:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol(
            handle: sys::spank_t,
            count: c_int,
            words: *const *const c_char,
        ) -> c_int {
            fence($on_panic, || {
                // SAFETY: Slurm passes `count` C strings that outlive the call.
                let args =
                    Args::parse((0..count.max(0) as usize).map(|i| unsafe { text(*words.add(i)) }));
                $body(&Spank(handle), &args)
            })
        }
    };
}

// A failure in the first three stops slurmd or drains the node. One in the last two fails a single job.
hook!(slurm_spank_init, init, Ok(()));
hook!(slurm_spank_job_prolog, |_, args| node::prolog(args), Ok(()));
hook!(slurm_spank_job_epilog, |_, args| node::epilog(args), Ok(()));
hook!(
    slurm_spank_init_post_opt,
    submit::after_options,
    if context() == Context::Node {
        Ok(())
    } else {
        Err(Failed)
    }
);
hook!(slurm_spank_task_init_privileged, task::start, Err(Failed));

fn init(spank: &Spank, args: &Args) -> HookResult {
    match context() {
        Context::Slurmd => node::slurmd_starts(args),
        Context::Node => submit::offer_options(spank, args),
        Context::Allocator | Context::Srun => submit::command_starts(spank, args),
    }
    Ok(())
}

unsafe extern "C" fn option_given(option: c_int, value: *const c_char, remote: c_int) -> c_int {
    // A step's mode reaches the node by a variable of ours, since Slurm sends every component the last value.
    if remote != 0 {
        return 0;
    }
    // SAFETY: Slurm passes a C string or null.
    fence(Err(Failed), || {
        submit::option_given(option, &unsafe { text(value) })
    })
}

fn fence(on_panic: HookResult, body: impl FnOnce() -> HookResult) -> c_int {
    match panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or(on_panic) {
        Ok(()) => 0,
        // Up to Slurm 24.11, a positive code counts as success.
        Err(Failed) => -1,
    }
}

/// # Safety
/// `pointer` is null or a C string.
unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }
        .to_string_lossy()
        .into_owned()
}

fn c_string(text: &str) -> CString {
    CString::new(printable(text)).unwrap_or_default()
}

/// The kind of program that loaded the plugin.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Context {
    /// `sbatch`, `salloc` or `scrontab`.
    Allocator,
    Srun,
    Slurmd,
    /// `slurmstepd`, for a step, a prolog or an epilog.
    Node,
}

pub fn context() -> Context {
    // SAFETY: takes no arguments.
    match unsafe { sys::spank_context() } {
        sys::S_CTX_ALLOCATOR => Context::Allocator,
        sys::S_CTX_LOCAL => Context::Srun,
        sys::S_CTX_SLURMD => Context::Slurmd,
        _ => Context::Node,
    }
}

/// Writes to the user's terminal or the job's output.
pub fn tell_user(line: &str) {
    // SAFETY: the format takes exactly one C string.
    unsafe { sys::slurm_spank_log(c"%s".as_ptr(), c_string(line).as_ptr()) }
}

/// Writes to the host's log, which for a command is the terminal.
pub fn log_error(line: &str) {
    // SAFETY: the format takes exactly one C string.
    unsafe { sys::slurm_error(c"%s".as_ptr(), c_string(line).as_ptr()) }
}

pub fn syslog(line: &str) {
    // SAFETY: the format takes exactly one C string.
    unsafe {
        libc::syslog(
            libc::LOG_DAEMON | libc::LOG_WARNING,
            c"%s".as_ptr(),
            c_string(line).as_ptr(),
        )
    }
}

/// Sets or removes a variable of `sbatch`, `salloc` or `srun`, and so of what it starts.
pub fn set_own_variable(name: &str, value: Option<&str>) {
    // SAFETY: called only while those commands read their options, where Slurm itself calls setenv.
    unsafe {
        match value {
            Some(value) => std::env::set_var(name, value),
            None => std::env::remove_var(name),
        }
    }
}

/// Takes the file's lock, which lasts until the file is closed. Fails with `WouldBlock` if another process has it.
pub fn try_lock(file: &File) -> io::Result<()> {
    // SAFETY: the descriptor is open.
    let result = unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) };
    if result == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

/// Asks the kernel, and so the device cgroup, without opening the file: the driver is not touched.
pub fn access_to_gpu(minor: u32) -> Access {
    let file = c_string(&device_check::device_file(minor));
    // SAFETY: a C string that outlives the call.
    let result = unsafe { libc::access(file.as_ptr(), libc::R_OK | libc::W_OK) };
    match (result, io::Error::last_os_error().raw_os_error()) {
        (0, _) => Access::Open,
        (_, Some(libc::EPERM)) => Access::Denied,
        _ => Access::Unknown,
    }
}

pub fn hostname() -> String {
    let mut name = [0 as c_char; 256];
    // SAFETY: the last byte is never written, so `name` stays a C string.
    unsafe {
        libc::gethostname(name.as_mut_ptr(), name.len() - 1);
        text(name.as_ptr())
    }
}

/// The handle of the hook that is running.
pub struct Spank(sys::spank_t);

/// The task that is about to start.
pub struct Task {
    pub job_id: u32,
    pub step_id: u32,
    pub uid: u32,
    /// Counted from 0 on each node.
    pub local_id: u32,
}

impl Spank {
    /// Offers `--NAME=MODE`. Its values go to [`submit::option_given`] with `id`.
    pub fn register(&self, id: c_int, name: &'static CStr, usage: &'static CStr) {
        let mut option = sys::spank_option {
            name: name.as_ptr().cast_mut(),
            arginfo: c"MODE".as_ptr().cast_mut(),
            usage: usage.as_ptr().cast_mut(),
            has_arg: 1,
            val: id,
            cb: Some(option_given),
        };
        // SAFETY: the handle is live, and Slurm copies the option without writing to it.
        unsafe { sys::spank_option_register(self.0, &mut option) };
    }

    /// Sets or removes a variable that the job's prolog will see as `SPANK_<name>`.
    pub fn set_for_prolog(&self, name: &str, value: Option<&str>) -> bool {
        let name = c_string(name);
        // SAFETY: the handle is live and the C strings outlive the call.
        0 == unsafe {
            match value {
                Some(value) => sys::spank_job_control_setenv(
                    self.0,
                    name.as_ptr(),
                    c_string(value).as_ptr(),
                    1,
                ),
                None => sys::spank_job_control_unsetenv(self.0, name.as_ptr()),
            }
        }
    }

    /// A variable of the task, which is the user's to forge. One too long for a mode reads as "?".
    pub fn task_variable(&self, name: &str) -> Option<String> {
        let mut buffer = [0u8; 64];
        let size = buffer.len() as c_int;
        // SAFETY: the handle is live and Slurm writes at most `size` bytes.
        match unsafe {
            sys::spank_getenv(
                self.0,
                c_string(name).as_ptr(),
                buffer.as_mut_ptr().cast(),
                size,
            )
        } {
            0 => Some(
                CStr::from_bytes_until_nul(&buffer)
                    .ok()?
                    .to_string_lossy()
                    .into_owned(),
            ),
            sys::ESPANK_NOSPACE => Some("?".to_owned()),
            _ => None,
        }
        .filter(|value| !value.is_empty())
    }

    pub fn set_task_variable(&self, name: &str, value: Option<&str>) {
        let name = c_string(name);
        // SAFETY: the handle is live and the C strings outlive the call.
        unsafe {
            match value {
                Some(value) => {
                    sys::spank_setenv(self.0, name.as_ptr(), c_string(value).as_ptr(), 1)
                }
                None => sys::spank_unsetenv(self.0, name.as_ptr()),
            }
        };
    }

    pub fn task(&self) -> Option<Task> {
        let item = |item| {
            let mut value = 0u32;
            // SAFETY: the handle is live, and each item below is written through one pointer to 32 bits.
            (unsafe { sys::spank_get_item(self.0, item, &raw mut value) } == 0).then_some(value)
        };
        Some(Task {
            job_id: item(sys::S_JOB_ID)?,
            step_id: item(sys::S_JOB_STEPID)?,
            uid: item(sys::S_JOB_UID)?,
            local_id: item(sys::S_TASK_ID)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_stops_at_the_fence_with_the_hooks_own_result() {
        assert_eq!(fence(Ok(()), || panic!("in a prolog")), 0);
        assert_eq!(fence(Err(Failed), || panic!("in a task")), -1);
    }
}
