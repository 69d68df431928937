//! The NVIDIA driver as the engine sees it. NVML itself runs only in a short-lived [`child`],
//! because a call can hang for good and an open handle blocks GPU resets; [`session`] is the
//! daemon's end of that child.

pub mod child;
pub mod fallback;
pub mod hide;
mod library;
mod scan;
pub mod session;

use std::time::Duration;

use gpu_mode_core::cause::Cause;
use gpu_mode_core::gpu::{GpuId, Minor, Pci};
use gpu_mode_core::problem::Problem;
use gpu_mode_job::mode::ComputeMode;
use serde::{Deserialize, Serialize};

pub use gpu_mode_core::config::Sees;
pub use scan::{Scan, View};

/// Whom a session works for. Each purpose has its own locks, so a snapshot never stands in the way
/// of a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    Change,
    RootSnapshot,
    UserSnapshot,
}

/// How much is read of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Detail {
    Mode,
    /// The mode, and the processes that are on the GPU.
    Processes,
}

/// Something to do on one GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Call {
    Read {
        gpu: GpuId,
        detail: Detail,
    },
    /// Sets the mode, and reads it back.
    Set {
        gpu: GpuId,
        mode: ComputeMode,
    },
    /// Reads the GPU, and which of the others it has no peer path to.
    Peers {
        gpu: GpuId,
        others: Vec<GpuId>,
    },
}

impl Call {
    pub fn gpu(&self) -> &GpuId {
        match self {
            Call::Read { gpu, .. } | Call::Set { gpu, .. } | Call::Peers { gpu, .. } => gpu,
        }
    }

    /// The GPUs that NVML has to see for this call.
    fn minors(&self) -> Vec<Minor> {
        match self {
            Call::Read { gpu, .. } | Call::Set { gpu, .. } => vec![gpu.minor],
            Call::Peers { gpu, others } => {
                others.iter().chain([gpu]).map(|gpu| gpu.minor).collect()
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub uid: Option<u32>,
}

/// A GPU's state after a call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    pub gpu: GpuId,
    pub mode: ComputeMode,
    pub mig: bool,
    pub persistent: bool,
    /// `None` unless they were asked for and the driver can list them.
    pub processes: Option<Vec<Process>>,
    pub no_peer_path: Vec<Pci>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DriverError {
    NoLibrary,
    NotLoaded,
    VersionMismatch,
    /// NVML did not start: it failed in another way, or hangs.
    NoStart(String),
    MissingFunction(String),
    NoPermission,
    NotSupported,
    NotFound,
    Lost(String),
    /// NVML left the GPU out as it started, although its device file can be opened.
    Dropped,
    Hung,
    /// An earlier child is still in a call on this GPU.
    Busy,
    /// A snapshot did not read the GPU, because a request is working on it.
    InHand,
    /// The child could not be run, which is our failure and not the driver's.
    Child(String),
}

impl DriverError {
    pub fn is_hang(&self) -> bool {
        matches!(self, DriverError::Hung | DriverError::Busy)
    }

    pub fn about_gpu(&self, gpu: &GpuId) -> Problem {
        self.about(gpu).on_gpu(gpu.minor)
    }

    /// For a GPU of which nothing else is known.
    pub fn about_minor(&self, minor: Minor) -> Problem {
        self.about(minor.gpu_name()).on_gpu(minor)
    }

    /// The problem for a job. `subject` names the GPU that the call was about.
    pub fn about(&self, subject: impl std::fmt::Display) -> Problem {
        let reset = "an admin must reset it or reboot the node";
        match self {
            Self::NoLibrary => Problem::new(Cause::Driver, "libnvidia-ml.so.1 cannot be loaded")
                .advise("install the NVIDIA driver"),
            Self::NotLoaded => {
                Problem::new(Cause::Driver, "the NVIDIA kernel driver is not loaded")
                    .advise("an admin must load it")
            }
            Self::VersionMismatch => Problem::new(
                Cause::Driver,
                "the NVIDIA library and kernel driver differ in version",
            )
            .advise("an admin must reboot the node"),
            Self::NoStart(why) => Problem::new(
                Cause::Driver,
                format!("the NVIDIA driver does not start ({why})"),
            )
            .advise("check dmesg"),
            Self::MissingFunction(name) => Problem::new(
                Cause::NotSupported,
                format!("the NVIDIA driver is too old ({name})"),
            )
            .advise("an admin must upgrade it"),
            Self::NoPermission => Problem::new(
                Cause::Internal,
                format!("the driver denies prologd access to {subject}"),
            )
            .advise("it needs CAP_SYS_ADMIN"),
            Self::NotSupported => Problem::new(
                Cause::NotSupported,
                format!("{subject} does not support this compute mode (NOT_SUPPORTED)"),
            )
            .advise("tell your admin"),
            Self::NotFound => {
                Problem::new(Cause::GpuLost, format!("{subject} is gone")).advise(reset)
            }
            Self::Lost(why) => {
                Problem::new(Cause::GpuLost, format!("{subject} is lost ({why})")).advise(reset)
            }
            Self::Dropped => Problem::new(
                Cause::GpuLost,
                format!("{subject} is lost (NVML does not list it)"),
            )
            .advise(reset),
            Self::InHand => Problem::new(Cause::Internal, format!("{subject} is being changed")),
            Self::Hung => Problem::new(
                Cause::GpuHung,
                format!("{subject} hangs: the driver did not answer in time"),
            )
            .advise(reset),
            Self::Busy => Problem::new(
                Cause::GpuHung,
                format!("{subject} still hangs in an earlier call"),
            )
            .advise(reset),
            Self::Child(why) => Problem::new(
                Cause::Internal,
                format!("prologd's NVML child failed ({why})"),
            )
            .advise("tell your admin"),
        }
    }
}

pub type Answer = Result<Reading, DriverError>;

/// One use of the driver. NVML starts with the first call and ends when the session is closed or
/// dropped.
pub trait Session {
    /// Lists the GPUs in this view.
    fn scan(&mut self, view: &View) -> Result<Scan, DriverError>;
    /// What NVML found when it was last started, by a scan or for a call.
    fn last_scan(&self) -> Option<&Scan>;
    /// Makes the calls side by side, and answers them in order. NVML is started again if it cannot
    /// see their GPUs.
    fn run(&mut self, calls: &[Call]) -> Vec<Answer>;
    /// Whether any GPU was hidden when NVML was last started.
    fn has_hidden_gpus(&self) -> bool;
    /// Lets go of the driver. A later call starts it afresh.
    fn close(&mut self);
}

/// What a session is for, and what it is held to.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub purpose: Purpose,
    /// For NVML's start, and for each round of calls.
    pub limit: Duration,
    pub sees: Sees,
}

pub trait Driver: Send + Sync {
    fn session(&self, terms: Terms) -> Box<dyn Session + '_>;
    /// Whether no session has NVML open.
    fn is_unused(&self) -> bool;
}
