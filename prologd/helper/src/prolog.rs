//! `gpu-mode prolog`: gets the job its mode, and writes the verdict that its tasks will read.

use gpu_mode_common::jobs::Jobs;
use gpu_mode_common::verdict::{Outcome, Verdict, default_missed, variable};

use crate::grant::{self, Attempt};
use crate::{Ending, aftermath};
use gpu_mode_shared::client::Control;
use gpu_mode_shared::policy::{Grant, Source};
use gpu_mode_shared::problem::Cause;
use gpu_mode_shared::protocol::Request;
use gpu_mode_slurm::node::Node;

/// `fail_job` is the plugin's `on_node_fault`; a `Prolog=` script goes by what slurmd read.
pub fn run(fail_job: Option<bool>) -> Ending {
    let Some(fresh) = Verdict::from_prolog(variable) else {
        return Ending::NoJob;
    };
    let fail_job = match fail_job.ok_or_else(Node::stored) {
        Ok(fail_job) => fail_job,
        Err(Some(node)) if node.disabled => return Ending::Done,
        Err(node) => node.is_some_and(|node| node.fail_job),
    };
    let jobs = Jobs::default();
    let first_run = fresh.run;
    let mut verdict = jobs.begin(fresh);
    let is_first = verdict.run == first_run;
    if is_first && verdict.held {
        // An earlier run's epilog never got through. If this does not either, the daemon sees the new run's verdict.
        let _ = Control::open().and_then(|mut it| {
            it.ask(&Request::Restore {
                job_id: verdict.job_id,
                admin: None,
            })
        });
    }

    let asked = verdict.named.map(|mode| Grant {
        mode,
        source: Source::Option,
    });
    let result = match verdict.outcome.clone() {
        Outcome::Refused(_) if !is_first => return Ending::Done,
        Outcome::Refused(junk) => {
            let problem = Cause::BadValue.says(junk);
            grant::put_on_record(&verdict, None, &problem);
            Err(problem)
        }
        _ if asked.is_none() && verdict.positions.is_empty() => Ok(()),
        _ => Attempt {
            verdict: &mut verdict,
            asked,
        }
        .run(),
    };
    match &result {
        Ok(()) => verdict.outcome = Outcome::Run,
        Err(problem) => {
            verdict.go_without(problem.text.clone());
            verdict.notices = vec![default_missed(&problem.text)];
        }
    }
    let stored = jobs.write(&verdict);

    match result {
        Err(problem)
            if problem.cause.is_node_fault(asked.is_some())
                && (!fail_job || problem.cause == Cause::RestoreFailed) =>
        {
            aftermath::drain(&verdict, &problem);
            Ending::NodeFault(problem)
        }
        Err(problem) => {
            if matches!(verdict.outcome, Outcome::Refused(_)) {
                aftermath::end_job_soon(&verdict, &problem, stored.is_ok());
            }
            Ending::Trouble(problem)
        }
        Ok(()) => stored.map_or_else(|error| Ending::Trouble(error.into()), |()| Ending::Done),
    }
}
