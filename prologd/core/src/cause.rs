//! Why a job did not get its mode, or a GPU did not go back.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, IntoEnumIterator};

/// The causes, as the audit log and the metrics name them.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, EnumIter,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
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
    /// Which rule applies depends on something that could not be learned.
    RuleUnknown,
    /// The node cannot run an MPS daemon, or the job's does not work.
    Mps,
    GpuLost,
    GpuHung,
    ReadBack,
    RestoreFailed,
    /// The ledger was corrupt, so it is not known which GPUs are to go back.
    Ledger,
    Driver,
    Daemon,
    /// A failure of our own, or a cause in a stored file that is not known.
    #[serde(other)]
    Internal,
}

/// Where the fault lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Any node would refuse this job.
    RefusedAnywhere,
    /// Another node might serve it.
    RefusedHere,
    /// The driver or the daemon does not answer.
    NoAnswer,
    /// A GPU is lost, hangs, does not do as it says, or may be left in any mode.
    GpuFault,
    FailedRestore,
}

impl Cause {
    pub fn all() -> impl Iterator<Item = Cause> {
        Cause::iter()
    }

    pub fn kind(self) -> Kind {
        match self {
            Cause::BadValue
            | Cause::Policy
            | Cause::StepConflict
            | Cause::Mig
            | Cause::SharedGpu
            | Cause::NotNvidia => Kind::RefusedAnywhere,
            Cause::NotSupported
            | Cause::Forgotten
            | Cause::Uncertain
            | Cause::PrologSkipped
            | Cause::RuleUnknown
            | Cause::Mps
            | Cause::Internal => Kind::RefusedHere,
            Cause::Driver | Cause::Daemon => Kind::NoAnswer,
            Cause::GpuLost | Cause::GpuHung | Cause::ReadBack | Cause::Ledger => Kind::GpuFault,
            Cause::RestoreFailed => Kind::FailedRestore,
        }
    }

    /// Whether the audit log calls this `refused`, rather than `failed`.
    pub fn is_refusal(self) -> bool {
        matches!(self.kind(), Kind::RefusedAnywhere | Kind::RefusedHere)
    }
}
