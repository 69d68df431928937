//! `gpu-mode reconcile`: stops refused jobs that are still here, has the daemon see to the GPUs,
//! and drains the node if that fails.

use std::io;
use std::time::Duration;

use gpu_mode_core::allocation::Allocation;
use gpu_mode_core::consequence::Caller;
use gpu_mode_core::ledger::Ledger;
use gpu_mode_core::owner::RunId;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::{Reconcile, Request};
use gpu_mode_hooks::{RealSystem, System, refusal};
use gpu_mode_job::verdict::{State, Verdict, new_run};
use gpu_mode_slurm::controller::stop_job::Action;
use gpu_mode_slurm::slurmd::setup;

use crate::repairs::Repairs;
use crate::{CommandResult, Output, admin_name, jobs_here};

const CPU_JOBS_CHECKED_AFTER: Duration = Duration::from_secs(24 * 3600);

pub fn run(output: Output) -> CommandResult {
    let repairs = reconcile(&RealSystem::default(), &admin_name()?)?;
    repairs.print(output, "nothing to do")
}

pub fn reconcile(system: &dyn System, admin: &str) -> io::Result<Repairs> {
    let mut repairs = Repairs::default();
    complete_node_record(system, &mut repairs);
    let Sorted {
        running,
        over,
        mps_over,
    } = sort_jobs(system, &mut repairs)?;
    remove_mps(system, &mps_over, &mut repairs);
    stop_refused_jobs(system, &running, &mut repairs);

    let policy = match system.daemons_policy() {
        Ok(policy) => policy,
        Err(problem) => {
            repairs.add(problem.into());
            return Ok(repairs);
        }
    };
    let idle = if policy.baseline.is_some() {
        idle_gpus(system, &over, &mut repairs)
    } else {
        Allocation::default()
    };
    repairs.add(system.have_done(&Request::Reconcile(Reconcile {
        admin: admin.to_owned(),
        over,
        idle,
    })));
    let corrupt = Ledger::check_none_is_set_aside(system.run_dir()).err();
    repairs
        .failures
        .extend(corrupt.as_ref().map(Problem::to_string));
    // What fails here has no hook that could fail.
    let drained = drain_if_called_for(system, &repairs, corrupt);
    if let Err(error) = drained {
        repairs
            .failures
            .push(format!("cannot drain this node: {error}"));
    }
    Ok(repairs)
}

/// Finishes the record of a `slurmd -F` before its first job, so that no later edit of Slurm's
/// files is in the way.
fn complete_node_record(system: &dyn System, repairs: &mut Repairs) {
    let Some(stored) = system
        .stored_node()
        .filter(|node| node.known_name().is_none())
    else {
        return;
    };
    let completed = setup::for_admin(system.run_dir(), &stored);
    if let Err(problem) = completed {
        repairs.remarks.push(problem.to_string());
    }
}

/// The runs that this node knows of.
#[derive(Default)]
struct Sorted {
    running: Vec<RunId>,
    over: Vec<RunId>,
    /// The jobs that are over, and still have an MPS folder.
    mps_over: Vec<u32>,
}

/// Of a job with no GPU and no refusal, a lost epilog leaves only a small file. That is not worth a
/// call to the controller every few minutes.
fn can_wait(verdict: &Verdict) -> bool {
    let age = Duration::from_nanos(new_run().saturating_sub(verdict.facts().run));
    verdict.gpus().positions.is_empty()
        && verdict.status().state == State::Running
        && !verdict.status().daemon_may_hold
        && age < CPU_JOBS_CHECKED_AFTER
}

fn sort_jobs(system: &dyn System, repairs: &mut Repairs) -> io::Result<Sorted> {
    let mut verdicts = system.jobs().live();
    verdicts.retain(|verdict| !can_wait(verdict));
    let mut runs: Vec<RunId> = verdicts.iter().map(|it| it.facts().into()).collect();
    let holdings = system.ledger()?.holdings;
    runs.extend(holdings.iter().filter_map(|it| Some(it.owner.job()?.id)));
    let mut with_mps = system.mps().jobs();
    let job_ids = runs.iter().map(|run| run.job_id).chain(with_mps.clone());
    let here = match jobs_here::still_here(system, &job_ids.collect()) {
        Ok(here) => here,
        Err(error) => {
            repairs.failures.push(format!(
                "no job is taken to be over, since the controller cannot be asked: {error}"
            ));
            return Ok(Sorted::default());
        }
    };
    let (running, over) = runs.into_iter().partition(|run| here.contains(&run.job_id));
    with_mps.retain(|job_id| !here.contains(job_id));
    Ok(Sorted {
        running,
        over,
        mps_over: with_mps,
    })
}

fn stop_refused_jobs(system: &dyn System, running: &[RunId], repairs: &mut Repairs) {
    let jobs = system.jobs();
    // While any prolog is at work, a pending verdict may be that prolog's.
    let verdicts = jobs.live_between_prologs().unwrap_or_else(|| {
        let mut verdicts = jobs.live();
        verdicts.retain(|verdict| !verdict.awaits_mode());
        verdicts
    });
    for verdict in verdicts
        .iter()
        .filter(|verdict| running.contains(&verdict.facts().into()))
    {
        let job_id = verdict.facts().job_id;
        let verdict = refusal::settle_without_prolog(system, verdict.clone(), Caller::Reconcile);
        match refusal::tell_slurm(system, &verdict, Caller::Reconcile) {
            Ok(Action::Cancel) => repairs.remarks.push(format!(
                "job {job_id} was refused and still ran, so it was cancelled"
            )),
            Ok(Action::Requeue) => repairs
                .remarks
                .push(format!("job {job_id} was refused here, so it was requeued")),
            Ok(Action::Nothing | Action::LeaveToStep | Action::LeaveToSlurm) => {}
            Err(error) => repairs.failures.push(format!(
                "job {job_id} was refused, and cannot be stopped yet: {error}"
            )),
        }
    }
}

/// For jobs whose epilog has not got as far.
fn remove_mps(system: &dyn System, job_ids: &[u32], repairs: &mut Repairs) {
    for &job_id in job_ids {
        match system.mps().remove(job_id) {
            Ok(()) => repairs.remarks.push(format!(
                "job {job_id} is over, so its MPS folder was removed"
            )),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => repairs
                .failures
                .push(format!("job {job_id} is over: {error}")),
        }
    }
}

/// The GPUs that go to the baseline.
fn idle_gpus(system: &dyn System, over: &[RunId], repairs: &mut Repairs) -> Allocation {
    match jobs_here::known_idle_gpus(system, over) {
        Ok(mut idle) => {
            idle.positions
                .retain(|position| !idle.layout.shareable.contains(position));
            idle
        }
        Err(error) => {
            repairs
                .failures
                .push(format!("no GPU is taken to be idle: {error}"));
            Allocation::default()
        }
    }
}

fn drain_if_called_for(
    system: &dyn System,
    repairs: &Repairs,
    corrupt: Option<Problem>,
) -> io::Result<()> {
    let setting = system
        .stored_node()
        .map(|node| node.on_node_fault())
        .unwrap_or_default();
    let mut problems = corrupt
        .into_iter()
        .chain(refusal::problems_in(&repairs.records));
    let Some(reason) =
        problems.find(|problem| refusal::drains(problem, Caller::Reconcile, setting))
    else {
        return Ok(());
    };
    refusal::drain(system, None, &jobs_here::named_node(system)?.name, &reason)
}
