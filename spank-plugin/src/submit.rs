//! In `sbatch`, `salloc` and `srun`: checks the option and hands it to Slurm.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use gpu_mode_job::mode::JobMode;
use gpu_mode_job::mps;
use gpu_mode_job::plugin_args::Args;
use gpu_mode_job::variable;
use gpu_mode_job::{DISABLED_CONTROL_NAME, JOB_CONTROL_NAME};
use gpu_mode_node::{Failed, HookResult};

use crate::host::{self, Context, OptionCallback, Spank};
use crate::listing;

/// The job's mode in its own environment. Slurm derives the name from [`JOB_CONTROL_NAME`].
pub const JOB_VARIABLE: &str = "SLURM_SPANK_GPU_MODE";
/// The mode that a step names. Slurm passes `SLURM_*` variables on even with `--export=NONE`.
pub const STEP_VARIABLE: &str = "SLURM_STEP_GPU_MODE";
/// The mode in force, for tasks to read.
pub const IN_FORCE_VARIABLE: &str = "SLURM_JOB_GPU_MODE";

const GPU_MODE: c_int = 0;
const GPU_CMODE: c_int = 1;

/// A mode kept between hooks without a lock.
struct Slot(AtomicU8);

impl Slot {
    const fn empty() -> Slot {
        Slot(AtomicU8::new(u8::MAX))
    }

    fn get(&self) -> Option<JobMode> {
        JobMode::ALL
            .into_iter()
            .find(|mode| *mode as u8 == self.0.load(Relaxed))
    }

    fn replace(&self, mode: Option<JobMode>) -> Option<JobMode> {
        let old = self.get();
        self.0
            .store(mode.map_or(u8::MAX, |mode| mode as u8), Relaxed);
        old
    }
}

/// The option of the component being read. Slurm reads a heterogeneous job one component at a time.
static OPTION: Slot = Slot::empty();
static FROM_VARIABLE: Slot = Slot::empty();
/// One bit for each mode that a component of this `srun` has named so far, and one for none.
static STEP_MODES: AtomicU8 = AtomicU8::new(0);

fn fail(text: &str) -> Failed {
    host::log_error(&format!("gpu-mode: {text}"));
    Failed
}

fn program_is(name: &str) -> bool {
    host::program_name().contains(name)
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
    if listing::is_first_to_start() {
        offer_options(spank, args, callback);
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
    OPTION.replace(Some(value.parse().map_err(|bad| fail(&format!("{bad}")))?));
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
    let option = OPTION.replace(None);
    if let Some(value) = variable(name) {
        host::set_own_variable(name, None);
        match value.parse() {
            Ok(mode) => drop(FROM_VARIABLE.replace(Some(mode))),
            Err(bad) if option.is_none() => return Err(fail(&format!("{name}: {bad}"))),
            Err(_) => {}
        }
    }
    Ok(option.or(FROM_VARIABLE.get()))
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
fn name_step_mode(mode: Option<JobMode>, in_job: bool) -> HookResult {
    let bit = mode.map_or(1, |mode| 2 << mode as u8);
    let mixed = STEP_MODES.fetch_or(bit, Relaxed) & !bit != 0;
    if mixed
        && (in_job
            || std::env::args_os().any(|word| word.as_encoded_bytes().starts_with(b"--jobid")))
    {
        return Err(fail(
            "the components of one step cannot differ in --gpu-mode; name the modes on the job",
        ));
    }
    host::set_own_variable(STEP_VARIABLE, mode.filter(|_| !mixed).map(JobMode::name));
    Ok(())
}

pub fn after_options(spank: &Spank, args: &Args) -> HookResult {
    let context = host::context();
    if !listing::is_first_after_options() {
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

    let in_job = context == Context::Srun
        && variable("SLURM_JOB_ID")
            .or(variable("SLURM_JOBID"))
            .is_some();
    name_step_mode(mode.filter(|_| context == Context::Srun), in_job)?;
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
        mps::inherited(&variable).for_each(|name| host::set_own_variable(name, None));
    }
    if !spank.set_for_prolog(JOB_CONTROL_NAME, job_mode.as_deref()) && mode.is_some() {
        return Err(fail(
            "this command cannot pass a mode on to the job; submit with sbatch, salloc or srun",
        ));
    }
    Ok(())
}
