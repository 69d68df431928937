//! What the controller says of a job, from one call of `squeue`.

use std::io;
use std::time::Duration;

use gpu_mode_job::verdict::Facts;

use crate::controller::admin_comment::AdminComment;
use crate::controller::commands::{Commands, output};
use crate::controller::squeue;

/// In any other state, one that we do not know included, a job may still be on its nodes.
pub const ENDED_STATES: [&str; 13] = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PENDING",
    "PREEMPTED",
    "REQUEUED",
    "REQUEUE_HOLD",
    "SPECIAL_EXIT",
    "TIMEOUT",
];

const FIELDS: [&str; 15] = [
    "JobID",
    "JobArrayID",
    "State",
    "Reason",
    "BatchFlag",
    "BatchHost",
    "RestartCnt",
    "Requeue",
    "NumNodes",
    "EligibleTime",
    "exit_code",
    "TimeUsed",
    "QOS",
    "ReqNodes",
    "admin_comment",
];

/// What the controller shows of the prologs that `PrologFlags=Alloc` starts on a job's nodes. The
/// least settled comes last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Prologs {
    #[default]
    Ended,
    /// The job has been held since it started, which wipes out `Reason=Prolog`.
    NotShown,
    /// One is still running, or has failed, so that Slurm is about to stop the job.
    Running,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueuedJob {
    pub id: u32,
    /// How to name exactly this job. One element of an array, and the leader of a heterogeneous
    /// job, have an id that also names all their siblings.
    pub address: String,
    pub is_running: bool,
    pub prologs: Prologs,
    pub time_used: Duration,
    /// The node of the batch script, if it is a batch job.
    pub batch_host: Option<String>,
    /// Counted from 1.
    pub run: u32,
    pub nodes: u32,
    pub may_be_requeued: bool,
    /// Those that it has named with `-w`.
    pub required_nodes: String,
    /// Empty if it has none.
    pub qos: String,
    pub comment: AdminComment,
}

/// The job that a verdict is about.
#[derive(Clone, Debug, Default)]
pub struct Listing {
    pub own: QueuedJob,
    /// The job that has the batch script and our comment: the leader of a heterogeneous job, or
    /// else `own`.
    pub leader: QueuedJob,
    /// All of a heterogeneous job, or else only `own`.
    pub components: Vec<QueuedJob>,
}

/// A hold also takes away the job's eligible time, which a release does not bring back. A prolog
/// that fails sets the exit code, which Slurm 22.05 prints as one number.
fn parse_prologs(reason: &str, eligible_time: &str, exit_code: &str) -> Prologs {
    if reason == "Prolog" || !["0", "0:0"].contains(&exit_code) {
        Prologs::Running
    } else if reason != "None" || eligible_time == "N/A" {
        Prologs::NotShown
    } else {
        Prologs::Ended
    }
}

/// Reads `[[DAYS-]HOURS:]MINUTES:SECONDS`.
pub fn parse_time_used(text: &str) -> Duration {
    let parts = text.rsplit([':', '-']).zip([1, 60, 3600, 86_400]);
    let seconds = parts.map(|(number, unit)| number.parse().unwrap_or(0) * unit);
    Duration::from_secs(seconds.sum())
}

fn parse_row(row: [String; FIELDS.len()]) -> Option<QueuedJob> {
    let [
        id,
        address,
        state,
        reason,
        is_batch,
        batch_host,
        restarts,
        requeue,
        nodes,
        eligible_time,
        exit_code,
        time_used,
        qos,
        required_nodes,
        comment,
    ] = row.each_ref().map(String::as_str);
    let is_one_job = address
        .bytes()
        .all(|byte| byte.is_ascii_digit() || b"_+".contains(&byte));
    if !is_one_job {
        return None;
    }
    Some(QueuedJob {
        id: id.parse().ok()?,
        address: address.to_owned(),
        is_running: state != "COMPLETING" && !ENDED_STATES.contains(&state),
        prologs: parse_prologs(reason, eligible_time, exit_code),
        time_used: parse_time_used(time_used),
        batch_host: (is_batch != "0").then(|| batch_host.to_owned()),
        run: restarts.parse::<u32>().ok()?.checked_add(1)?,
        nodes: nodes.parse().unwrap_or(0),
        may_be_requeued: requeue != "0",
        qos: if qos == "(null)" { "" } else { qos }.to_owned(),
        required_nodes: required_nodes.to_owned(),
        comment: AdminComment::parse(comment),
    })
}

/// Every job that this id names: itself, and any siblings in an array or a heterogeneous job.
pub fn jobs_under(slurm: &dyn Commands, job_id: u32) -> io::Result<Vec<QueuedJob>> {
    let rows = squeue::rows(slurm, FIELDS, job_id)?;
    Ok(rows.into_iter().filter_map(parse_row).collect())
}

pub fn find(jobs: &[QueuedJob], job_id: u32) -> io::Result<QueuedJob> {
    let job = jobs.iter().find(|job| job.id == job_id).cloned();
    job.ok_or_else(|| io::Error::other(format!("job {job_id} is not known")))
}

impl Listing {
    pub fn fetch(slurm: &dyn Commands, facts: &Facts) -> io::Result<Listing> {
        let leader_id = facts.het_leader.unwrap_or(facts.job_id);
        let rows = jobs_under(slurm, leader_id)?;
        let is_component = |job: &&QueuedJob| facts.het_leader.is_some() || job.id == facts.job_id;
        Ok(Listing {
            own: find(&rows, facts.job_id)?,
            leader: find(&rows, leader_id)?,
            components: rows.iter().filter(is_component).cloned().collect(),
        })
    }

    /// Of all components together.
    pub fn prologs(&self) -> Prologs {
        let running = self.components.iter().filter(|job| job.is_running);
        running.map(|job| job.prologs).max().unwrap_or_default()
    }
}

impl QueuedJob {
    pub fn update(&self, slurm: &dyn Commands, key: &str, value: &str) -> io::Result<()> {
        let (job, setting) = (format!("JobId={}", self.address), format!("{key}={value}"));
        output(slurm, "scontrol", &["update", &job, &setting]).map(drop)
    }
}
