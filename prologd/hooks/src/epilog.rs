//! `gpu-mode epilog`: revokes the verdict and has the daemon put the job's GPUs back.
//!
//! It passes on nothing but the job id. An epilog's GPU variables can be wrong or missing.

use gpu_mode_core::audit::{Event, GpuChange, Record};
use gpu_mode_core::ledger::Holding;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::Request;
use gpu_mode_job::consequence::{Asker, OnNodeFault};
use gpu_mode_job::stopping::Caller;
use gpu_mode_job::verdict::{Owed, Verdict};

use crate::exit::Exit;
use crate::mps_hooks;
use crate::surroundings::Surroundings;
use crate::tell_slurm;

pub fn run(on: &dyn Surroundings) -> Exit {
    let Some(job) = Verdict::from_prolog(&|name| on.variable(name)) else {
        return Exit::NoJob;
    };
    let (jobs, job) = (on.jobs(), job.facts());
    let job_id = job.job_id;
    // A requeue ends the step that asked for it, which may not have excluded this node yet.
    let verdict = jobs.read(job_id);
    if let Some(verdict) = verdict.filter(|verdict| verdict.status().owed() == Some(Owed::Requeue))
    {
        let _ = tell_slurm::stop_job(on, &verdict, Caller::Other);
    }
    jobs.end(job_id);
    mps_hooks::remove(on, job_id);
    on.remove_left_cgroups();
    let may_hold_gpus =
        jobs.is_marked(job_id) || on.ledger().is_ok_and(|ledger| ledger.has_job(job_id));
    if !may_hold_gpus {
        return Exit::Done;
    }

    let report = on.have_done(&Request::Restore {
        job_id,
        admin: None,
    });
    if let Some(problem) = &report.problem {
        log_what_is_left(on, job_id, problem);
    }
    if let Some(reason) =
        tell_slurm::reason_to_drain(&report.records, Asker::Epilog, OnNodeFault::default())
    {
        let drained = tell_slurm::drain(on, Some(job), &job.node, &reason);
        if let Err(error) = drained {
            on.log_error(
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
pub fn without_root(on: &dyn Surroundings) -> Exit {
    let Some(job) = Verdict::from_prolog(&|name| on.variable(name)) else {
        return Exit::NoJob;
    };
    let text = "the epilog was not run as root; any GPUs that the job holds go back with the next \
                job on them, or with `gpu-mode reconcile`";
    on.log_error(job.facts().job_id, text);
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
fn log_what_is_left(on: &dyn Surroundings, job_id: u32, problem: &Problem) {
    for holding in on.ledger().unwrap_or_default().holdings {
        if holding.owner.id().job_id() == Some(job_id) && !holding.guest {
            on.log_record(&failed_restore(&holding, problem));
        }
    }
}
