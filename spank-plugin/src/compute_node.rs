//! Connects the hooks of a compute node to the real Slurm and kernel.

use std::fs::File;
use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use gpu_mode_job::device_check::Access;
use gpu_mode_job::jobs::Jobs;
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::mps;
use gpu_mode_job::plugin_args::Args;
use gpu_mode_job::stopping::{BATCH_STEP_ID, EXTERN_STEP_ID};
use gpu_mode_node::task::{self, BatchJob, Task};
use gpu_mode_node::{Failed, HookResult, Host, ProgramEnd};

use crate::host::{self, Spank};
use crate::submit::{IN_FORCE_VARIABLE, JOB_VARIABLE, STEP_VARIABLE};

/// Only slurmstepd's main thread touches this, which is also the one that forks the tasks. They
/// close the file when they start their program.
static STAGE_LOCK: Mutex<Option<File>> = Mutex::new(None);

/// Kept from one hook of a task to the next, which both run in the task's own process.
static MPS_ANSWER: Mutex<Option<String>> = Mutex::new(None);

pub struct RealHost;

impl Host for RealHost {
    fn jobs(&self) -> Jobs {
        Jobs::default()
    }

    fn variable(&self, name: &str) -> Option<String> {
        gpu_mode_job::variable(name)
    }

    fn process_id(&self) -> u32 {
        std::process::id()
    }

    fn hostname(&self) -> String {
        host::hostname()
    }

    fn plugin_folder(&self) -> String {
        // A site may have put only a link to the plugin where Slurm looks.
        let loaded = host::plugin_file();
        let mut folder = std::fs::canonicalize(&loaded).unwrap_or_else(|_| loaded.into());
        folder.pop();
        folder.to_string_lossy().into_owned()
    }

    fn run(
        &self,
        words: &[&str],
        environment: &[String],
        limit: Duration,
    ) -> io::Result<ProgramEnd> {
        host::child::run(words, environment, limit)
    }

    fn access_to_gpu(&self, minor: u32) -> Access {
        host::access_to_gpu(minor)
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn sleep(&self, length: Duration) {
        std::thread::sleep(length);
    }

    fn tell_user(&self, line: &str) {
        host::tell_user(line);
    }

    fn log_error(&self, line: &str) {
        host::log_error(line);
    }

    fn syslog(&self, line: &str) {
        host::syslog(line);
    }
}

fn batch_job(spank: &Spank) -> BatchJob {
    // Slurm sets this for a batch script, over any variable of the user's.
    let nodes = spank.task_variable("SLURM_JOB_NUM_NODES");
    BatchJob {
        nodes: nodes.and_then(|text| text.parse().ok()).unwrap_or(u32::MAX),
    }
}

/// In slurmstepd, before any task of the step.
pub fn start_step(spank: &Spank) -> Option<()> {
    let mode = spank.task_variable(STEP_VARIABLE)?.parse().ok()?;
    let mut lock = STAGE_LOCK.try_lock().ok()?;
    *lock = Jobs::default().join_stage(spank.job_id()?, mode);
    Some(())
}

/// Once the step's processes are gone. slurmstepd may then wait for other nodes for long.
pub fn end_step(_: &Spank, _: &Args) -> HookResult {
    if let Ok(mut lock) = STAGE_LOCK.try_lock() {
        *lock = None;
    }
    Ok(())
}

pub fn start_task(spank: &Spank, args: &Args) -> HookResult {
    let ids = spank.task().ok_or(Failed)?;
    let is_script = ids.step_id == BATCH_STEP_ID;
    // Slurm sets or removes this, over any variable of the user's.
    let gpus = if is_script {
        "SLURM_JOB_GPUS"
    } else {
        "SLURM_STEP_GPUS"
    };
    let task = Task {
        has_gpus: spank.task_variable(gpus).is_some(),
        job_mode: spank.task_variable(JOB_VARIABLE),
        step_mode: spank.task_variable(STEP_VARIABLE),
        holds_stage: STAGE_LOCK.try_lock().is_ok_and(|lock| lock.is_some()),
        batch_job: is_script.then(|| batch_job(spank)),
        ..ids
    };
    let admission = task::start(&RealHost, args, &task)?;
    // Not before now, so that a second line in plugstack.conf cannot admit a task that an optional
    // one refused.
    spank.set_task_variable(STEP_VARIABLE, None);
    spank.set_task_variable(IN_FORCE_VARIABLE, admission.in_force.map(JobMode::name));
    // A step can bring another job's, or another component's.
    mps::inherited(&|name| spank.task_variable(name))
        .for_each(|name| spank.set_task_variable(name, None));
    if admission.mps.is_some() {
        for (name, value) in mps::variables(&task.job_id) {
            spank.set_task_variable(name, Some(&value));
        }
        *MPS_ANSWER.try_lock().map_err(|_| Failed)? = admission.mps;
    }
    Ok(())
}

/// As the user, once Slurm has bound the task to its GPUs.
pub fn name_tasks_gpus(spank: &Spank, _: &Args) -> HookResult {
    let Some(answer) = MPS_ANSWER
        .try_lock()
        .ok()
        .and_then(|mut answer| answer.take())
    else {
        return Ok(());
    };
    let from_slurm = spank.long_task_variable(mps::DEVICES_VARIABLE, &mut [0; 1024]);
    let can_open = |minor| host::access_to_gpu(minor) != Access::Denied;
    if let Some(uuids) = mps::visible_devices(&answer, from_slurm.as_deref(), &can_open) {
        spank.set_task_variable(mps::DEVICES_VARIABLE, Some(&uuids));
    }
    Ok(())
}

/// In slurmstepd. The extern step has no task, and comes here once.
pub fn after_fork(spank: &Spank, args: &Args) -> HookResult {
    if let (Some(job_id), Some(EXTERN_STEP_ID)) = (spank.job_id(), spank.step_id()) {
        gpu_mode_node::mps::extern_step_starts(&RealHost, args, job_id);
    }
    Ok(())
}
