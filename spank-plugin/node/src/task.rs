//! At the start of each task: lets it run, or tells the user why not. Failing here drains nothing.

use std::fs::File;
use std::time::Duration;

use gpu_mode_job::device_check::unset_gpu_cause;
use gpu_mode_job::lock::{self, Attempt, LockKind};
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::plugin_args::Args;
use gpu_mode_job::stopping::Caller;
use gpu_mode_job::text::message;
use gpu_mode_job::verdict::{Known, Verdict};

use crate::helper::{self, HelperResult};
pub use crate::stopping::BatchJob;
use crate::{Failed, Host, mps, report, stopping};

const LOCK_RETRY: Duration = Duration::from_millis(5);
const NO_STAGE_LOCK: &str =
    "this step cannot be kept in its mode, which another step has set; try again";
const MPS_LOST: &str = "this job lost its MPS while the task was starting";

/// The task that is about to start.
#[derive(Clone, Debug, Default)]
pub struct Task {
    pub job_id: u32,
    pub step_id: u32,
    pub uid: u32,
    /// Counted from 0 on each node.
    pub local_id: u32,
    /// The modes in the task's environment. The user can forge them, so they can only ask for a
    /// mode or stop the task.
    pub job_mode: Option<String>,
    pub step_mode: Option<String>,
    /// Its slurmstepd has the stage lock for `step_mode`.
    pub holds_stage: bool,
    pub has_gpus: bool,
    /// Only for the batch step.
    pub batch_job: Option<BatchJob>,
}

impl Task {
    fn asks_for_mode(&self) -> bool {
        self.job_mode.is_some() || self.step_mode.is_some()
    }

    /// The job's variable counts only if the prolog may have missed it: in a heterogeneous job it
    /// can be another component's.
    fn brought_job_mode(&self, verdict: &Verdict) -> Option<&str> {
        self.job_mode
            .as_deref()
            .filter(|_| verdict.gpus().without_alloc)
    }

    /// Whether a mode that this task is given may end with its step.
    fn is_in_stage(&self, verdict: &Verdict) -> bool {
        self.holds_stage && self.brought_job_mode(verdict).is_none()
    }

    /// Whether the task asks for a mode that another step could take away under it.
    fn lacks_stage_lock(&self, verdict: &Verdict) -> bool {
        let asks = self.step_mode.is_some() || self.brought_job_mode(verdict).is_some();
        asks && verdict.status().is_stage && !self.is_in_stage(verdict)
    }

