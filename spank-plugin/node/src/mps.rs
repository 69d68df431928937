//! Has the helper see to the MPS daemon of a job that has one. No other job gets further than its
//! verdict.

use gpu_mode_common::mode::JobMode;
use gpu_mode_common::mps;
use gpu_mode_common::plugin_args::Args;
use gpu_mode_common::stopping::EXTERN_STEP_ID;

use crate::helper::{self, HelperResult};
use crate::{Host, report};

/// The helper's answer if the daemon works, and otherwise why not.
pub(crate) fn serve_step(
    host: &dyn Host,
    args: &Args,
    job_id: u32,
    step_id: u32,
) -> Result<String, String> {
    let [job, step] = [job_id, step_id].map(|number| number.to_string());
    match helper::run(host, args, &["mps-step", &job, &step]) {
        HelperResult::Done(answer) if mps::is_ready(&answer) => Ok(answer),
        HelperResult::Done(cause) | HelperResult::NodeFault(cause) => Err(cause),
        HelperResult::Broken(cause) => {
            report(host, job_id, &cause);
            Err(cause)
        }
    }
}

/// After the prolog, and before any task or login. The helper stops a job whose daemon does not
/// start, since a failure here would hold it.
pub fn extern_step_starts(host: &dyn Host, args: &Args, job_id: u32) {
    let in_force = host
        .jobs()
        .read(job_id)
        .and_then(|verdict| verdict.status().in_force);
    if in_force == Some(JobMode::Mps) {
        let _ = serve_step(host, args, job_id, EXTERN_STEP_ID);
    }
}
