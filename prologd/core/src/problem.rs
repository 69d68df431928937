//! What went wrong, and what a user or an admin can do about it.

use std::fmt;

use gpu_mode_job::jobs::ChangeError;
use gpu_mode_job::mode::{BadMode, JobMode};
use serde::{Deserialize, Serialize};

use crate::cause::Cause;
use crate::gpu::Minor;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub cause: Cause,
    pub what_happened: String,
    pub what_to_do: Option<String>,
    /// The GPU that the cause lies with, if it lies with one.
    pub gpu: Option<Minor>,
    /// The number of the rule that refuses the job.
    pub rule: Option<u32>,
}

impl Problem {
    pub fn new(cause: Cause, what_happened: impl Into<String>) -> Problem {
        Problem {
            cause,
            what_happened: what_happened.into(),
            what_to_do: None,
            gpu: None,
            rule: None,
        }
    }

    pub fn advise(self, what_to_do: impl Into<String>) -> Problem {
        Problem {
            what_to_do: Some(what_to_do.into()),
            ..self
        }
    }

    pub fn on_gpu(self, minor: Minor) -> Problem {
        Problem {
            gpu: Some(minor),
            ..self
        }
    }

    pub fn step_conflict(has: JobMode, asked: JobMode) -> Problem {
        let what_happened = format!(
            "this job's GPUs are in {has} mode until it ends, so a step cannot have {asked}"
        );
        Problem::new(Cause::StepConflict, what_happened)
            .advise("drop --gpu-mode from the step, or run it as another job")
    }

    /// The steps that named `has` are still running.
    pub fn stage_not_over(has: JobMode, asked: JobMode) -> Problem {
        let what_happened = format!(
            "this job's GPUs are in {has} mode for a step that is still running here, so another \
             cannot have {asked}"
        );
        Problem::new(Cause::StepConflict, what_happened).advise("wait for that step to end")
    }

    /// A request, or its answer, came too late.
    pub fn overtaken() -> Problem {
        Problem::new(Cause::Internal, PUT_BACK).advise("submit it again")
    }
}

/// What a job is told that loses its GPUs' mode while it is still on the node.
pub const PUT_BACK: &str = "this job's GPUs were put back, by an admin or for another job";

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.what_to_do {
            Some(what_to_do) => write!(f, "{}; {what_to_do}", self.what_happened),
            None => f.write_str(&self.what_happened),
        }
    }
}

impl std::error::Error for Problem {}

impl From<std::io::Error> for Problem {
    fn from(error: std::io::Error) -> Problem {
        Problem::new(Cause::Internal, error.to_string()).advise("tell your admin")
    }
}

impl From<BadMode> for Problem {
    fn from(junk: BadMode) -> Problem {
        Problem::new(Cause::BadValue, junk.to_string())
    }
}

impl From<ChangeError> for Problem {
    fn from(error: ChangeError) -> Problem {
        match error {
            ChangeError::RunIsOver => Problem::overtaken(),
            ChangeError::Locked => Problem::new(
                Cause::Internal,
                "a stopped process has locked the job's verdict",
            )
            .advise("try again"),
            ChangeError::Unwritable(error) => error.into(),
        }
    }
}
