//! `gpu-mode epilog`: ends the verdict and has the daemon put the job's GPUs back.
//!
//! It passes on nothing but the job id. An epilog's GPU variables can be wrong or missing.

use gpu_mode_core::audit::{Event, GpuChange, Record};
use gpu_mode_core::consequence::Caller;
use gpu_mode_core::ledger::Holding;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::Request;
use gpu_mode_job::exit::Exit;
use gpu_mode_job::plugin_args::OnNodeFault;
use gpu_mode_job::verdict::Verdict;

use crate::system::System;
use crate::{refusal, start_mps};

pub fn run(system: &dyn System) -> Exit {
    let Some(job) = Verdict::from_prolog(&|name| system.variable(name)) else {
        return Exit::NoJob;
    };
    let (jobs, job) = (system.jobs(), job.facts());
    let job_id = job.job_id;
    jobs.end(job_id);
    start_mps::remove(system, job_id);
    let may_hold_gpus =
        jobs.is_marked(job_id) || system.ledger().is_ok_and(|ledger| ledger.has_job(job_id));
    if !may_hold_gpus {
        return Exit::Done;
    }

    let report = system.have_done(&Request::Restore {
        job_id,
        admin: None,
    });
    if let Some(problem) = &report.problem {
        log_what_is_left(system, job_id, problem);
    }
    let drains =
        |problem: &Problem| refusal::drains(problem, Caller::Epilog, OnNodeFault::default());
    if let Some(reason) = refusal::problems_in(&report.records).find(drains) {
        let drained = refusal::drain(system, Some(job), &job.node, &reason);
        if let Err(error) = drained {
            system.log_error(
                job_id,
                &format!("cannot tell the controller why this node drains: {error}"),
            );
        }
        return Exit::NodeFault(reason.to_string());
    }
    report
        .problem
        .map_or(Exit::Done, |problem| Exit::Tell(problem.to_string()))
}

/// With `PrologFlags=RunInJob`, Slurm 24.11 to 25.11 now and then starts an epilog as the job's
/// user, because another thread of slurmstepd has just dropped its privileges. That is no fault of
/// the node, so the job is treated as one whose epilog never ran.
pub fn without_root(system: &dyn System) -> Exit {
    let Some(job) = Verdict::from_prolog(&|name| system.variable(name)) else {
        return Exit::NoJob;
    };
    let text = "the epilog was not run as root; any GPUs that the job holds go back with the next \
                job on them, or with `gpu-mode reconcile`";
    system.log_error(job.facts().job_id, text);
    Exit::Tell(text.to_owned())
}

fn failed_restore(holding: &Holding, problem: &Problem) -> Record {
    let mut record =
        Record::new(Event::Restore, &holding.owner, Some(holding.grant())).failed(problem);
    for gpu in &holding.gpus {
        let mode = Some(holding.mode_while_held(gpu));
        record.gpus.push(GpuChange {
            pending: true,
            ..GpuChange::new(&gpu.id, mode, mode)
        });
    }
    record
}

/// The mark stays, and the daemon acts on it when it is back. Until then, the system log says which
/// GPUs are left changed.
fn log_what_is_left(system: &dyn System, job_id: u32, problem: &Problem) {
    for holding in system.ledger().unwrap_or_default().holdings {
        if holding.owner.id().job_id() == Some(job_id) && !holding.is_share {
            system.log_record(&failed_restore(&holding, problem));
        }
    }
}
