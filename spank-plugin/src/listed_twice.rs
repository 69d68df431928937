//! Slurm calls a plugin once for each line of plugstack.conf that lists it. In `sbatch`, `salloc`
//! and `srun` only the first line may act: a second would find the option taken, and clear the mode
//! that the first had handed on.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use gpu_mode_job::variable;

use crate::host;

/// The first line puts this process's id here. A variable is used because two lines can name two
/// copies of this file, which share no memory.
const STARTED_VARIABLE: &str = "_GPU_MODE_STARTED";

/// Whether the first line names this copy of the file.
static IS_FIRST_COPY: AtomicBool = AtomicBool::new(false);
/// How many lines name this copy.
static LINES: AtomicU32 = AtomicU32::new(0);
/// How many of them are still to be called for the job's current component.
static CALLS_TO_SKIP: AtomicU32 = AtomicU32::new(0);

/// Slurm calls `slurm_spank_init` once for each line, and that calls this.
pub fn is_first_to_start() -> bool {
    let this_process = std::process::id().to_string();
    if variable(STARTED_VARIABLE).as_ref() == Some(&this_process) {
        LINES.fetch_add(1, Relaxed);
        return false;
    }
    host::set_own_variable(STARTED_VARIABLE, Some(&this_process));
    IS_FIRST_COPY.store(true, Relaxed);
    LINES.store(1, Relaxed);
    CALLS_TO_SKIP.store(0, Relaxed);
    true
}

/// For each component of the job, Slurm calls `slurm_spank_init_post_opt` once for each line, and
/// that calls this.
pub fn is_first_after_options() -> bool {
    host::set_own_variable(STARTED_VARIABLE, None);
    if !IS_FIRST_COPY.load(Relaxed) {
        return false;
    }
    if CALLS_TO_SKIP.load(Relaxed) > 0 {
        CALLS_TO_SKIP.fetch_sub(1, Relaxed);
        return false;
    }
    CALLS_TO_SKIP.store(LINES.load(Relaxed) - 1, Relaxed);
    true
}
