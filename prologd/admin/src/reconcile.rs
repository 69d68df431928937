//! `gpu-mode reconcile`: stops refused jobs that are still here, has the daemon see to the GPUs,
//! and drains the node if that fails.

use std::io;

use gpu_mode_core::allocation::Allocation;
use gpu_mode_core::consequence::Caller;
use gpu_mode_core::ledger::Ledger;
use gpu_mode_core::owner::RunId;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::{Reconcile, Request};
use gpu_mode_hooks::{RealSystem, System, refusal};
use gpu_mode_slurm::controller::stop_job::Action;
use gpu_mode_slurm::slurmd::setup;

use crate::repairs::Repairs;
use crate::{CommandResult, Output, admin_name, jobs_here};

pub fn run(output: Output) -> CommandResult {
    let repairs = reconcile(&RealSystem::default(), &admin_name()?)?;
    repairs.print(output, "nothing to do")
}

pub fn reconcile(system: &dyn System, admin: &str) -> io::Result<Repairs> {
    let mut repairs = Repairs::default();
    complete_node_record(system, &mut repairs);
    let (running, over) = sort_runs(system, &mut repairs)?;
    stop_refused_jobs(system, &running, &mut repairs);

    remove_mps_of_ended_jobs(system, &mut repairs);

    let policy = match system.daemons_policy() {
        Ok(policy) => policy,
        Err(problem) => {
            repairs.add(problem.into());
            return Ok(repairs);
        }
    };
    let idle = if policy.baseline.is_some() {
        idle_gpus(system, &mut repairs)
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

/// The runs that this node knows of: those that are still here, and those that are over.
fn sort_runs(system: &dyn System, repairs: &mut Repairs) -> io::Result<(Vec<RunId>, Vec<RunId>)> {
    // Listed before the controller is asked, so that a job that starts meanwhile cannot be taken
    // for one that is over.
    let mut runs: Vec<RunId> = system
        .jobs()
        .live()
        .iter()
        .map(|verdict| verdict.facts().into())
        .collect();
    runs.extend(
        system
            .ledger()?
            .holdings
            .iter()
            .filter_map(|holding| holding.owner.job())
            .map(|job| job.id),
    );
    if runs.is_empty() {
        return Ok((Vec::new(), Vec::new()));
    }
    match jobs_here::running(system) {
        Ok(here) => Ok(runs.into_iter().partition(|run| here.contains(&run.job_id))),
        Err(error) => {
            repairs.failures.push(format!(
                "no job is taken to be over, since the controller cannot be asked: {error}"
            ));
            Ok((Vec::new(), Vec::new()))
        }
    }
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
fn remove_mps_of_ended_jobs(system: &dyn System, repairs: &mut Repairs) {
    let job_ids = system.mps().jobs();
    if job_ids.is_empty() {
        return;
    }
    // `sort_runs` has said so if the controller cannot be asked.
    let Ok(here) = jobs_here::running(system) else {
        return;
    };
    for job_id in job_ids.into_iter().filter(|id| !here.contains(id)) {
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
fn idle_gpus(system: &dyn System, repairs: &mut Repairs) -> Allocation {
    match jobs_here::idle_gpus(system) {
        Ok(mut idle) => {
            idle.positions
                .retain(|position| !idle.layout.shareable.contains(position));
            idle
        }
        Err(error) => {
            repairs.failures.push(format!(
                "no GPU is taken to be idle, since the controller cannot be asked: {error}"
            ));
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