    /// A mode that the task asks for and is not the job's.
    fn unmet_mode(&self, verdict: &Verdict) -> Option<&str> {
        let job_mode = self.brought_job_mode(verdict);
        let is_the_jobs = |value: &str| {
            value
                .parse()
                .is_ok_and(|mode| Some(mode) == verdict.status().named)
        };
        [job_mode, self.step_mode.as_deref()]
            .into_iter()
            .flatten()
            .find(|value| !is_the_jobs(value))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Decision {
    Run,
    Refuse(String),
    AskHelper,
}

pub fn decide(verdict: Option<&Verdict>, task: &Task) -> Decision {
    let Some(verdict) = verdict else {
        return if task.asks_for_mode() {
            Decision::AskHelper
        } else {
            Decision::Run
        };
    };
    let status = verdict.status();
    let refused_step = status
        .refused_steps
        .iter()
        .find(|step| step.step_id == task.step_id);
    let lacks_lock = task.lacks_stage_lock(verdict);
    match (status.refusal(), refused_step) {
        (Some(refusal), _) => Decision::Refuse(refusal.text.clone()),
        _ if verdict.awaits_mode() => Decision::AskHelper,
        _ if task.unmet_mode(verdict).is_none() && lacks_lock => {
            Decision::Refuse(NO_STAGE_LOCK.to_owned())
        }
        _ if task.unmet_mode(verdict).is_none() => Decision::Run,
        (_, Some(step)) => Decision::Refuse(step.text.clone()),
        _ => Decision::AskHelper,
    }
}

/// Returns the job's lock. Where there can be none, as on a full disk, the helper is still asked,
/// and says why.
fn wait_for_turn(host: &dyn Host, job_id: u32) -> Result<Option<File>, String> {
    let Ok(file) = host.jobs().step_lock(job_id) else {
        return Ok(None);
    };
    let deadline = host.now() + helper::JOB_LIMIT;
    loop {
        let attempt = lock::try_lock(&file, LockKind::Exclusive);
        if attempt.ok() != Some(Attempt::Busy) {
            return Ok(Some(file));
        }
        let now = host.now();
        if now > deadline {
            return Err(
                "another step of this job is still waiting for its mode; try again".to_owned(),
            );
        }
        host.sleep(LOCK_RETRY);
    }
}

fn run_helper_for_step(
    host: &dyn Host,
    args: &Args,
    task: &Task,
    verdict: Option<&Verdict>,
) -> Result<(), String> {
    let [job_id, step_id, uid] =
        [task.job_id, task.step_id, task.uid].map(|number| number.to_string());
    let job_mode = task.job_mode.as_deref().unwrap_or_default();
    let unmet_mode = verdict
        .and_then(|verdict| task.unmet_mode(verdict))
        .unwrap_or_default();
    let words = ["step", "--", &job_id, &step_id, &uid, job_mode, unmet_mode];
    let is_in_stage = verdict.is_some_and(|verdict| task.is_in_stage(verdict));
    let result = if is_in_stage {
        helper::run_in_stage(host, args, &words)
    } else {
        helper::run(host, args, &words)
    };
    match result {
        HelperResult::Done(cause) if cause.is_empty() => Ok(()),
        HelperResult::Done(cause) | HelperResult::NodeFault(cause) => Err(cause),
        HelperResult::Broken(cause) => {
            report(host, task.job_id, &format!("refused: {cause}"));
            if let Some(verdict) = verdict {
                host.jobs().change_or_assume(verdict, &|verdict| {
                    verdict.refuse_step(task.step_id, &cause)
                });
            }
            Err(cause)
        }
    }
}

/// Has the helper settle the matter. The tasks of a step queue here, and all but the first find it
/// settled.
fn ask_helper(host: &dyn Host, args: &Args, task: &Task) -> Result<Option<Verdict>, String> {
    let _turn = wait_for_turn(host, task.job_id)?;
    // A step can bring its job's mode and name one too, so the helper may be needed for each.
    for helper_runs_left in [2, 1, 0] {
        let verdict = host.jobs().read(task.job_id);
        match decide(verdict.as_ref(), task) {
            Decision::Run => return Ok(verdict),
            Decision::Refuse(cause) => return Err(cause),
            Decision::AskHelper if helper_runs_left == 0 => break,
            Decision::AskHelper => run_helper_for_step(host, args, task, verdict.as_ref())?,
        }
    }
    Err("the helper did not settle this step's mode; tell your admin".to_owned())
}

/// What a task that may start is told.
#[derive(Default)]
pub struct Admission {
    pub in_force: Option<JobMode>,
    /// With `mps`, the helper's answer, from which the task's GPUs are named.
    pub mps: Option<String>,
    notices: Vec<String>,
}

/// For after a wait, in which the job may have been refused, or have lost its mode or its verdict.
fn check_again(host: &dyn Host, job_id: u32, admission: Admission) -> Result<Admission, String> {
    let now = host.jobs().read(job_id);
    let status = now.as_ref().map(Verdict::status);
    if let Some(refusal) = status.and_then(|status| status.refusal()) {
        return Err(refusal.text.clone());
    }
    let in_force = status.and_then(|status| status.in_force);
    match admission.in_force {
        told if told == in_force => Ok(admission),
        Some(JobMode::Mps) => Err(MPS_LOST.to_owned()),
        _ => Ok(Admission {
            in_force: None,
            ..admission
        }),
    }
}

/// Without its daemon, CUDA would silently run without MPS.
fn check_mps(
    host: &dyn Host,
    args: &Args,
    task: &Task,
    admission: Admission,
) -> Result<Admission, String> {
    if admission.in_force != Some(JobMode::Mps) {
        return Ok(admission);
    }
    let _turn = wait_for_turn(host, task.job_id)?;
    let answer = mps::serve_step(host, args, task.job_id, task.step_id);
    let admission = check_again(host, task.job_id, admission)?;
    Ok(Admission {
        mps: Some(answer?),
        ..admission
    })
}

/// Stops a task that can open a GPU which was not set for its job.
fn check_devices(
    host: &dyn Host,
    args: &Args,
    task: &Task,
    verdict: &Verdict,
) -> Result<Admission, String> {
    let status = verdict.status();
    let unset_gpu = status
        .device_check
        .as_ref()
        .and_then(|check| check.unset_gpu(|minor| host.access_to_gpu(minor)));
    let Some(minor) = unset_gpu else {
        return Ok(Admission {
            in_force: status.in_force,
            mps: None,
            notices: status.notices.clone(),
        });
    };
    let cause = unset_gpu_cause(minor);
    // The helper puts this on record and has the GPUs put back. The task's own fate does not depend
    // on that.
    let _turn = wait_for_turn(host, task.job_id)?;
    let [job_id, step_id, minor] =
        [task.job_id, task.step_id, minor].map(|number| number.to_string());
    let result = helper::run(host, args, &["unset-gpu", &job_id, &step_id, &minor]);
    if let HelperResult::Broken(why) = result {
        report(host, task.job_id, &format!("{cause}; {why}"));
    }
    Err(cause)
}

/// For a job that names no mode, and whose prolog Slurm has skipped. Only a script is sure to be its
/// job's first task: any other may be of a job that started before gpu-mode was switched on.
fn check_for_missed_default(host: &dyn Host, args: &Args, task: &Task) -> Result<(), String> {
    if args.disabled || task.batch_job.is_none() || !task.has_gpus {
        return Ok(());
    }
    let [job_id, step_id, uid] =
        [task.job_id, task.step_id, task.uid].map(|number| number.to_string());
    match helper::run(host, args, &["step", "--", &job_id, &step_id, &uid, "", ""]) {
        HelperResult::Done(cause) if !cause.is_empty() => Err(cause),
        _ => Ok(()),
    }
}

/// Slurm tells the prolog of no GPU if it has scheduled the job after a restart of the controller, and
/// before the node has registered again.
fn check_for_untold_gpus(
    host: &dyn Host,
    args: &Args,
    task: &Task,
    verdict: &Verdict,
) -> Result<(), String> {
    let gpus = verdict.gpus();
    if args.disabled
        || !task.has_gpus
        || !gpus.positions.is_empty()
        || gpus.known == Known::NotAtAll
    {
        return Ok(());
    }
    let _turn = wait_for_turn(host, task.job_id)?;
    let [job_id, step_id] = [task.job_id, task.step_id].map(|number| number.to_string());
    match helper::run(host, args, &["untold-gpus", &job_id, &step_id]) {
        HelperResult::Done(cause) if !cause.is_empty() => Err(cause),
        HelperResult::Broken(cause) if verdict.status().is_due_mode() => Err(cause),
        _ => Ok(()),
    }
}

/// An error is the line that the user is told.
fn admit(
    host: &dyn Host,
    args: &Args,
    task: &Task,
    stored: Option<Verdict>,
    node: &str,
) -> Result<Admission, String> {
    let from_this_node = |cause: String| message(node, &cause);
    let verdict = match decide(stored.as_ref(), task) {
        Decision::Run => stored,
        Decision::Refuse(cause) => return Err(from_this_node(cause)),
        Decision::AskHelper if args.disabled => {
            if task.local_id == 0 && task.asks_for_mode() {
                host.tell_user(&message(
                    node,
                    "switched off on this node; no GPU is changed",
                ));
            }
            stored
        }
        Decision::AskHelper => ask_helper(host, args, task).map_err(from_this_node)?,
    };
    let Some(verdict) = verdict else {
        check_for_missed_default(host, args, task).map_err(from_this_node)?;
        return Ok(Admission::default());
    };
    check_for_untold_gpus(host, args, task, &verdict).map_err(from_this_node)?;
    let admission = check_devices(host, args, task, &verdict).map_err(from_this_node)?;
    let admission = check_mps(host, args, task, admission).map_err(from_this_node)?;
    let Some(job) = task.batch_job else {
        return Ok(admission);
    };
    stopping::check_batch_job(host, args, &verdict, job)?;
    check_again(host, task.job_id, admission).map_err(from_this_node)
}

/// Tells the user, and then tells Slurm what the verdict may still owe, which can end this process.
fn refuse(host: &dyn Host, args: &Args, task: &Task, line: &str) {
    host.tell_user(line);
    let verdict = host.jobs().read(task.job_id);
    if verdict.is_some_and(|verdict| verdict.status().owed().is_some()) {
        let caller = if task.batch_job.is_some() {
            Caller::BatchStep
        } else {
            Caller::Step
        };
        stopping::stop_job(host, args, task.job_id, caller);
    }
}

pub fn start(host: &dyn Host, args: &Args, task: &Task) -> Result<Admission, Failed> {
    let jobs = host.jobs();
    let stored = jobs.read(task.job_id);
    let node = match &stored {
        Some(verdict) => verdict.facts().node.clone(),
        None => host.hostname(),
    };
    let admission = match admit(host, args, task, stored, &node) {
        Ok(admission) => admission,
        Err(line) => {
            if task.local_id == 0 {
                refuse(host, args, task, &line);
            }
            return Err(Failed);
        }
    };
    let shows_notices = !admission.notices.is_empty() && jobs.first_to_tell(task.job_id);
    if shows_notices {
        for notice in &admission.notices {
            host.tell_user(&message(&node, notice));
        }
    }
    Ok(admission)
}

#[cfg(test)]
mod tests {
    use gpu_mode_job::verdict::{Facts, Gpus, Granted, Owed};

    use super::Decision::{AskHelper, Refuse, Run};
    use super::*;

    fn pending(named: Option<JobMode>) -> Option<Verdict> {
        Some(Verdict::without_prolog(Facts::default(), named))
    }

    fn running_then(
        named: Option<JobMode>,
        transition: impl FnOnce(&mut Verdict),
    ) -> Option<Verdict> {
        let mut verdict = pending(named)?;
        verdict.grant(0, &Granted::default()).unwrap();
        transition(&mut verdict);
        Some(verdict)
    }

    #[test]
    fn a_step_joins_a_stage_only_with_its_lock() {
        let stage = Granted {
            named: Some(JobMode::P2p),
            is_stage: true,
            ..Granted::default()
        };
        let verdict = running_then(None, |it| it.grant(0, &stage).unwrap());
        for (step_mode, holds_stage, expected) in [
            (Some("p2p"), true, Run),
            (Some("p2p"), false, Refuse(NO_STAGE_LOCK.into())),
            (Some("exclusive"), true, AskHelper),
            (None, false, Run),
        ] {
            let task = Task {
                step_mode: step_mode.map(Into::into),
                holds_stage,
                ..Task::default()
            };
            assert_eq!(decide(verdict.as_ref(), &task), expected, "{task:?}");
        }
    }

    #[test]
    fn a_task_runs_only_with_the_mode_that_was_asked_for() {
        let p2p = Some(JobMode::P2p);
        let running = |named| running_then(named, |_| {});
        let refused = running_then(p2p, |it| it.refuse_job("why", Owed::Fail));
        let steps_refused = |steps: &[u32]| {
            running_then(None, |it| {
                steps.iter().for_each(|step| it.refuse_step(*step, "no"))
            })
        };
        let without_alloc = running_then(None, |it| {
            it.learn_gpus(Gpus {
                without_alloc: true,
                ..Gpus::default()
            })
        });
        for (verdict, job, step, expected) in [
            (None, None, None, Run),
            (None, Some("p2p"), None, AskHelper),
            (None, None, Some("p2p"), AskHelper),
            (running(p2p), Some("p2p"), None, Run),
            (running(p2p), None, Some("shared"), Run),
            (running(p2p), None, Some("exclusive"), AskHelper),
            (pending(p2p), None, None, AskHelper),
            (refused, None, None, Refuse("why".into())),
            (pending(None), None, None, Run),
            (running(None), Some("p2p"), None, Run),
            (running(None), None, Some("junk"), AskHelper),
            (
                steps_refused(&[4, 5]),
                None,
                Some("p2p"),
                Refuse("no".into()),
            ),
            (steps_refused(&[3]), None, Some("p2p"), AskHelper),
            (steps_refused(&[4]), None, None, Run),
            (without_alloc, Some("p2p"), None, AskHelper),
        ] {
            let task = Task {
                step_id: 4,
                job_mode: job.map(Into::into),
                step_mode: step.map(Into::into),
                ..Task::default()
            };
            assert_eq!(
                decide(verdict.as_ref(), &task),
                expected,
                "{verdict:?} {job:?} {step:?}"
            );
        }
    }
}
