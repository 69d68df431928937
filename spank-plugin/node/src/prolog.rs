//! The SPANK prolog: begins the job's verdict, and has the helper settle it.

use gpu_mode_common::cause::Cause;
use gpu_mode_common::consequence::Asker;
use gpu_mode_common::plugin_args::Args;
use gpu_mode_common::verdict::{Owed, State, Verdict, requested_mode};

use crate::helper::{self, HelperResult};
use crate::{HookResult, Host, node_fault, report, stopping};

pub fn run(host: &dyn Host, args: &Args) -> HookResult {
    let fresh = Verdict::from_spank_prolog(&|name| host.variable(name), host.process_id());
    let Some(fresh) = fresh.filter(|_| !args.disabled) else {
        return Ok(());
    };
    let jobs = host.jobs();
    let _at_work = jobs.prolog_lock();
    // The helper of version 0.1.0 would take a stored verdict for one that had been checked.
    let is_junk = requested_mode(&|name| host.variable(name)).is_err();
    // Even a CPU job gets a verdict: its tasks may carry the mode of another component of a
    // heterogeneous job. If it cannot be stored, the helper finds that out too, and says why.
    if !is_junk {
        let _ = jobs.begin(&fresh);
    }
    if fresh.status().state == State::Running {
        return Ok(());
    }
    let words = ["prolog", "--on-node-fault", args.on_node_fault.name()];
    match helper::run_hook(host, args, &words, helper::JOB_LIMIT) {
        HelperResult::Done(_) => Ok(()),
        HelperResult::NodeFault(fault) => node_fault(host, &fault),
        HelperResult::Broken(cause) => {
            let verdict = jobs.begin(&fresh).unwrap_or(fresh);
            finish_without_helper(host, args, &verdict, &cause)
        }
    }
}

/// Settles a verdict that the helper has left pending, and tells Slurm what is owed, whoever
/// refused the job.
fn finish_without_helper(
    host: &dyn Host,
    args: &Args,
    verdict: &Verdict,
    broken: &str,
) -> HookResult {
    let (cause, asker, text) = match requested_mode(&|name| host.variable(name)) {
        Ok(None) => (Cause::Internal, Asker::JobWithoutMode, broken.to_owned()),
        Ok(Some(_)) => (Cause::Internal, Asker::JobWithMode, broken.to_owned()),
        Err(junk) => (Cause::BadValue, Asker::JobWithMode, junk.to_string()),
    };
    let owed = Owed::after(cause, asker, args.on_node_fault);
    let settle = |verdict: &mut Verdict| match (&verdict.status().state, owed) {
        (State::Pending, Some(owed)) => verdict.refuse_job(&text, owed),
        (State::Pending, None) => verdict.run_without_mode(None),
        (State::Refused(refusal), Some(owed)) => verdict.refuse_job(&refusal.text.clone(), owed),
        (State::Refused(_), None) | (State::Running, _) => {}
    };
    let verdict = host.jobs().change_or_assume(verdict, &settle);
    let job_id = verdict.facts().job_id;
    let Some(refusal) = verdict.status().refusal() else {
        if verdict.status().in_force.is_none() {
            report(
                host,
                job_id,
                &format!("runs with no default mode: {broken}"),
            );
        }
        return Ok(());
    };
    report(host, job_id, &format!("refused: {}", refusal.text));
    stopping::stop_job_without_helper(host, job_id);
    match refusal.owed {
        Some(Owed::Drain(_)) => node_fault(host, &refusal.text),
        _ => Ok(()),
    }
}
