//! In slurmstepd, once for each step: decides whether its tasks may start, and what they are told.
//! Most steps need only their job's verdict. The helper sees to the others.

use std::time::{Duration, Instant};

use gpu_mode_job::exit::Exit;
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::plugin_args::Args;
use gpu_mode_job::step::Step;
use gpu_mode_job::text::message;
use gpu_mode_job::verdict::Verdict;

use crate::helper::{self, HelperResult};
use crate::{Host, report};

/// Slurm cannot end a step while slurmstepd is in our hook, and drains the node if a cancel takes
/// longer than `UnkillableStepTimeout`, which is 60 seconds by default.
const HELPER_LIMIT: Duration = Duration::from_secs(45);

/// How long a script waits for its other nodes. The helper waits about ten seconds each time.
const WAIT_LIMIT: Duration = Duration::from_secs(3600);
const WAITS_LIMIT: u32 = 360;

/// Why a step does not start. Each has the line that the user is told.
#[derive(Debug)]
pub enum NoStart {
    Refused(String),
    /// The script has to [`keep_waiting`] for the job's other nodes.
    NotYet(String),
}

/// What the tasks of a step that may start are told.
#[derive(Debug, Default)]
pub struct StepStart {
    pub in_force: Option<JobMode>,
    /// With `mps`, the helper's list of the job's GPUs, from which each task's are named.
    pub mps_gpus: Option<String>,
    /// The minor numbers of the GPUs that have the mode.
    pub minors: Vec<u32>,
    /// Lines for the user.
    pub notices: Vec<String>,
}

/// The installed helper stands in for a broken `helper=`, since only a helper can hold back a script
/// or tell Slurm of a refusal.
fn run_helper(
    host: &dyn Host,
    args: &Args,
    job_id: u32,
    words: &[&str],
    limit: Duration,
) -> HelperResult {
    let start = Instant::now();
    let mut result = helper::run(host, &helper::program(host, args), words, limit);
    if let (Err(cause), Some(_), Some(left)) =
        (&result, &args.helper, limit.checked_sub(start.elapsed()))
    {
        report(host, job_id, cause);
        result = helper::run(host, &helper::installed_program(host), words, left);
    }
    result.inspect_err(|cause| report(host, job_id, cause))
}

fn needs_helper(host: &dyn Host, step: &Step, verdict: Option<&Verdict>) -> bool {
    let Some(verdict) = verdict else {
        // Slurm has skipped our prolog, the verdict was removed, or the job started before gpu-mode
        // was switched on.
        return step.names_mode() || step.has_gpus;
    };
    !step.is_allowed_by(verdict)
        || step.question(verdict).is_some()
        || step.has_gpus_unknown_to_prolog(verdict)
        || verdict
            .unset_gpu(|minor| host.access_to_gpu(minor))
            .is_some()
        || verdict.status().in_force == Some(JobMode::Mps)
}

fn ask_helper(
    host: &dyn Host,
    args: &Args,
    step: &Step,
    verdict: Option<&Verdict>,
) -> HelperResult {
    let step_words = step.to_words();
    let mut words = vec!["step", "--"];
    words.extend(step_words.iter().map(String::as_str));
    let result = run_helper(host, args, step.job_id, &words, HELPER_LIMIT);
    if let Some(verdict) = verdict.filter(|verdict| result.is_err() && step.has_unmet_mode(verdict))
    {
        // The helper may have left a request with the daemon, which must not set that mode later.
        host.jobs()
            .change_or_assume(verdict, &Verdict::overtake_requests);
    }
    result
}

/// Whether nothing is at stake for this step, so that it starts even if no helper works.
fn is_unconcerned(step: &Step, verdict: Option<&Verdict>) -> bool {
    !step.has_waited
        && verdict.map_or(!step.names_mode(), |verdict| {
            step.is_allowed_by(verdict) && !verdict.status().is_due_mode()
        })
}

