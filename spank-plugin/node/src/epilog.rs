//! The SPANK epilog: ends the job's verdict, and has the helper see to its GPUs. It runs under
//! `disabled=yes` too, for the jobs that started before.

use gpu_mode_job::exit::Exit;
use gpu_mode_job::plugin_args::Args;

use crate::{HookResult, Host, helper, node_fault, report};

pub fn run(host: &dyn Host, args: &Args) -> HookResult {
    let job_id = host.variable("SLURM_JOB_ID").and_then(|id| id.parse().ok());
    let Some(job_id) = job_id else { return Ok(()) };
    let jobs = host.jobs();
    let verdict = jobs.read(job_id);
    // This comes first. It leaves a mark if the job may hold GPUs, on which the daemon restores at its
    // next chance even if the helper never runs.
    jobs.end(job_id);
    let is_marked = jobs.is_marked(job_id);
    if verdict.is_some() && !is_marked {
        return Ok(());
    }
    let program = helper::program(host, args);
    match helper::run(host, &program, &["epilog"], helper::HOOK_LIMIT) {
        Ok(Exit::NodeFault(fault)) => return node_fault(host, &fault),
        Err(cause) if is_marked => report(
            host,
            job_id,
            &format!("restore left to the daemon: {cause}"),
        ),
        Ok(_) | Err(_) => {}
    }
    Ok(())
}
