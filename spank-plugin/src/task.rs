//! At the start of each task: lets it run, or tells the user why not. Failing here drains nothing.

use std::fs::File;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use gpu_mode_common::device_check::unset_gpu_cause;
use gpu_mode_common::jobs::Jobs;
use gpu_mode_common::mode::Mode;
use gpu_mode_common::plugin_args::Args;
use gpu_mode_common::text::message;
use gpu_mode_common::verdict::{Outcome, Verdict, default_missed};

use crate::helper::{self, Ending};
use crate::host::{self, Spank, Task};
use crate::submit::{IN_FORCE_VARIABLE, JOB_VARIABLE, STEP_VARIABLE};
use crate::{Failed, HookResult, node};

const LOCK_RETRY: Duration = Duration::from_millis(5);

/// What the task's environment says. The user can forge it, so it can only ask for a mode or stop their own task.
struct Wishes {
    job: Option<String>,
    step: Option<String>,
}

impl Wishes {
    /// A mode that is wished for and is not the job's. The job's variable counts only if the prolog may have missed
    /// it: in a heterogeneous job it can be another component's.
    fn unmet(&self, verdict: &Verdict) -> Option<&str> {
        let wishes = [
            self.job.as_deref().filter(|_| verdict.hearsay),
            self.step.as_deref(),
        ];
        wishes.into_iter().flatten().find(|wish| {
            !wish
                .parse::<Mode>()
                .is_ok_and(|mode| Some(mode) == verdict.named)
        })
    }
}

#[derive(Debug, PartialEq, Eq)]
enum Decision {
    Run,
    Refuse(String),
    AskHelper,
}

fn decide(verdict: Option<&Verdict>, wishes: &Wishes, step_id: u32) -> Decision {
    let Some(verdict) = verdict else {
        return if wishes.job.is_some() || wishes.step.is_some() {
            Decision::AskHelper
        } else {
            Decision::Run
        };
    };
    match (&verdict.outcome, &verdict.refused_step) {
        (Outcome::Refused(cause), _) => Decision::Refuse(cause.clone()),
        (Outcome::Pending, _) if verdict.named.is_some() => Decision::AskHelper,
        _ if wishes.unmet(verdict).is_none() => Decision::Run,
        (_, Some((step, cause))) if *step == step_id => Decision::Refuse(cause.clone()),
        _ => Decision::AskHelper,
    }
}

/// Returns the job's lock. Where there can be none, as on a full disk, the helper is still asked, and says why.
fn wait_for_turn(jobs: &Jobs, job_id: u32) -> Result<Option<File>, String> {
    let Ok(file) = jobs.step_lock(job_id) else {
        return Ok(None);
    };
    let deadline = Instant::now() + helper::JOB_LIMIT;
    while Instant::now() < deadline {
        match host::try_lock(&file) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::sleep(LOCK_RETRY),
            _ => return Ok(Some(file)),
        }
    }
    Err("another step of this job is still waiting for its mode; try again".to_owned())
}

/// Has the helper settle the matter. The tasks of a step queue here, and all but the first find it settled.
fn ask_helper(
    jobs: &Jobs,
    args: &Args,
    task: &Task,
    wishes: &Wishes,
) -> Result<Option<Verdict>, String> {
    let _turn = wait_for_turn(jobs, task.job_id)?;
    let [job_id, step_id, uid] =
        [task.job_id, task.step_id, task.uid].map(|number| number.to_string());
    let job_mode = wishes.job.as_deref().unwrap_or_default();
    // A step can bring its job's mode and name one too, so the helper may be needed for each.
    for helper_runs_left in [2, 1, 0] {
        let verdict = jobs.read(task.job_id);
        match decide(verdict.as_ref(), wishes, task.step_id) {
            Decision::Run => return Ok(verdict),
            Decision::Refuse(cause) => return Err(cause),
            Decision::AskHelper if helper_runs_left == 0 => break,
            Decision::AskHelper => {}
        }
        let wish = verdict
            .as_ref()
            .and_then(|verdict| wishes.unmet(verdict))
            .unwrap_or_default();
        match helper::run(
            args,
            &["step", "--", &job_id, &step_id, &uid, job_mode, wish],
            &[],
            helper::JOB_LIMIT,
        ) {
            Ending::Done(cause) if cause.is_empty() => {}
            Ending::Done(cause) | Ending::NodeFault(cause) => return Err(cause),
            Ending::Broken(cause) => {
                node::report(task.job_id, &format!("refused: {cause}"));
                return Err(cause);
            }
        }
    }
    Err("the helper did not settle this step's mode; tell your admin".to_owned())
}

