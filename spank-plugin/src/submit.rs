//! In `sbatch`, `salloc` and `srun`: checks the option and hands it to Slurm.

use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard, PoisonError};

use gpu_mode_job::mode::JobMode;
use gpu_mode_job::mps;
use gpu_mode_job::plugin_args::Args;
use gpu_mode_job::variable;
use gpu_mode_job::{DISABLED_CONTROL_NAME, IN_FORCE_VARIABLE, JOB_CONTROL_NAME};
use gpu_mode_node::{Failed, HookResult};

use crate::host::{self, Context, OptionCallback, Spank};
use crate::{listed_twice, task_sharing};

/// The job's mode in its own environment. Slurm derives the name from [`JOB_CONTROL_NAME`].
pub const JOB_VARIABLE: &str = "SLURM_SPANK_GPU_MODE";
/// The mode that a step names. Slurm passes `SLURM_*` variables on even with `--export=NONE`.
pub const STEP_VARIABLE: &str = "SLURM_STEP_GPU_MODE";

const GPU_MODE: c_int = 0;
const GPU_CMODE: c_int = 1;

/// What is kept from one hook to the next. Slurm reads a heterogeneous job one component at a time.
struct ModesSoFar {
    /// The option of the component that is being read.
    option: Option<JobMode>,
    from_variable: Option<JobMode>,
    /// What each component of this `srun` has named so far.
    step_modes: Vec<Option<JobMode>>,
}

/// Only the command's main thread touches this.
static SEEN: Mutex<ModesSoFar> = Mutex::new(ModesSoFar {
    option: None,
    from_variable: None,
    step_modes: Vec::new(),
});

fn seen() -> MutexGuard<'static, ModesSoFar> {
    SEEN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn fail(text: &str) -> Failed {
    host::log_error(&format!("gpu-mode: {text}"));
    Failed
}

fn program_is(name: &str) -> bool {
    host::program_name().contains(name)
}

fn is_in_job() -> bool {
    variable("SLURM_JOB_ID").is_some() || variable("SLURM_JOBID").is_some()
}

pub fn offer_options(spank: &Spank, args: &Args, callback: OptionCallback) {
    spank.register(
        GPU_MODE,
        c"gpu-mode",
        c"Compute mode of the job's GPUs: p2p (many processes per GPU), exclusive (one process \
          per GPU) or, where the site allows it, mps (many, through NVIDIA's MPS)",
        callback,
    );
    if args.gpu_cmode {
        spank.register(
            GPU_CMODE,
            c"gpu_cmode",
            c"Older name of --gpu-mode: shared, exclusive or prohibited",
            callback,
        );
    }
}

pub fn command_starts(spank: &Spank, args: &Args, callback: OptionCallback) {
    if listed_twice::is_first_to_start() {
        offer_options(spank, args, callback);
        if host::context() == Context::Srun && !args.disabled {
            let jobs_mode = || variable(IN_FORCE_VARIABLE).or(variable(JOB_VARIABLE));
            let mode = variable("SRUN_GPU_MODE").or_else(|| jobs_mode().filter(|_| is_in_job()));
            task_sharing::add_flag(mode);
        }
    }
}

pub fn option_given(option: c_int, value: &str) -> HookResult {
    if program_is("scrontab") {
        return Err(fail(
            "scrontab cannot pass this option on; submit with sbatch, or ask for a site default",
        ));
    }
    // The gpu_cmode plugin takes 1 for exclusive.
    let value = if option == GPU_CMODE && value == "1" {
        "exclusive"
    } else {
        value
    };
    seen().option = Some(value.parse().map_err(|bad| fail(&format!("{bad}")))?);
    Ok(())
}

/// The option, or else the command's variable, which is removed so that a job submitted by this job
/// starts afresh.
fn chosen_mode(context: Context) -> Result<Option<JobMode>, Failed> {
    let name = match context {
        Context::Srun => "SRUN_GPU_MODE",
        _ if program_is("salloc") => "SALLOC_GPU_MODE",
        _ => "SBATCH_GPU_MODE",
    };
    let option = seen().option.take();
    if let Some(value) = variable(name) {
        host::set_own_variable(name, None);
        match value.parse() {
            Ok(mode) => seen().from_variable = Some(mode),
            Err(bad) if option.is_none() => return Err(fail(&format!("{name}: {bad}"))),
            Err(_) => {}
        }
    }
    Ok(option.or(seen().from_variable))
}

/// Slurm's own copies of an option would reach later components and nested jobs, and beat their
/// `#SBATCH` lines.
fn forget_slurms_copies(spank: &Spank) {
    for name in [
        "_SLURM_SPANK_OPTION_gpu_mode_gpu_mode",
        "_SLURM_SPANK_OPTION_gpu_mode_gpu_cmode",
    ] {
        spank.set_for_prolog(name, None);
        host::set_own_variable(name, None);
        host::set_own_variable(&format!("SLURM_SPANK_{name}"), None);
    }
}

/// The components of one `srun` share an environment, so it carries a mode only if they all name
/// the same.
fn name_step_mode(mode: Option<JobMode>, is_step_of_job: bool) -> HookResult {
    let named = &mut seen().step_modes;
    named.push(mode);
    if named.iter().all(|other| *other == mode) {
        host::set_own_variable(STEP_VARIABLE, mode.map(JobMode::name));
        return Ok(());
    }
    if is_step_of_job {
        return Err(fail(
            "the components of one step cannot differ in --gpu-mode; name the modes on the job",
        ));
    }
    // This srun makes a job of its own, whose components each get their mode from their prolog.
    host::set_own_variable(STEP_VARIABLE, None);
    Ok(())
}

fn has_jobid_option() -> bool {
    std::env::args_os().any(|word| word.as_encoded_bytes().starts_with(b"--jobid"))
}

pub fn after_options(spank: &Spank, args: &Args) -> HookResult {
    let context = host::context();
    if !listed_twice::is_first_after_options() {
        return Ok(());
    }
    forget_slurms_copies(spank);
    let mut mode = chosen_mode(context)?;
    if args.disabled && mode.is_some() {
        mode = None;
        spank.set_for_prolog(DISABLED_CONTROL_NAME, Some("1"));
        host::tell_user(
            "gpu-mode: switched off at this site; the option is accepted and no GPU is changed",
        );
    }

    let in_job = context == Context::Srun && is_in_job();
    name_step_mode(
        mode.filter(|_| context == Context::Srun),
        in_job || has_jobid_option(),
    )?;
    // Without PrologFlags=Alloc, a step's launch is what starts the prolog on a new node, and must
    // bring the job's mode.
    let job_mode = if in_job {
        variable(JOB_VARIABLE)
    } else {
        mode.map(|mode| mode.name().to_owned())
    };
    if !in_job {
        host::set_own_variable(JOB_VARIABLE, job_mode.as_deref());
        host::set_own_variable(IN_FORCE_VARIABLE, None);
        for name in mps::inherited(&variable) {
            host::set_own_variable(name, None);
        }
    }
    if !spank.set_for_prolog(JOB_CONTROL_NAME, job_mode.as_deref()) && mode.is_some() {
        return Err(fail(
            "this command cannot pass a mode on to the job; submit with sbatch, salloc or srun",
        ));
    }
    Ok(())
}
