//! The C library's functions that we stand in front of. A call that is not for the driver costs one
//! comparison.
//!
//! `open` and `ioctl` are variadic, which Rust cannot define. On x86_64 and aarch64 Linux their
//! last argument is passed as a named one is.

use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use crate::files::{self, Device};
use crate::{ioctl, session};

type Open = unsafe extern "C" fn(*const c_char, c_int, ...) -> c_int;
type Fopen = unsafe extern "C" fn(*const c_char, *const c_char) -> *mut libc::FILE;
type Access = unsafe extern "C" fn(*const c_char, c_int) -> c_int;
type Ioctl = unsafe extern "C" fn(c_int, c_ulong, ...) -> c_int;

/// The function of this name that a program would have called without us.
macro_rules! next {
    ($name:literal as $kind:ty) => {{
        static ADDRESS: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
        std::mem::transmute::<*mut c_void, $kind>(look_up($name, &ADDRESS))
    }};
}

/// Takes no lock, because signal handlers and forked children open files too.
fn look_up(name: &CStr, known: &AtomicPtr<c_void>) -> *mut c_void {
    if known.load(Relaxed).is_null() {
        // SAFETY: a valid C string.
        known.store(
            unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) },
            Relaxed,
        );
    }
    known.load(Relaxed)
}

unsafe fn bytes<'a>(path: *const c_char) -> &'a [u8] {
    if path.is_null() {
        &[]
    } else {
        unsafe { CStr::from_ptr(path) }.to_bytes()
    }
}

fn fail(errno: c_int) -> c_int {
    // SAFETY: this is the calling thread's own errno.
    unsafe { *libc::__errno_location() = errno };
    -1
}

/// The kernel is asked first, so that permissions, device cgroups and `nodev` mounts keep their
/// effect. Where they let the caller through, it finds no driver and says ENXIO.
unsafe fn open_with(real: Open, path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    let opened = unsafe { real(path, flags, mode) };
    let Some(device) = Device::at(unsafe { bytes(path) }) else {
        return opened;
    };
    if flags & libc::O_PATH != 0 {
        return opened;
    }
    if opened >= 0 {
        // The host has a driver of its own, which the tests must not use.
        unsafe { libc::close(opened) };
    } else if std::io::Error::last_os_error().raw_os_error() != Some(libc::ENXIO) {
        return opened;
    }
    match device.open() {
        Ok(()) => unsafe { real(c"/dev/null".as_ptr(), flags, mode) },
        Err(errno) => fail(errno),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    unsafe { open_with(next!(c"open" as Open), path, flags, mode) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open64(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    unsafe { open_with(next!(c"open64" as Open), path, flags, mode) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fopen(path: *const c_char, mode: *const c_char) -> *mut libc::FILE {
    let Some(text) = files::text_of(unsafe { bytes(path) }) else {
        return unsafe { next!(c"fopen" as Fopen)(path, mode) };
    };
    // SAFETY: the stream owns its buffer, which has room for the text and a NUL.
    unsafe {
        let stream = libc::fmemopen(std::ptr::null_mut(), text.len() + 1, c"w+".as_ptr());
        if !stream.is_null() {
            libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream);
            libc::rewind(stream);
        }
        stream
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn access(path: *const c_char, mode: c_int) -> c_int {
    if files::is_drivers_folder(unsafe { bytes(path) }) {
        return 0;
    }
    unsafe { next!(c"access" as Access)(path, mode) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(descriptor: c_int, request: c_ulong, argument: *mut u8) -> c_int {
    let Some(request) = ioctl::Request::decode(request).filter(|_| session::was_opened()) else {
        return unsafe { next!(c"ioctl" as Ioctl)(descriptor, request, argument) };
    };
    // SAFETY: the request says how large its argument is.
    match unsafe { request.answer(argument) } {
        Ok(()) => 0,
        Err(errno) => fail(errno),
    }
}
