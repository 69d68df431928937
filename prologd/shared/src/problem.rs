//! Why a job did not get its mode, and whether that is the node's fault.

use serde::{Deserialize, Serialize};

use gpu_mode_common::mode::Mode;

/// The kinds of problem, as the audit log and the metrics name them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    BadValue,
    Policy,
    StepConflict,
    Mig,
    SharedGpu,
    NotNvidia,
    NotSupported,
    /// With persistence mode off, the driver dropped the mode.
    Forgotten,
    /// It is not certain which GPUs are the job's.
    Uncertain,
    PrologSkipped,
    GpuLost,
    GpuHung,
    ReadBack,
    RestoreFailed,
    Driver,
    Daemon,
    /// A failure of our own, or a cause that a later version added.
    #[serde(other)]
    Internal,
}

impl Cause {
    /// Whether this is a node fault rather than a refusal. Only a node fault may fail a hook.
    pub fn is_node_fault(self, job_named_mode: bool) -> bool {
        match self {
            Cause::GpuLost | Cause::GpuHung | Cause::ReadBack | Cause::RestoreFailed => true,
            Cause::Driver | Cause::Daemon => job_named_mode,
            _ => false,
        }
    }

    pub fn says(self, text: impl Into<String>) -> Problem {
        Problem {
            cause: self,
            text: text.into(),
        }
    }
}

/// A cause, and a sentence with what happened and what to do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{text}")]
pub struct Problem {
    pub cause: Cause,
    pub text: String,
}

impl Problem {
    pub fn step_conflict(has: Mode, asked: Mode) -> Problem {
        Cause::StepConflict.says(format!(
            "this job's GPUs are in {has} mode until it ends, so a step cannot have {asked}; drop --gpu-mode from the \
             step, or run it as another job"
        ))
    }
}

impl From<std::io::Error> for Problem {
    fn from(error: std::io::Error) -> Problem {
        Cause::Internal.says(format!("{error}; tell your admin"))
    }
}
