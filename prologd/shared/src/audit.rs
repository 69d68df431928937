//! One line of the audit log. Fields may be added, never changed.

use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};

use crate::gpu::{GpuId, Minor, Pci, Uuid};
use crate::ledger::Job;
use crate::policy::{Grant, Source};
use crate::problem::{Cause, Problem};
use crate::util::by_name;
use gpu_mode_common::mode::Mode;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Apply,
    Restore,
    Refuse,
    Reclaim,
    Drift,
    Start,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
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
    pub fn new(gpu: &GpuId, before: Option<Mode>, after: Option<Mode>) -> GpuChange {
        let name = |mode: Option<Mode>| mode.map_or("unknown", Mode::nvml_name).to_owned();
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
    #[serde(
        default,
        with = "by_name::optional",
        skip_serializing_if = "Option::is_none"
    )]
    pub mode: Option<Mode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
    /// Who ran `restore`, `reconcile` or `selftest`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub admin: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(default)]
    pub duration_ms: u64,
    #[serde(default)]
    pub gpus: Vec<GpuChange>,
}

fn in_milliseconds<S: Serializer>(time: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{time:.3}"))
}

impl Record {
    /// A record of success.
    pub fn new(event: Event, job: &Job, grant: Option<Grant>) -> Record {
        let is_job = !job.id.is_admin();
        let of_job = |text: &String| is_job.then(|| text.clone());
        Record {
            v: 1,
            time: Timestamp::now(),
            event,
            result: Outcome::Ok,
            cluster: Some(job.cluster.clone()).filter(|name| !name.is_empty()),
            node: job.node.clone(),
            job_id: is_job.then_some(job.id.job_id),
            uid: is_job.then_some(job.uid),
            user: of_job(&job.user),
            account: of_job(&job.account),
            partition: of_job(&job.partition),
            mode: grant.map(|grant| grant.mode),
            source: grant.map(|grant| grant.source),
            admin: Some(job.user.clone()).filter(|name| !is_job && !name.is_empty()),
            cause: None,
            reason: None,
            duration_ms: 0,
            gpus: Vec::new(),
        }
    }

    /// A job did not get its mode: a refusal, or an apply that failed through the node's fault.
    pub fn denial(job: &Job, grant: Option<Grant>, problem: &Problem) -> Record {
        let record = Record::new(Event::Apply, job, grant).failed(problem);
        if problem.cause.is_node_fault(true) {
            record
        } else {
            Record {
                event: Event::Refuse,
                result: Outcome::Refused,
                ..record
            }
        }
    }

    pub fn failed(self, problem: &Problem) -> Record {
        Record {
            result: Outcome::Failed,
            cause: Some(problem.cause),
            reason: Some(problem.text.clone()),
            ..self
        }
    }

    /// The line, without its newline.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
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
