//! One line of the audit log. Fields may be added, never changed.

use std::time::Duration;

use gpu_mode_job::mode::{ComputeMode, JobMode};
use gpu_mode_job::text::printable_json;
use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};

use crate::cause::Cause;
use crate::gpu::{GpuId, Minor, Pci, Uuid};
use crate::owner::Owner;
use crate::policy::{Grant, Source};
use crate::problem::Problem;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Event {
    Apply,
    Restore,
    Refuse,
    Reclaim,
    Drift,
    Start,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Ok,
    Refused,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuChange {
    pub uuid: Uuid,
    pub minor: Minor,
    pub pci: Pci,
    /// NVML's name for the mode, or `unknown`.
    pub before: String,
    pub after: String,
    /// This GPU is not where it should be, and is still in the ledger.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pending: bool,
}

impl GpuChange {
    pub fn new(gpu: &GpuId, before: Option<ComputeMode>, after: Option<ComputeMode>) -> GpuChange {
        let name =
            |mode: Option<ComputeMode>| mode.map_or("unknown", ComputeMode::nvml_name).to_owned();
        let GpuId { uuid, minor, pci } = gpu.clone();
        GpuChange {
            uuid,
            minor,
            pci,
            before: name(before),
            after: name(after),
            pending: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub v: u32,
    #[serde(serialize_with = "in_milliseconds")]
    pub time: Timestamp,
    pub event: Event,
    pub result: Outcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    pub node: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job_id: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub account: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<JobMode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
    /// Who ran `restore`, `reconcile` or `selftest`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub admin: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The GPU that the cause lies with, if it lies with one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub faulty_minor: Option<Minor>,
    /// The rule that refused the job, counted from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<u32>,
    /// On a `start`, and on an `apply` that has set a mode, whose start may be in an older file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boot: Option<Boot>,
    #[serde(default)]
    pub duration_ms: u64,
    #[serde(default)]
    pub gpus: Vec<GpuChange>,
}

/// The boot in which a daemon runs. A reboot resets every mode.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Boot {
    pub id: String,
    #[serde(serialize_with = "in_milliseconds")]
    pub time: Timestamp,
}

impl Boot {
    pub fn current() -> Option<Boot> {
        let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let uptime = std::fs::read_to_string("/proc/uptime").ok()?;
        let seconds: u64 = uptime.split('.').next()?.parse().ok()?;
        // The uptime is rounded up, so that nothing of this boot seems to come before it.
        let time = Timestamp::now()
            .checked_sub(Duration::from_secs(seconds + 1))
            .ok()?;
        Some(Boot {
            id: id.trim().to_owned(),
            time,
        })
    }
}

fn in_milliseconds<S: Serializer>(time: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{time:.3}"))
}

impl Record {
    /// A record of success.
    pub fn new(event: Event, owner: &Owner, grant: Option<Grant>) -> Record {
        let job = owner.job();
        let (node, admin) = match owner {
            Owner::Job(job) => (&job.node, None),
            Owner::Admin(admin) => (&admin.node, Some(admin.name.clone())),
        };
        Record {
            v: 1,
            time: Timestamp::now(),
            event,
            result: Outcome::Ok,
            cluster: job
                .map(|job| job.cluster.clone())
                .filter(|name| !name.is_empty()),
            node: node.clone(),
            job_id: job.map(|job| job.id.job_id),
            uid: job.map(|job| job.uid),
            user: job.map(|job| job.user.clone()),
            account: job.map(|job| job.account.clone()),
            partition: job.map(|job| job.partition.clone()),
            mode: grant.map(|grant| grant.mode),
            source: grant.map(|grant| grant.source),
            admin: admin.filter(|name| !name.is_empty()),
            cause: None,
            reason: None,
            faulty_minor: None,
            rule: None,
            boot: None,
            duration_ms: 0,
            gpus: Vec::new(),
        }
    }

    /// A job did not get its mode: a refusal, or an apply that failed through the node's fault.
    pub fn denial(owner: &Owner, grant: Option<Grant>, problem: &Problem) -> Record {
        let record = Record::new(Event::Apply, owner, grant).failed(problem);
        if problem.cause.is_refusal() {
            Record {
                event: Event::Refuse,
                result: Outcome::Refused,
                ..record
            }
        } else {
            record
        }
    }

    pub fn failed(self, problem: &Problem) -> Record {
        Record {
            result: Outcome::Failed,
            cause: Some(problem.cause),
            faulty_minor: problem.gpu,
            rule: problem.rule,
            reason: Some(problem.to_string()),
            ..self
        }
    }

    /// The line, without its newline.
    pub fn to_json(&self) -> String {
        printable_json(&serde_json::to_string(self).unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_documented_record_reads_and_writes_to_the_letter() {
        let example = include_str!("../../../docs/reference.md")
            .lines()
            .find(|line| line.starts_with("{\"v\":1"));
        let example = example.unwrap();
        assert_eq!(
            serde_json::from_str::<Record>(example).unwrap().to_json(),
            example
        );
    }
}
