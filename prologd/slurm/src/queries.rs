//! The questions that go to the Slurm controller.

use std::collections::BTreeSet;
use std::io;

use crate::commands::{Commands, output};
use crate::stop::ENDED_STATES;
use gpu_mode_shared::hostlist;
use gpu_mode_shared::util::{hostname, short_hostname};

use crate::job_gres::{self, JobGres};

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

/// How to name exactly this job. One element of an array, and the leader of a heterogeneous job,
/// have an id that also names all their siblings.
fn address(slurm: &dyn Commands, job_id: u32) -> io::Result<String> {
    let id = job_id.to_string();
    let text = output(
        slurm,
        "squeue",
        &[
            "--noheader",
            "--all",
            "--states=all",
            "--format=%A %i",
            "--jobs",
            &id,
        ],
    )?;
    let address = text
        .lines()
        .find_map(|line| line.trim().strip_prefix(&id)?.strip_prefix(' '));
    let is_one_job = |address: &&str| {
        address
            .bytes()
            .all(|byte| byte.is_ascii_digit() || b"_+".contains(&byte))
    };
    address
        .filter(is_one_job)
        .map(str::to_owned)
        .ok_or_else(|| io::Error::other(format!("job {id} is not known")))
}

pub fn job_gres(slurm: &dyn Commands, job_id: u32, node: &str) -> Result<JobGres, String> {
    let show = |address: &str| output(slurm, "scontrol", &["--details", "show", "job", address]);
    let silent = |error: io::Error| format!("the controller did not tell ({error}); try again");
    let mut text = show(&job_id.to_string()).map_err(silent)?;
    if text.matches("JobState=").count() > 1 {
        text = address(slurm, job_id)
            .and_then(|address| show(&address))
            .map_err(silent)?;
    }
    job_gres::parse(&text, job_id, node)
}

/// The jobs that are, or may still be, on a node. squeue's own `--nodelist` is no use: it takes a
/// name for that of another node's host if there is one, and `localhost` for this host's.
pub fn jobs_on(slurm: &dyn Commands, node: &str) -> io::Result<Vec<u32>> {
    let text = output(
        slurm,
        "squeue",
        &[
            "--noheader",
            "--all",
            "--states=all",
            "--format=job %A %T %N",
        ],
    )?;
    let mut jobs = Vec::new();
    for line in text.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["job", _, state, ..] if ENDED_STATES.contains(&state) => {}
            ["job", _, _, nodes] if hostlist::contains(nodes, node) == Some(false) => {}
            ["job", id, _, _] => jobs.push(id.parse().map_err(io::Error::other)?),
            _ if line.contains("error: Invalid") => {
                return Err(io::Error::other(format!("squeue: {line:.200}")));
            }
            _ => {}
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
