//! The questions that go to the Slurm controller, and to the steps on this node.

use std::collections::BTreeSet;
use std::io;

use gpu_mode_core::hostlist;
use gpu_mode_core::util::{hostname, short_hostname};
use gpu_mode_job::verdict::Facts;

use crate::controller::commands::{Commands, output, persist};
use crate::controller::job_gres::{self, JobGres};
use crate::controller::listing::{self, ENDED_STATES, QueuedJob};
use crate::controller::squeue;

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

/// The jobs that have a process on this node, or that the controller has here.
///
/// Neither says it all. An allocation need not have a process, and squeue folds an array's element
/// into its pending siblings as soon as it is requeued, while its processes may still be at work.
pub fn jobs_on(slurm: &dyn Commands, node: &str) -> io::Result<BTreeSet<u32>> {
    let mut jobs = allocated_on(slurm, node)?;
    jobs.extend(with_processes_on(slurm, node)?);
    Ok(jobs)
}

/// This asks each slurmstepd, and not the controller. It fails if there is none, or one is just
/// ending, and lists the others all the same.
fn with_processes_on(slurm: &dyn Commands, node: &str) -> io::Result<Vec<u32>> {
    let listed = slurm.run("scontrol", &["listpids", "*", node])?;
    let job_of = |row: &str| {
        let mut columns = row.split_whitespace();
        let _pid: u32 = columns.next()?.parse().ok()?;
        columns.next()?.parse().ok()
    };
    Ok(listed.output.lines().filter_map(job_of).collect())
}

/// The jobs that are, or may still be, allocated a node. squeue's own `--nodelist` is no use: it takes a
/// name for that of another node's host if there is one, and `localhost` for this host's.
fn allocated_on(slurm: &dyn Commands, node: &str) -> io::Result<BTreeSet<u32>> {
    let mut jobs = BTreeSet::new();
    for [id, state, nodes] in squeue::rows(slurm, ["%A", "%T", "%N"], None)? {
        if !ENDED_STATES.contains(&state.as_str())
            && hostlist::contains(&nodes, node) != Some(false)
        {
            jobs.insert(id.parse().map_err(io::Error::other)?);
        }
    }
    // An empty list ends every job, so it must not come of a wrong name. This fails for a node that
    // is not known.
    if jobs.is_empty() {
        output(
            slurm,
            "scontrol",
            &["--all", "show", &format!("node={node}")],
        )?;
    }
    Ok(jobs)
}
