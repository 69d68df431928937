//! `gpu-mode epilog`: revokes the verdict and has the daemon put the job's GPUs back.
//!
//! It passes on nothing but the job id. An epilog's GPU variables can be wrong or missing.

use std::path::Path;

use gpu_mode_common::RUN_DIR;
use gpu_mode_common::jobs::Jobs;
use gpu_mode_common::verdict::{Verdict, variable};

use crate::{Ending, aftermath};
use gpu_mode_shared::client::Control;
use gpu_mode_shared::ledger::Ledger;
use gpu_mode_shared::problem::Cause;
use gpu_mode_shared::protocol::Request;

pub fn run() -> Ending {
    let Some(job) = Verdict::from_prolog(variable) else {
        return Ending::NoJob;
    };
    let job_id = job.job_id;
    let in_ledger = |ledger: Ledger| {
        ledger
            .holdings
            .iter()
            .any(|holding| holding.job.id.job_id == job_id)
    };
    if !Jobs::default().end(job_id) && !Ledger::load(Path::new(RUN_DIR)).is_ok_and(in_ledger) {
        return Ending::Done;
    }
    match Control::open().and_then(|mut daemon| {
        daemon.have_done(&Request::Restore {
            job_id,
            admin: None,
        })
    }) {
        // The mark stays, and the daemon acts on it when it is back.
        Err(problem) => Ending::Trouble(problem),
        Ok(records) => match records
            .into_iter()
            .find(|record| record.cause == Some(Cause::RestoreFailed))
        {
            None => Ending::Done,
            Some(record) => {
                let problem = Cause::RestoreFailed.says(record.reason.unwrap_or_default());
                aftermath::drain(&job, &problem);
                Ending::NodeFault(problem)
            }
        },
    }
}
