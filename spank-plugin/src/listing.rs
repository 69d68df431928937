//! Slurm calls a plugin once for each line of plugstack.conf that lists it. In `sbatch`, `salloc`
//! and `srun` only the first line may act: a second would find the option taken, and clear the mode
//! that the first had handed on.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use gpu_mode_job::variable;

use crate::host;

/// Has this process's id from the first line's start until the options are read. A second copy of
/// this file shares no memory with the first, and learns of it from this.
const STARTED_VARIABLE: &str = "_GPU_MODE_STARTED";

/// Whether this copy of the file is the first line's.
static IS_FIRST_COPY: AtomicBool = AtomicBool::new(false);
/// The lines that list this copy.
static LINES: AtomicU32 = AtomicU32::new(0);
static CALLS_AFTER_OPTIONS: AtomicU32 = AtomicU32::new(0);

/// To be called once in each `slurm_spank_init`.
pub fn is_first_to_start() -> bool {
    let this_process = std::process::id().to_string();
    let is_first = variable(STARTED_VARIABLE).as_ref() != Some(&this_process);
    if is_first {
        host::set_own_variable(STARTED_VARIABLE, Some(&this_process));
        IS_FIRST_COPY.store(true, Relaxed);
        LINES.store(0, Relaxed);
        CALLS_AFTER_OPTIONS.store(0, Relaxed);
    }
    LINES.fetch_add(1, Relaxed);
    is_first
}

/// To be called once in each `slurm_spank_init_post_opt`, which comes for each line and component
/// of the job.
pub fn is_first_after_options() -> bool {
    host::set_own_variable(STARTED_VARIABLE, None);
    let calls_before = CALLS_AFTER_OPTIONS.fetch_add(1, Relaxed);
    IS_FIRST_COPY.load(Relaxed) && calls_before % LINES.load(Relaxed).max(1) == 0
}
