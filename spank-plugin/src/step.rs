//! A step's way through slurmstepd: it is decided once, as root, while Slurm holds its tasks back.
//! Each task then only reads the answer. A script that has long to wait for the job's other nodes does
//! that in its own task.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use gpu_mode_job::jobs::Jobs;
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::plugin_args::Args;
use gpu_mode_job::step::{BATCH_STEP_ID, EXTERN_STEP_ID, Step};
use gpu_mode_job::text::{message, printable};
use gpu_mode_job::{IN_FORCE_VARIABLE, mps, wait};
use gpu_mode_node::step::{self, NoStart, StepStart};
use gpu_mode_node::{Failed, HookResult};

use crate::host::{self, Spank};
use crate::real_host::RealHost;
use crate::submit::{JOB_VARIABLE, STEP_VARIABLE};
use crate::{task_mps, task_sharing};

/// The tasks are forked before the step is decided, so the answer reaches them through a file that
/// they have inherited. It is `key=value` lines, and lets them start if it ends in [`START`].
static ANSWER: OnceLock<File> = OnceLock::new();
const START: &str = "start";
/// The whole answer for a script that has to wait longer than slurmstepd may.
const WAIT: &str = "wait";
/// More than slurmstepd takes to decide.
const ANSWER_LIMIT: Duration = Duration::from_secs(120);

/// Slurm's limit for a heterogeneous job.
const MOST_COMPONENTS: u32 = 128;

/// Only slurmstepd's main thread touches this.
static STAGE_LOCK: Mutex<Option<File>> = Mutex::new(None);

/// Slurm calls the deciding hook once for each task, and every hook once for each line that lists us.
static IS_DECIDED: AtomicBool = AtomicBool::new(false);
static HAS_TOLD_USER: AtomicBool = AtomicBool::new(false);

/// In slurmstepd, before the tasks are forked. What fails here refuses the step later, where that
/// drains nothing.
pub fn prepare(spank: &Spank) -> Option<()> {
    let _ = ANSWER.set(host::file_in_memory()?);
    let verdict = Jobs::default().read(spank.job_id()?);
    let has_mps = verdict.is_some_and(|it| it.status().in_force == Some(JobMode::Mps));
    if has_mps && spank.step_id() != Some(EXTERN_STEP_ID) {
        task_mps::name_daemon(spank);
    }
    let mode = spank.task_variable(STEP_VARIABLE)?.parse().ok()?;
    *STAGE_LOCK.try_lock().ok()? = Jobs::default().join_stage(spank.job_id()?, mode);
    Some(())
}

/// Slurm sets these variables over any of the user's. Only a heterogeneous job has the numbered ones.
fn node_list(spank: &Spank) -> String {
    let own = spank.long_task_variable("SLURM_JOB_NODELIST");
    let of_component =
        |number| spank.long_task_variable(&format!("SLURM_JOB_NODELIST_HET_GROUP_{number}"));
    let others = (1..MOST_COMPONENTS).map_while(of_component);
    Vec::from_iter(own.into_iter().chain(others)).join(",")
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
        node_list: match step_id {
            BATCH_STEP_ID => node_list(spank),
            _ => String::new(),
        },
        has_gpus: gpus.is_some(),
        job_mode: spank.task_variable(JOB_VARIABLE),
        step_mode: spank.task_variable(STEP_VARIABLE),
        holds_stage_lock: STAGE_LOCK.try_lock().is_ok_and(|lock| lock.is_some()),
        has_waited: false,
    })
}

fn write_answer(spank: &Spank, answer: Result<StepStart, NoStart>) -> Option<()> {
    let mut text = String::new();
    match answer {
        Ok(start) => {
            text.extend(start.notices.iter().map(|line| format!("tell={line}\n")));
            text.extend(start.in_force.map(|mode| format!("mode={mode}\n")));
            text.extend(start.mps_gpus.map(|list| format!("mps={list}\n")));
            text.extend(start.minors.iter().map(|minor| format!("minor={minor}\n")));
            // Slurm has not yet narrowed this down to a task's own.
            let steps_gpus = spank.long_task_variable(mps::DEVICES_VARIABLE);
            text.extend(steps_gpus.map(|list| format!("gpus={}\n", printable(&list))));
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

/// In slurmstepd, after a task has been forked. The extern step runs nothing of the user's.
pub fn decide(spank: &Spank, args: &Args) -> HookResult {
    if IS_DECIDED.swap(true, Relaxed) {
        return Ok(());
    }
    if let Some(step) = describe(spank).filter(|step| step.step_id != EXTERN_STEP_ID) {
        write_answer(spank, step::decide(&RealHost, args, &step));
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
        let script = describe(spank).ok_or(Failed)?;
        write_answer(spank, step::keep_waiting(&RealHost, args, script));
    }
    Ok(())
}

/// Sets the task's variables for its mode. Returns the notices for the user, or why it cannot start.
fn give_mode(spank: &Spank, answer: &str) -> Result<Vec<&'static str>, &'static str> {
    let values = |key| {
        answer
            .lines()
            .filter_map(move |line| line.strip_prefix(key))
    };
    let value = |key| values(key).next();
    let mut notices = Vec::new();
    spank.set_task_variable(STEP_VARIABLE, None);
    spank.set_task_variable(IN_FORCE_VARIABLE, value("mode="));
    let steps_gpus = value("gpus=").unwrap_or_default();
    task_sharing::take_flag_back(spank, steps_gpus)?;
    if value("mode=") == Some(JobMode::P2p.name()) && spank.is_first_task() {
        let minors = Vec::from_iter(values("minor=").filter_map(|minor| minor.parse().ok()));
        notices.extend(task_sharing::notice_of_hidden_peers(steps_gpus, &minors));
    }
    match value("mps=") {
        Some(jobs_gpus) => notices.extend(task_mps::lead_to_daemon(spank, jobs_gpus)?),
        None => task_mps::forget_inherited(spank),
    }
    Ok(notices)
}

/// In each task, as the user. A failure here fails the step and drains nothing.
pub fn start_task(spank: &Spank, _: &Args) -> HookResult {
    let may_tell = !HAS_TOLD_USER.swap(true, Relaxed);
    let answer = read_answer().unwrap_or_default();
    if may_tell && spank.task_id() == Some(0) {
        let lines = answer.lines().filter_map(|line| line.strip_prefix("tell="));
        lines.for_each(host::tell_user);
    }
    if answer.lines().last() != Some(START) {
        return Err(Failed);
    }
    let line = |text| {
        let node = spank.long_task_variable("SLURMD_NODENAME");
        message(&node.unwrap_or_else(host::hostname), text)
    };
    match give_mode(spank, &answer) {
        Ok(notices) if may_tell && spank.is_first_task() => {
            notices.iter().for_each(|text| host::tell_user(&line(text)));
        }
        Ok(_) => {}
        Err(refusal) => {
            let job_id = spank.job_id().unwrap_or_default();
            host::syslog(&format!("gpu-mode: job {job_id}: {refusal}"));
            host::tell_user(&line(refusal));
            return Err(Failed);
        }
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
