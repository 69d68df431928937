//! The border with Slurm and libc: safe wrappers for the rest of the crate.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::FromRawFd;

use gpu_mode_job::text::printable;
use slurm_sys as sys;

/// # Safety
/// `pointer` is null or a C string.
pub unsafe fn text(pointer: *const c_char) -> String {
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
    let name = c_string(name);
    // SAFETY: the C strings outlive the call. It is made only while those commands read their
    // options, where Slurm itself calls setenv.
    unsafe {
        match value {
            Some(value) => libc::setenv(name.as_ptr(), c_string(value).as_ptr(), 1),
            None => libc::unsetenv(name.as_ptr()),
        }
    };
}

/// The last part of the name that this program was started under.
pub fn program_name() -> String {
    unsafe extern "C" {
        static program_invocation_short_name: *const c_char;
    }
    // SAFETY: glibc sets this to a C string before `main`.
    unsafe { text(program_invocation_short_name) }
}

/// A file that is only in memory, and that a task closes as it starts its program.
pub fn file_in_memory() -> Option<File> {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"gpu-mode".as_ptr(), libc::MFD_CLOEXEC) };
    // SAFETY: the descriptor is new, so nothing else owns it.
    (descriptor >= 0).then(|| unsafe { File::from_raw_fd(descriptor) })
}

/// The file that this code was loaded from, or empty.
pub fn plugin_file() -> String {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `info` is valid to write. Its file name is then a C string, or still null.
    unsafe {
        libc::dladdr(plugin_file as *const c_void, info.as_mut_ptr());
        text(info.assume_init().dli_fname)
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

/// What Slurm calls with an option's id, its value, and whether this is a compute node.
pub type OptionCallback = unsafe extern "C" fn(c_int, *const c_char, c_int) -> c_int;

impl Spank {
    /// # Safety
    /// `handle` is the one that Slurm passed to the hook that is running.
    pub unsafe fn new(handle: sys::spank_t) -> Spank {
        Spank(handle)
    }

    /// Offers `--NAME=MODE`. Its values go to `callback` with `id`.
    pub fn register(
        &self,
        id: c_int,
        name: &'static CStr,
        usage: &'static CStr,
        callback: OptionCallback,
    ) {
        let mut option = sys::spank_option {
            name: name.as_ptr().cast_mut(),
            arginfo: c"MODE".as_ptr().cast_mut(),
            usage: usage.as_ptr().cast_mut(),
            has_arg: 1,
            val: id,
            cb: Some(callback),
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
        self.read_task_variable(name, &mut [0; 64])
    }

    /// The same, for one that may be as long as a path.
    pub fn long_task_variable(&self, name: &str) -> Option<String> {
        self.read_task_variable(name, &mut [0; libc::PATH_MAX as usize])
    }

    fn read_task_variable(&self, name: &str, buffer: &mut [u8]) -> Option<String> {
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
                CStr::from_bytes_until_nul(buffer)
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

    fn number(&self, item: sys::spank_item) -> Option<u32> {
        let mut value = 0u32;
        // SAFETY: the handle is live, and each item that is asked for is written through one
        // pointer to 32 bits.
        let result = unsafe { sys::spank_get_item(self.0, item, &raw mut value) };
        (result == 0).then_some(value)
    }

    pub fn job_id(&self) -> Option<u32> {
        self.number(sys::S_JOB_ID)
    }

    pub fn uid(&self) -> Option<u32> {
        self.number(sys::S_JOB_UID)
    }

    /// Counted from 0 on each node.
    pub fn task_id(&self) -> Option<u32> {
        self.number(sys::S_TASK_ID)
    }

    /// Whether this is the first task of the whole step.
    pub fn is_first_task(&self) -> bool {
        self.number(sys::S_TASK_GLOBAL_ID) == Some(0)
    }

    /// The task's command line. That of a batch step starts with the file of its script.
    pub fn command(&self) -> Vec<String> {
        let (mut count, mut words): (c_int, *const *const c_char) = (0, std::ptr::null());
        // SAFETY: the handle is live, and this item is written through these two pointers. It has
        // `count` C strings that outlive the call.
        unsafe {
            sys::spank_get_item(self.0, sys::S_JOB_ARGV, &raw mut count, &raw mut words);
            (0..count as usize).map(|at| text(*words.add(at))).collect()
        }
    }

    pub fn step_id(&self) -> Option<u32> {
        self.number(sys::S_JOB_STEPID)
    }
}
