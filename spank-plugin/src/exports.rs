//! The symbols that Slurm looks up, and the panic fence behind each.

#![allow(unsafe_code, non_upper_case_globals)]

use std::ffi::{c_char, c_int};
use std::panic::{self, AssertUnwindSafe};

use gpu_mode_job::plugin_args::Args;
use gpu_mode_node::{Failed, HookResult, epilog, prolog, slurmd_start};
use slurm_sys as sys;

use crate::host::{self, Context, Spank};
use crate::real_host::RealHost;
use crate::step;
use crate::submit;

#[unsafe(no_mangle)]
static plugin_name: [u8; 9] = *b"gpu_mode\0";
#[unsafe(no_mangle)]
static plugin_type: [u8; 6] = *b"spank\0";
#[unsafe(no_mangle)]
static plugin_version: u32 = sys::SLURM_VERSION_NUMBER;

/// # Safety
/// The first three arguments are those that Slurm passed to the hook that is running.
#[inline(never)]
unsafe fn run_hook(
    handle: sys::spank_t,
    count: c_int,
    words: *const *const c_char,
    body: fn(&Spank, &Args) -> HookResult,
    on_panic: HookResult,
) -> c_int {
    fence(on_panic, || {
        #[cfg(test)]
        tests::crash();
        // SAFETY: Slurm passes `count` C strings that outlive the call.
        let word = |at| unsafe { host::text(*words.add(at)) };
        let args = Args::parse((0..count.max(0) as usize).map(word));
        // SAFETY: this is the handle of the hook that is running.
        let spank = unsafe { Spank::new(handle) };
        body(&spank, &args)
    })
}

/// Exports a hook. The last argument is its result if it panics.
macro_rules! hook {
    ($symbol:ident, $body:expr, $on_panic:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol(
            handle: sys::spank_t,
            count: c_int,
            words: *const *const c_char,
        ) -> c_int {
            // SAFETY: these are the arguments of the hook that is running.
            unsafe { run_hook(handle, count, words, $body, $on_panic) }
        }
    };
}

// A failure in the first five stops slurmd, drains the node or holds a job. One in the last three
// fails a single job.
hook!(slurm_spank_init, init, Ok(()));
hook!(slurm_spank_task_post_fork, step::decide, Ok(()));
hook!(slurm_spank_exit, step::end, Ok(()));
hook!(
    slurm_spank_job_prolog,
    |_, args| prolog::run(&RealHost, args),
    Ok(())
);
hook!(
    slurm_spank_job_epilog,
    |_, args| epilog::run(&RealHost, args),
    Ok(())
);
hook!(
    slurm_spank_init_post_opt,
    after_options,
    fail_unless_on_node()
);
hook!(
    slurm_spank_task_init_privileged,
    step::hold_script_back,
    Err(Failed)
);
hook!(slurm_spank_task_init, step::start_task, Err(Failed));

fn fail_unless_on_node() -> HookResult {
    match host::context() {
        Context::Node => Ok(()),
        Context::Allocator | Context::Srun | Context::Slurmd => Err(Failed),
    }
}

fn init(spank: &Spank, args: &Args) -> HookResult {
    match host::context() {
        Context::Slurmd => slurmd_start::starts(&RealHost, args),
        Context::Node => submit::offer_options(spank, args, option_given),
        Context::Allocator | Context::Srun => submit::command_starts(spank, args, option_given),
    }
    Ok(())
}

fn after_options(spank: &Spank, args: &Args) -> HookResult {
    match host::context() {
        Context::Allocator | Context::Srun => return submit::after_options(spank, args),
        Context::Node => drop(step::prepare(spank)),
        Context::Slurmd => {}
    }
    Ok(())
}

unsafe extern "C" fn option_given(option: c_int, value: *const c_char, remote: c_int) -> c_int {
    // A step's mode reaches the node by a variable of ours, since Slurm sends every component the
    // last value.
    if remote != 0 {
        return 0;
    }
    fence(Err(Failed), || {
        #[cfg(test)]
        tests::crash();
        // SAFETY: Slurm passes a C string or null.
        let value = unsafe { host::text(value) };
        submit::option_given(option, &value)
    })
}

fn fence(on_panic: HookResult, body: impl FnOnce() -> HookResult) -> c_int {
    match panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or(on_panic) {
        Ok(()) => 0,
        // Up to Slurm 24.11, a positive code counts as success.
        Err(Failed) => -1,
    }
}

#[cfg(test)]
mod tests;