/// Stops a task that can open a GPU which was not set for its job. With a default, it runs and is told of no mode.
fn check_devices(
    jobs: &Jobs,
    args: &Args,
    task: &Task,
    verdict: Verdict,
) -> Result<Verdict, String> {
    let unset_gpu = verdict
        .device_check
        .as_ref()
        .and_then(|check| check.unset_gpu(host::access_to_gpu));
    let Some(minor) = unset_gpu else {
        return Ok(verdict);
    };
    let cause = unset_gpu_cause(minor);
    // The helper puts this on record and has the GPUs put back. The task's own fate does not depend on that.
    let _turn = wait_for_turn(jobs, task.job_id)?;
    let [job_id, step_id, minor] =
        [task.job_id, task.step_id, minor].map(|number| number.to_string());
    if let Ending::Broken(why) = helper::run(
        args,
        &["unset-gpu", &job_id, &step_id, &minor],
        &[],
        helper::JOB_LIMIT,
    ) {
        node::report(task.job_id, &format!("{cause}; {why}"));
    }
    match verdict.named {
        Some(_) => Err(cause),
        None => Ok(Verdict {
            in_force: None,
            notices: vec![default_missed(&cause)],
            ..verdict
        }),
    }
}

pub fn start(spank: &Spank, args: &Args) -> HookResult {
    let wishes = Wishes {
        job: spank.task_variable(JOB_VARIABLE),
        step: spank.task_variable(STEP_VARIABLE),
    };
    let task = spank.task().ok_or(Failed)?;
    let jobs = Jobs::default();
    let verdict = jobs.read(task.job_id);
    let node = verdict
        .as_ref()
        .map_or_else(host::hostname, |verdict| verdict.node.clone());

    let admitted = match decide(verdict.as_ref(), &wishes, task.step_id) {
        Decision::Run => Ok(verdict),
        Decision::Refuse(cause) => Err(cause),
        Decision::AskHelper if args.disabled => {
            if task.local_id == 0 {
                host::tell_user(&message(
                    &node,
                    "switched off on this node; no GPU is changed",
                ));
            }
            Ok(verdict)
        }
        Decision::AskHelper => ask_helper(&jobs, args, &task, &wishes),
    };
    let checked =
        admitted.and_then(|verdict| check_devices(&jobs, args, &task, verdict.unwrap_or_default()));
    let verdict = checked.map_err(|cause| {
        if task.local_id == 0 {
            host::tell_user(&message(&node, &cause));
        }
        Failed
    })?;

    // Not before now, so that a second line in plugstack.conf cannot admit a task that an optional one refused.
    spank.set_task_variable(STEP_VARIABLE, None);
    spank.set_task_variable(IN_FORCE_VARIABLE, verdict.in_force.map(Mode::name));
    if !verdict.notices.is_empty() && jobs.first_to_tell(task.job_id) {
        verdict
            .notices
            .iter()
            .for_each(|notice| host::tell_user(&message(&node, notice)));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::Decision::{AskHelper, Refuse, Run};
    use super::*;

    #[test]
    fn a_task_runs_only_with_the_mode_that_was_asked_for() {
        let verdict = |named, outcome| {
            Some(Verdict {
                named,
                outcome,
                ..Verdict::default()
            })
        };
        let p2p = Some(Mode::P2p);
        let step_refused = |step| {
            Some(Verdict {
                refused_step: Some((step, "no".into())),
                ..Verdict::default()
            })
        };
        for (verdict, job, step, expected) in [
            (None, None, None, Run),
            (None, Some("p2p"), None, AskHelper),
            (None, None, Some("p2p"), AskHelper),
            (verdict(p2p, Outcome::Run), Some("p2p"), None, Run),
            (verdict(p2p, Outcome::Run), None, Some("shared"), Run),
            (
                verdict(p2p, Outcome::Run),
                None,
                Some("exclusive"),
                AskHelper,
            ),
            (verdict(p2p, Outcome::Pending), None, None, AskHelper),
            (
                verdict(p2p, Outcome::Refused("why".into())),
                None,
                None,
                Refuse("why".into()),
            ),
            (verdict(None, Outcome::Pending), None, None, Run),
            (verdict(None, Outcome::Run), Some("p2p"), None, Run),
            (verdict(None, Outcome::Run), None, Some("junk"), AskHelper),
            (step_refused(4), None, Some("p2p"), Refuse("no".into())),
            (step_refused(3), None, Some("p2p"), AskHelper),
            (step_refused(4), None, None, Run),
            (
                Some(Verdict {
                    hearsay: true,
                    ..Verdict::default()
                }),
                Some("p2p"),
                None,
                AskHelper,
            ),
        ] {
            let wishes = Wishes {
                job: job.map(Into::into),
                step: step.map(Into::into),
            };
            assert_eq!(
                decide(verdict.as_ref(), &wishes, 4),
                expected,
                "{verdict:?} {job:?} {step:?}"
            );
        }
    }
}
