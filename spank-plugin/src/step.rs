//! A step's way through slurmstepd: it is decided once, as root, while Slurm holds its tasks back.
//! Each task then only reads the answer. A script that has long to wait for the job's other nodes does
//! that in its own task.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use gpu_mode_job::device_check::{self, Access};
use gpu_mode_job::jobs::Jobs;
use gpu_mode_job::plugin_args::Args;
use gpu_mode_job::step::{BATCH_STEP_ID, EXTERN_STEP_ID, Step};
use gpu_mode_job::{mps, wait};
use gpu_mode_node::step::{self, NoStart, StepStart};
use gpu_mode_node::{Failed, HookResult};

use crate::host::{self, Spank};
use crate::real_host::RealHost;
use crate::submit::{IN_FORCE_VARIABLE, JOB_VARIABLE, STEP_VARIABLE};

/// The tasks are forked before the step is decided, so the answer reaches them through a file that
/// they have inherited. It is `key=value` lines, and lets them start if it ends in [`START`].
static ANSWER: OnceLock<File> = OnceLock::new();
const START: &str = "start";
/// The whole answer for a script that has to wait longer than slurmstepd may.
const WAIT: &str = "wait";
/// More than slurmstepd takes to decide.
const ANSWER_LIMIT: Duration = Duration::from_secs(120);

/// Only slurmstepd's main thread touches this.
static STAGE_LOCK: Mutex<Option<File>> = Mutex::new(None);

/// Slurm calls the deciding hook once for each task, and every hook once for each line that lists us.
static IS_DECIDED: AtomicBool = AtomicBool::new(false);
static HAS_TOLD_USER: AtomicBool = AtomicBool::new(false);

/// In slurmstepd, before the tasks are forked. What fails here refuses the step later, where that
/// drains nothing.
pub fn prepare(spank: &Spank) -> Option<()> {
    let _ = ANSWER.set(host::file_in_memory()?);
    let mode = spank.task_variable(STEP_VARIABLE)?.parse().ok()?;
    *STAGE_LOCK.try_lock().ok()? = Jobs::default().join_stage(spank.job_id()?, mode);
    Some(())
}

fn describe(spank: &Spank) -> Option<Step> {
    let step_id = spank.step_id()?;
    // Slurm sets or removes these two, over any variable of the user's.
    let nodes = spank.task_variable("SLURM_JOB_NUM_NODES");
    let gpus = spank.task_variable(match step_id {
        BATCH_STEP_ID => "SLURM_JOB_GPUS",
        _ => "SLURM_STEP_GPUS",
    });
    Some(Step {
        job_id: spank.job_id()?,
        step_id,
        uid: spank.uid()?,
        nodes: nodes.and_then(|text| text.parse().ok()).unwrap_or(u32::MAX),
        has_gpus: gpus.is_some(),
        job_mode: spank.task_variable(JOB_VARIABLE),
        step_mode: spank.task_variable(STEP_VARIABLE),
        holds_stage_lock: STAGE_LOCK.try_lock().is_ok_and(|lock| lock.is_some()),
        has_waited: false,
    })
}

fn write_answer(answer: Result<StepStart, NoStart>) -> Option<()> {
    let mut text = String::new();
    match answer {
        Ok(start) => {
            text.extend(start.notices.iter().map(|line| format!("tell={line}\n")));
            text.extend(start.in_force.map(|mode| format!("mode={mode}\n")));
            text.extend(start.mps_gpus.map(|list| format!("mps={list}\n")));
            text += START;
        }
        Err(NoStart::Refused(line)) => text = format!("tell={line}\n"),
        Err(NoStart::NotYet(line)) => {
            host::tell_user(&line);
            text += WAIT;
        }
    }
    // A later answer is longer than `WAIT`, and so covers it.
    ANSWER.get()?.write_all_at(text.as_bytes(), 0).ok()
}

/// In slurmstepd, after a task has been forked. The extern step has no task, and comes here once.
pub fn decide(spank: &Spank, args: &Args) -> HookResult {
    if IS_DECIDED.swap(true, Relaxed) {
        return Ok(());
    }
    match describe(spank) {
        Some(step) if step.step_id == EXTERN_STEP_ID => {
            step::extern_step_starts(&RealHost, args, step.job_id)
        }
        Some(step) => drop(write_answer(step::decide(&RealHost, args, &step))),
        None => {}
    }
    Ok(())
}

fn read_answer() -> Option<String> {
    let file = ANSWER.get()?;
    let mut bytes = vec![0; file.metadata().ok()?.len() as usize];
    file.read_exact_at(&mut bytes, 0).ok()?;
    String::from_utf8(bytes).ok()
}

/// In each task, as root, and perhaps before slurmstepd has decided. By the time of its answer, it has
/// also moved the task to its cgroup, so a helper is not left behind in an earlier one.
pub fn hold_script_back(spank: &Spank, args: &Args) -> HookResult {
    if spank.step_id() != Some(BATCH_STEP_ID) {
        return Ok(());
    }
    wait::until(ANSWER_LIMIT, wait::SHORT_PAUSE, || {
        read_answer().is_none_or(|answer| !answer.is_empty())
    });
    if read_answer().as_deref() == Some(WAIT) {
        write_answer(step::keep_waiting(
            &RealHost,
            args,
            describe(spank).ok_or(Failed)?,
        ));
    }
    Ok(())
}

/// MPS numbers the job's GPUs anew, so those that Slurm has bound the task to are named by UUID.
fn lead_to_mps(spank: &Spank, job_id: u32, jobs_gpus: &str) {
    for (name, value) in mps::variables(&job_id) {
        spank.set_task_variable(name, Some(&value));
    }
    let from_slurm = spank.long_task_variable(mps::DEVICES_VARIABLE, &mut [0; 1024]);
    let can_open = |minor| device_check::access_to_gpu(minor) != Access::Denied;
    if let Some(uuids) = mps::visible_devices(jobs_gpus, from_slurm.as_deref(), &can_open) {
        spank.set_task_variable(mps::DEVICES_VARIABLE, Some(&uuids));
    }
}

/// In each task, as the user. A failure here fails the step and drains nothing.
pub fn start_task(spank: &Spank, _: &Args) -> HookResult {
    let answer = read_answer().unwrap_or_default();
    let values = |key| {
        answer
            .lines()
            .filter_map(move |line| line.strip_prefix(key))
    };
    if spank.task_id() == Some(0) && !HAS_TOLD_USER.swap(true, Relaxed) {
        values("tell=").for_each(host::tell_user);
    }
    if answer.lines().last() != Some(START) {
        return Err(Failed);
    }
    spank.set_task_variable(STEP_VARIABLE, None);
    spank.set_task_variable(IN_FORCE_VARIABLE, values("mode=").next());
    // A step can bring the MPS variables of another job, or of another component.
    mps::inherited(&|name| spank.task_variable(name))
        .for_each(|name| spank.set_task_variable(name, None));
    if let Some(jobs_gpus) = values("mps=").next() {
        lead_to_mps(spank, spank.job_id().ok_or(Failed)?, jobs_gpus);
    }
    Ok(())
}

/// Once the step's processes are gone. slurmstepd may then wait for other nodes for long.
pub fn end(_: &Spank, _: &Args) -> HookResult {
    if let Ok(mut lock) = STAGE_LOCK.try_lock() {
        *lock = None;
    }
    Ok(())
}