/// Goes by the verdict as it is now, since the job may have lost its mode while the helper ran.
fn start_by_verdict(
    host: &dyn Host,
    step: &Step,
    verdict: Option<Verdict>,
    mps_gpus: Option<String>,
) -> Result<StepStart, String> {
    let lost_mode =
        || "this job lost its mode while the step was starting; submit it again".to_owned();
    let verdict = verdict.ok_or_else(lost_mode)?;
    let status = verdict.status();
    if let Some(refusal) = status.refusal() {
        return Err(refusal.text.clone());
    }
    if !step.is_allowed_by(&verdict)
        || (status.in_force == Some(JobMode::Mps)) != mps_gpus.is_some()
    {
        return Err(lost_mode());
    }
    let mut notices = Vec::new();
    if !status.notices.is_empty() && host.jobs().first_to_tell(step.job_id) {
        notices.extend(
            status
                .notices
                .iter()
                .map(|notice| message(&verdict.facts().node, notice)),
        );
    }
    Ok(StepStart {
        in_force: status.in_force,
        mps_gpus,
        minors: status
            .device_check
            .iter()
            .flat_map(|check| check.set.clone())
            .collect(),
        notices,
    })
}

fn node_name(host: &dyn Host, verdict: Option<&Verdict>) -> String {
    verdict.map_or_else(|| host.hostname(), |verdict| verdict.facts().node.clone())
}

fn admit(host: &dyn Host, args: &Args, step: &Step) -> Result<StepStart, NoStart> {
    let before = host.jobs().read(step.job_id);
    let refused =
        |cause: String| NoStart::Refused(message(&node_name(host, before.as_ref()), &cause));
    let (mut verdict, mut mps_gpus) = (before.clone(), None);
    if needs_helper(host, step, before.as_ref()) {
        match ask_helper(host, args, step, before.as_ref()) {
            Ok(Exit::StepRefused(line)) => return Err(NoStart::Refused(line)),
            Ok(Exit::StillWaiting(line)) => return Err(NoStart::NotYet(line)),
            Ok(Exit::Tell(list)) => mps_gpus = Some(list),
            Err(cause) if !is_unconcerned(step, before.as_ref()) => return Err(refused(cause)),
            Ok(_) | Err(_) => {}
        }
        verdict = host.jobs().read(step.job_id);
    }
    if verdict.is_none() && is_unconcerned(step, before.as_ref()) {
        return Ok(StepStart::default());
    }
    start_by_verdict(host, step, verdict, mps_gpus).map_err(refused)
}

pub fn decide(host: &dyn Host, args: &Args, step: &Step) -> Result<StepStart, NoStart> {
    if !args.disabled {
        return admit(host, args, step);
    }
    // A job that got its mode before the plugin was switched off still has it.
    let verdict = host.jobs().read(step.job_id);
    let drops_mode = verdict
        .as_ref()
        .map_or(step.names_mode(), |it| step.has_unmet_mode(it));
    let plain = Step {
        job_mode: None,
        step_mode: None,
        has_gpus: false,
        ..step.clone()
    };
    let mut start = admit(host, args, &plain)?;
    if drops_mode {
        let node = node_name(host, verdict.as_ref());
        start.notices.push(message(
            &node,
            "switched off on this node; no GPU is changed",
        ));
    }
    Ok(start)
}

/// This can take long, so it is for the script's own task, which Slurm can end at any time.
pub fn keep_waiting(host: &dyn Host, args: &Args, step: Step) -> Result<StepStart, NoStart> {
    let (step, start) = (
        Step {
            has_waited: true,
            ..step
        },
        Instant::now(),
    );
    for _ in (0..WAITS_LIMIT).take_while(|_| start.elapsed() < WAIT_LIMIT) {
        match decide(host, args, &step) {
            Err(NoStart::NotYet(_)) => {}
            answer => return answer,
        }
    }
    let node = node_name(host, host.jobs().read(step.job_id).as_ref());
    let text = "cannot learn whether the job's other nodes have its mode; submit it again";
    Err(NoStart::Refused(message(&node, text)))
}
