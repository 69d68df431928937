//! The SPANK prolog: begins the job's verdict, and has the helper settle it.

use gpu_mode_job::plugin_args::Args;
use gpu_mode_job::verdict::{State, Stop, Verdict, requested_mode};

use crate::helper;
use crate::{HookResult, Host, node_fault, report};
use gpu_mode_job::exit::Exit;

pub fn run(host: &dyn Host, args: &Args) -> HookResult {
    let fresh = Verdict::from_spank_prolog(&|name| host.variable(name), host.process_id());
    let Some(fresh) = fresh.filter(|_| !args.disabled) else {
        return Ok(());
    };
    let jobs = host.jobs();
    let _at_work = jobs.prolog_lock();
    // Even a CPU job gets a verdict: its tasks may carry the mode of another component of a
    // heterogeneous job. If it cannot be stored, the helper finds that out too, and says why.
    let _ = jobs.begin(&fresh);
    if fresh.status().state == State::Running {
        return Ok(());
    }
    let setting = args.on_node_fault.name();
    let words = ["prolog", "--on-node-fault", setting];
    let program = helper::program(host, args);
    let result = helper::run(host, &program, &words, helper::HOOK_LIMIT).or_else(|cause| {
        // Refusing the job is less work than serving it, and may succeed where that has failed.
        report(host, fresh.facts().job_id, &cause);
        let words = ["failed-prolog", setting, &cause];
        helper::run(
            host,
            &helper::installed_program(host),
            &words,
            helper::HOOK_LIMIT,
        )
    });
    match result {
        Ok(Exit::NodeFault(fault)) => node_fault(host, &fault),
        Ok(_) => Ok(()),
        Err(cause) => {
            let verdict = jobs.begin(&fresh).unwrap_or(fresh);
            finish_alone(host, args, &verdict, &cause)
        }
    }
}

/// With no helper at work, nobody can say whether the job is due a mode, or tell the
/// controller that it is refused.
fn finish_alone(host: &dyn Host, args: &Args, verdict: &Verdict, broken: &str) -> HookResult {
    let (text, stop) = match requested_mode(&|name| host.variable(name)) {
        Ok(_) => (broken.to_owned(), Stop::Requeue),
        Err(junk) => (junk.to_string(), Stop::Fail),
    };
    let refuse_unless_settled = |verdict: &mut Verdict| {
        if verdict.status().state != State::Running {
            verdict.refuse_job(&text, stop.clone());
        }
    };
    let verdict = host
        .jobs()
        .change_or_assume(verdict, &refuse_unless_settled);
    let Some(refusal) = verdict.status().refusal() else {
        return Ok(());
    };
    let line = format!("cannot stop the refused job yet: {broken}");
    report(host, verdict.facts().job_id, &line);
    match &refusal.stop {
        Some(stop) if stop.fails_hook_if_untold(args.on_node_fault) => {
            node_fault(host, &refusal.text)
        }
        _ => Ok(()),
    }
}
