//! Has the helper see to the MPS daemon of a job that has one. No other job gets further than its
//! verdict.

use gpu_mode_job::cause::Cause;
use gpu_mode_job::consequence::Asker;
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::mps;
use gpu_mode_job::plugin_args::Args;
use gpu_mode_job::stopping::{Caller, EXTERN_STEP_ID};
use gpu_mode_job::verdict::{Owed, Verdict};

use crate::helper::{self, HelperResult};
use crate::{Host, report, stopping};

fn run_helper(host: &dyn Host, args: &Args, job_id: u32, step_id: u32) -> HelperResult {
    let [job, step] = [job_id, step_id].map(|number| number.to_string());
    let result = helper::run(host, args, &["mps-step", &job, &step]);
    if let HelperResult::Broken(cause) = &result {
        report(host, job_id, cause);
    }
    result
}

/// The helper's answer if the daemon works, and otherwise why not.
pub(crate) fn serve_step(
    host: &dyn Host,
    args: &Args,
    job_id: u32,
    step_id: u32,
) -> Result<String, String> {
    match run_helper(host, args, job_id, step_id) {
        HelperResult::Done(answer) if mps::is_ready(&answer) => Ok(answer),
        HelperResult::Done(cause)
        | HelperResult::NodeFault(cause)
        | HelperResult::Broken(cause) => Err(cause),
    }
}

/// After the prolog, and before any task or login. The helper stops a job whose daemon does not
/// start, since a failure here would hold it.
pub fn extern_step_starts(host: &dyn Host, args: &Args, job_id: u32) {
    let Some(verdict) = host.jobs().read(job_id) else {
        return;
    };
    if verdict.status().in_force != Some(JobMode::Mps) {
        return;
    }
    // A helper that has done its work here prints nothing.
    let (HelperResult::Done(cause) | HelperResult::NodeFault(cause) | HelperResult::Broken(cause)) =
        run_helper(host, args, job_id, EXTERN_STEP_ID);
    if !cause.is_empty() {
        refuse_without_helper(host, args, &verdict, &cause);
    }
}

fn refuse_without_helper(host: &dyn Host, args: &Args, verdict: &Verdict, broken: &str) {
    if let Some(owed) = Owed::after(Cause::Internal, Asker::JobAfterProlog, args.on_node_fault) {
        host.jobs()
            .change_or_assume(verdict, &|verdict| verdict.refuse_job(broken, owed));
        stopping::stop_job(host, args, verdict.facts().job_id, Caller::Prolog);
    }
}
