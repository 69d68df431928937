//! `pam_gpu_mode.so`: gives a login the variables of its job's MPS daemon, whatever its shell.
//!
//! It runs `gpu-mode mps-env` as the user, and never denies a login. `pam_exec` cannot set variables,
//! and would run a program as root with those that a user has chosen.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{io, panic, ptr};

use gpu_mode_job::mode::JobMode;
use gpu_mode_job::text::printable;
use gpu_mode_job::{IN_FORCE_VARIABLE, child, mps};

const PAM_IGNORE: c_int = 25;
const PAM_MODUTIL_IGNORE_FD: c_int = 0;
const PAM_TEXT_INFO: c_int = 4;
/// Longer than `mps-env` waits for the step that starts the daemon, and shorter than sshd's own limit.
const LIMIT: Duration = Duration::from_secs(60);

type Handle = *mut c_void;

// The program that loads a module has libpam already.
unsafe extern "C" {
    fn pam_get_user(pam: Handle, user: *mut *const c_char, prompt: *const c_char) -> c_int;
    fn pam_modutil_getpwnam(pam: Handle, user: *const c_char) -> *const libc::passwd;
    fn pam_getenv(pam: Handle, name: *const c_char) -> *const c_char;
    fn pam_putenv(pam: Handle, entry: *const c_char) -> c_int;
    fn pam_modutil_sanitize_helper_fds(
        pam: Handle,
        input: c_int,
        output: c_int,
        errors: c_int,
    ) -> c_int;
    fn pam_syslog(pam: Handle, priority: c_int, format: *const c_char, ...);
    fn pam_prompt(
        pam: Handle,
        style: c_int,
        answer: *mut *mut c_char,
        format: *const c_char,
        ...
    ) -> c_int;
}

/// # Safety
/// `pointer` is null or a C string.
unsafe fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(pointer.as_ref()?) };
    Some(text.to_string_lossy().into_owned())
}

/// This module is in `libexec/gpu-mode` below the same prefix.
fn gpu_mode_program() -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `info` is valid to write. Its file name is then a C string, or still null.
    let module = unsafe {
        libc::dladdr(gpu_mode_program as *const c_void, info.as_mut_ptr());
        text(info.assume_init().dli_fname)?
    };
    let module = Path::new(&module).canonicalize().ok()?;
    Some(module.ancestors().nth(3)?.join("bin/gpu-mode"))
}

/// Both outputs, as one text.
fn output_of(mut command: Command) -> io::Result<String> {
    let (reader, writer) = UnixStream::pair()?;
    command.stdout(OwnedFd::from(writer.try_clone()?));
    command.stderr(OwnedFd::from(writer));
    let child = command.stdin(Stdio::null()).spawn()?;
    // The command holds the other end, which would keep it open.
    drop(command);
    Ok(child::finish(child, reader.into(), LIMIT)?.output)
}

/// A user can make their own process print anything, and sshd gives a login's variables to programs of
/// root's too. So only a job's number is taken from the output.
fn job_in(output: &str) -> Option<u32> {
    let start = format!("export {}={}", mps::PIPE_VARIABLE, mps::FOLDER_PREFIX);
    let rest = output.lines().find_map(|line| line.strip_prefix(&start))?;
    rest.split('/').next()?.parse().ok()
}

/// sshd has files open that are not for the user.
fn close_other_descriptors() -> io::Result<()> {
    let keep = PAM_MODUTIL_IGNORE_FD;
    // SAFETY: it needs a handle only to log that it could not redirect one of those three.
    match unsafe { pam_modutil_sanitize_helper_fds(ptr::null_mut(), keep, keep, keep) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// # Safety
/// `pam` is the handle of the call that is running.
unsafe fn open_session(pam: Handle) -> Option<()> {
    // Nothing is run on a node where no job has `mps`.
    Path::new(mps::RECORDS).read_dir().ok()?.next()?.ok()?;
    let mut name = ptr::null();
    // SAFETY: the handle is live, and what PAM returns is null or lasts as long as it does.
    let (user, job_id) = unsafe {
        pam_get_user(pam, &mut name, ptr::null());
        let user = pam_modutil_getpwnam(pam, name.as_ref()?).as_ref()?;
        (user, text(pam_getenv(pam, c"SLURM_JOB_ID".as_ptr())))
    };
    let mut command = Command::new(gpu_mode_program()?);
    command.arg("mps-env").env_clear().current_dir("/");
    command.envs(job_id.map(|id| ("SLURM_JOB_ID", id)));
    command.uid(user.pw_uid).gid(user.pw_gid);
    // SAFETY: that function allocates nothing, and so may run between fork and exec.
    unsafe { command.pre_exec(close_other_descriptors) };
    let output = output_of(command).unwrap_or_else(|error| format!("gpu-mode: {error}"));
    if let Some(job_id) = job_in(&output) {
        let mode = (IN_FORCE_VARIABLE, JobMode::Mps.name().to_owned());
        for (name, value) in mps::variables(&mps::folder(job_id))
            .into_iter()
            .chain([mode])
        {
            let entry = CString::new(format!("{name}={value}")).ok()?;
            // SAFETY: the handle is live, and PAM copies the text.
            unsafe { pam_putenv(pam, entry.as_ptr()) };
        }
    } else if let Some(complaint) = output.lines().next() {
        let (format, line) = (c"%s".as_ptr(), CString::new(printable(complaint)).ok()?);
        // SAFETY: the handle is live, and the format takes one C string.
        unsafe {
            pam_syslog(pam, libc::LOG_WARNING, format, line.as_ptr());
            pam_prompt(pam, PAM_TEXT_INFO, ptr::null_mut(), format, line.as_ptr());
        }
    }
    Some(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pam_sm_open_session(
    pam: Handle,
    _: c_int,
    _: c_int,
    _: *const c_void,
) -> c_int {
    // SAFETY: PAM passes the handle of this call.
    let _ = panic::catch_unwind(|| unsafe { open_session(pam) });
    PAM_IGNORE
}

#[unsafe(no_mangle)]
extern "C" fn pam_sm_close_session(_: Handle, _: c_int, _: c_int, _: *const c_void) -> c_int {
    PAM_IGNORE
}
