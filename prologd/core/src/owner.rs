//! Who can hold a GPU: a run of a job, or an admin's command.

use gpu_mode_job::verdict::Facts;
use serde::{Deserialize, Serialize};

/// Stands for an admin where a stored format has room only for a job id. Slurm never gives it out.
pub const NO_JOB: u32 = 0;

/// One run of a job. A requeued job keeps its id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RunId {
    pub job_id: u32,
    pub run: u64,
}

impl From<&Facts> for RunId {
    fn from(facts: &Facts) -> RunId {
        RunId {
            job_id: facts.job_id,
            run: facts.run,
        }
    }
}

/// What the controller said of a job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub id: RunId,
    pub uid: u32,
    pub user: String,
    pub account: String,
    pub partition: String,
    pub cluster: String,
    pub node: String,
}

impl From<&Facts> for Job {
    fn from(facts: &Facts) -> Job {
        Job {
            id: facts.into(),
            uid: facts.uid,
            user: facts.user.clone(),
            account: facts.account.clone(),
            partition: facts.partition.clone(),
            cluster: facts.cluster.clone(),
            node: facts.node.clone(),
        }
    }
}

/// One `selftest` or `reconcile`, or with no name the daemon itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Admin {
    pub run: u64,
    pub name: String,
    pub node: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Job", into = "Job")]
pub enum Owner {
    Job(Job),
    Admin(Admin),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OwnerId {
    Job(RunId),
    Admin { run: u64 },
}

impl OwnerId {
    pub fn job_id(self) -> Option<u32> {
        match self {
            OwnerId::Job(id) => Some(id.job_id),
            OwnerId::Admin { .. } => None,
        }
    }
}

impl Owner {
    pub fn id(&self) -> OwnerId {
        match self {
            Owner::Job(job) => OwnerId::Job(job.id),
            Owner::Admin(admin) => OwnerId::Admin { run: admin.run },
        }
    }

    pub fn job(&self) -> Option<&Job> {
        match self {
            Owner::Job(job) => Some(job),
            Owner::Admin(_) => None,
        }
    }

    pub fn user(&self) -> &str {
        match self {
            Owner::Job(job) => &job.user,
            Owner::Admin(admin) => &admin.name,
        }
    }

    pub fn uid(&self) -> u32 {
        self.job().map_or(0, |job| job.uid)
    }
}

/// Version 1 of the ledger stores every owner in the form of a job.
impl From<Job> for Owner {
    fn from(job: Job) -> Owner {
        match job.id.job_id {
            NO_JOB => Owner::Admin(Admin {
                run: job.id.run,
                name: job.user,
                node: job.node,
            }),
            _ => Owner::Job(job),
        }
    }
}

impl From<Owner> for Job {
    fn from(owner: Owner) -> Job {
        match owner {
            Owner::Job(job) => job,
            Owner::Admin(admin) => Job {
                id: RunId {
                    job_id: NO_JOB,
                    run: admin.run,
                },
                user: admin.name,
                node: admin.node,
                ..Job::default()
            },
        }
    }
}
