//! `gpu-mode restore`.

use std::collections::BTreeSet;
use std::io;

use gpu_mode_core::ledger::Holding;
use gpu_mode_core::owner::NO_JOB;
use gpu_mode_core::protocol::Request;
use gpu_mode_hooks::{RealSystem, System};

use crate::repairs::Repairs;
use crate::{CommandResult, Output, admin_name, job_number, jobs_here};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub struct Restore {
    /// The job whose GPUs go back
    #[arg(long, value_name = "ID", value_parser = job_number, group = "which")]
    pub job: Option<u32>,
    /// Every job in the ledger
    #[arg(long, group = "which")]
    pub all: bool,
    /// Even if the job still runs, or the controller cannot say
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub output: Output,
}

fn job_id_of(holding: &Holding) -> u32 {
    holding.owner.id().job_id().unwrap_or(NO_JOB)
}

/// Why the GPUs of a job whose epilog has not run may not go back.
fn objection(job_id: u32, running: &io::Result<BTreeSet<u32>>) -> Option<String> {
    match running {
        Ok(running) if running.contains(&job_id) => Some(format!(
            "job {job_id} is still running; cancel it, or add --force to change its GPUs under it"
        )),
        Ok(_) => None,
        Err(error) => Some(format!(
            "job {job_id} may still be running ({error}); add --force if not"
        )),
    }
}

pub fn restore(system: &dyn System, admin: &str, which: &Restore) -> io::Result<Repairs> {
    let mut holdings = system.ledger()?.holdings;
    holdings.retain(|holding| which.all || which.job == Some(job_id_of(holding)));
    let (jobs, mut repairs) = (system.jobs(), Repairs::default());
    let in_doubt = holdings
        .iter()
        .filter(|it| !which.force && !it.is_over(&jobs));
    let in_doubt: BTreeSet<u32> = in_doubt.map(job_id_of).collect();
    let running = jobs_here::still_here(system, &(&in_doubt - &BTreeSet::from([NO_JOB])));

    for job_id in holdings.iter().map(job_id_of).collect::<BTreeSet<u32>>() {
        match objection(job_id, &running).filter(|_| in_doubt.contains(&job_id)) {
            Some(objection) => repairs.failures.push(objection),
            None => repairs.add(system.have_done(&Request::Restore {
                job_id,
                admin: Some(admin.to_owned()),
            })),
        }
    }
    Ok(repairs)
}

pub fn run(which: &Restore) -> CommandResult {
    let repairs = restore(&RealSystem::default(), &admin_name()?, which)?;
    repairs.print(which.output, "nothing was restored")
}
