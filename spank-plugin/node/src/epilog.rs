//! The SPANK epilog: revokes the job's verdict, and has the helper see to its GPUs. It runs under
//! `disabled=yes` too, for the jobs that started before.

use gpu_mode_job::plugin_args::Args;
use gpu_mode_job::stopping::Caller;
use gpu_mode_job::verdict::Owed;

use crate::helper::{self, HelperResult};
use crate::{HookResult, Host, node_fault, report, stopping};

pub fn run(host: &dyn Host, args: &Args) -> HookResult {
    let job_id = host.variable("SLURM_JOB_ID").and_then(|id| id.parse().ok());
    let Some(job_id) = job_id else { return Ok(()) };
    let jobs = host.jobs();
    let verdict = jobs.read(job_id);
    // A requeue ends the step that asked for it, which may not have excluded this node yet.
    if verdict
        .as_ref()
        .is_some_and(|it| it.status().owed() == Some(Owed::Requeue))
    {
        stopping::stop_job(host, args, job_id, Caller::Other);
    }
    // The mark comes first, so the daemon restores at its next chance even if the helper never
    // runs.
    jobs.end(job_id);
    let is_marked = jobs.is_marked(job_id);
    if verdict.is_some() && !is_marked {
        return Ok(());
    }
    match helper::run_hook(host, args, &["epilog"], helper::JOB_LIMIT) {
        HelperResult::NodeFault(fault) => return node_fault(host, &fault),
        HelperResult::Broken(cause) if is_marked => report(
            host,
            job_id,
            &format!("restore left to the daemon: {cause}"),
        ),
        HelperResult::Broken(_) | HelperResult::Done(_) => {}
    }
    Ok(())
}
