//! Calls the exported hooks themselves, each of which panics at once in this build.

use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::*;

static CONTEXT: AtomicU32 = AtomicU32::new(sys::S_CTX_REMOTE);

pub fn crash() {
    panic!("a bug in a hook");
}

#[unsafe(no_mangle)]
extern "C" fn spank_context() -> u32 {
    CONTEXT.load(Relaxed)
}

/// The linker wants the rest of Slurm's functions too. No hook gets as far as to call one.
macro_rules! never_called {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() {
            std::process::abort();
        }
    )*};
}

never_called!(
    spank_option_register,
    spank_get_item,
    spank_getenv,
    spank_setenv,
    spank_unsetenv,
    spank_job_control_setenv,
    spank_job_control_unsetenv,
    slurm_error,
    slurm_spank_log
);

type Hook = unsafe extern "C" fn(sys::spank_t, c_int, *const *const c_char) -> c_int;

#[test]
fn a_panic_fails_one_job_at_most_and_never_a_node() {
    let hooks: [(Hook, u32, c_int); 10] = [
        (slurm_spank_init, sys::S_CTX_SLURMD, 0),
        (slurm_spank_exit, sys::S_CTX_REMOTE, 0),
        (slurm_spank_task_post_fork, sys::S_CTX_REMOTE, 0),
        (slurm_spank_task_init, sys::S_CTX_REMOTE, -1),
        (slurm_spank_job_prolog, sys::S_CTX_JOB_SCRIPT, 0),
        (slurm_spank_job_epilog, sys::S_CTX_JOB_SCRIPT, 0),
        (slurm_spank_init_post_opt, sys::S_CTX_REMOTE, 0),
        (slurm_spank_init_post_opt, sys::S_CTX_ALLOCATOR, -1),
        (slurm_spank_init_post_opt, sys::S_CTX_LOCAL, -1),
        (slurm_spank_task_init_privileged, sys::S_CTX_REMOTE, -1),
    ];
    for (number, (hook, context, expected)) in hooks.into_iter().enumerate() {
        CONTEXT.store(context, Relaxed);
        // SAFETY: with no arguments, and the panic first, neither pointer is used.
        let result = unsafe { hook(null_mut(), 0, null()) };
        assert_eq!(result, expected, "hook {number}");
    }
    // SAFETY: null is allowed for the value.
    let result = unsafe { option_given(0, null(), 0) };
    assert_eq!(result, -1);
}
