//! The questions that go to the Slurm controller, and to the steps on this node.

use std::collections::BTreeSet;
use std::io;

use gpu_mode_core::hostlist;
use gpu_mode_core::util::{hostname, short_hostname};
use gpu_mode_job::verdict::Facts;

use crate::controller::commands::{Commands, output, persist};
use crate::controller::glance::Glance;
use crate::controller::job_gres::{self, JobGres};
use crate::controller::listing::{self, ENDED_STATES, QueuedJob};
use crate::controller::squeue;

/// What squeue says of a job that ended so long ago that the controller has forgotten it.
const UNKNOWN_JOB: &str = "Invalid job id specified";
/// What `scontrol listpids` fails with on an idle node.
const NO_STEPS: &str = "No job steps exist";

/// The node that the controller made of this host's `slurmd -F`.
pub fn name_of_this_host(slurm: &dyn Commands) -> io::Result<String> {
    let text = output(
        slurm,
        "sinfo",
        &["--noheader", "--all", "--Node", "--format=node %N %n"],
    )?;
    let own_names = [hostname(), short_hostname()];
    let mut nodes = BTreeSet::new();
    for line in text.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["node", node, host] if own_names.iter().any(|own| own == host) => nodes.insert(node),
            _ => continue,
        };
    }
    match Vec::from_iter(nodes)[..] {
        [node] => Ok(node.to_owned()),
        _ => Err(io::Error::other(format!(
            "the controller does not have one node on the host {}",
            own_names[0]
        ))),
    }
}

fn listed(slurm: &dyn Commands, job_id: u32) -> io::Result<QueuedJob> {
    listing::find(&listing::jobs_under(slurm, job_id)?, job_id)
}

/// Empty if the job has none.
pub fn qos(slurm: &dyn Commands, job_id: u32) -> io::Result<String> {
    Ok(listed(slurm, job_id)?.qos)
}

fn show_job(slurm: &dyn Commands, address: &str) -> io::Result<String> {
    output(slurm, "scontrol", &["--details", "show", "job", address])
}

/// What `scontrol show job` prints of exactly this job.
fn details(slurm: &dyn Commands, job_id: u32) -> io::Result<String> {
    let text = show_job(slurm, &job_id.to_string())?;
    if text.matches("JobState=").count() > 1 {
        return show_job(slurm, &listed(slurm, job_id)?.address);
    }
    Ok(text)
}

pub fn job_gres(slurm: &dyn Commands, job_id: u32, node: &str) -> Result<JobGres, String> {
    let text = persist(slurm, || details(slurm, job_id))
        .map_err(|error| format!("the controller did not tell ({error}); try again"))?;
    job_gres::parse(&text, job_id, node)
}

/// The whole GPUs on all nodes of a job, and of all its components if it is heterogeneous.
pub fn job_gpus(slurm: &dyn Commands, job: &Facts) -> io::Result<u32> {
    let count = |text: String, job_id| job_gres::count_all(&text, job_id).map_err(io::Error::other);
    let Some(leader) = job.het_leader else {
        return count(details(slurm, job.job_id)?, job.job_id);
    };
    let components = listing::jobs_under(slurm, leader)?;
    listing::find(&components, job.job_id)?;
    components
        .iter()
        .map(|component| count(show_job(slurm, &component.address)?, component.id))
        .sum()
}

pub fn partitions(slurm: &dyn Commands) -> io::Result<BTreeSet<String>> {
    let text = output(
        slurm,
        "sinfo",
        &["--noheader", "--all", "--format=partition %R"],
    )?;
    Ok(text
        .lines()
        .filter_map(|line| line.strip_prefix("partition "))
        .map(|name| name.trim().to_owned())
        .collect())
}

/// Those of these jobs that are still on this node. The controller is asked only about a job that
/// has no process here, as an allocation need not have one.
pub fn still_on(
    slurm: &dyn Commands,
    node: &str,
    jobs: &BTreeSet<u32>,
) -> io::Result<BTreeSet<u32>> {
    let mut here = jobs & &with_processes_on(slurm, node)?.unwrap_or_default();
    for job_id in jobs - &here {
        // A job that has just been requeued may have started a process since the first look.
        let list_pids = || slurm.run("scontrol", &["listpids", &job_id.to_string(), node]);
        if is_allocated(slurm, job_id, node)? || jobs_in(&list_pids()?.output).contains(&job_id) {
            here.insert(job_id);
        }
    }
    Ok(here)
}

/// This asks each slurmstepd, and not the controller. `None` if one does not answer, as when it is
/// just ending, since scontrol may then leave out the others too.
pub fn with_processes_on(slurm: &dyn Commands, node: &str) -> io::Result<Option<BTreeSet<u32>>> {
    let listed = slurm.run("scontrol", &["listpids", "*", node])?;
    let is_whole = listed.code == Some(0) || listed.output.contains(NO_STEPS);
    Ok(is_whole.then(|| jobs_in(&listed.output)))
}

fn jobs_in(listed_pids: &str) -> BTreeSet<u32> {
    let job_of = |row: &str| {
        let mut columns = row.split_whitespace();
        let _pid: u32 = columns.next()?.parse().ok()?;
        columns.next()?.parse().ok()
    };
    listed_pids.lines().filter_map(job_of).collect()
}

/// Whether a job is, or may still be, allocated this node.
fn is_allocated(slurm: &dyn Commands, job_id: u32, node: &str) -> io::Result<bool> {
    if Glance::at(slurm, job_id)?.is_running_on(node) {
        return Ok(true);
    }
    let rows = match squeue::rows(slurm, ["%A", "%T", "%N"], job_id) {
        Err(error) if error.to_string().contains(UNKNOWN_JOB) => return Ok(false),
        rows => rows?,
    };
    let running = rows.iter().find(|[id, state, _]| {
        *id == job_id.to_string() && !ENDED_STATES.contains(&state.as_str())
    });
    match running {
        // The job has moved, unless our name for this node is wrong. This fails for an unknown one.
        Some([_, _, nodes]) if hostlist::contains(nodes, node) == Some(false) => {
            has_any_job(slurm, node).map(|_| false)
        }
        running => Ok(running.is_some()),
    }
}

/// Whether the controller has given any of this node's CPUs to a job.
pub fn has_any_job(slurm: &dyn Commands, node: &str) -> io::Result<bool> {
    let words = ["--all", "show", &format!("node={node}")];
    Ok(!output(slurm, "scontrol", &words)?.contains(" CPUAlloc=0 "))
}
