//! Lets an interrupt end the run early, but only after what was started has been cleared away.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

static HAS_COME: AtomicBool = AtomicBool::new(false);

extern "C" fn note(_: c_int) {
    HAS_COME.store(true, Relaxed);
}

/// A second signal of the same kind ends the program at once.
pub fn catch() -> nix::Result<()> {
    let flags = SaFlags::SA_RESTART | SaFlags::SA_RESETHAND;
    let action = SigAction::new(SigHandler::Handler(note), flags, SigSet::empty());
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(())
}

pub fn check() -> Result<(), String> {
    if HAS_COME.load(Relaxed) {
        return Err("interrupted".to_owned());
    }
    Ok(())
}
