//! The NVIDIA driver as the engine sees it. NVML itself runs only in a short-lived [`child`], because a call can
//! hang for good and an open handle blocks GPU resets; [`session`] is the daemon's end of that child.

pub mod child;
pub mod session;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Mode;
use crate::gpu::{Gpu, GpuId, NvmlIndex, Pci};
use crate::problem::{Cause, Problem};
use crate::util::by_name;

/// Whom a session works for. Each purpose has its own locks, so a look never stands in the way of a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    Change,
    RootLook,
    UserLook,
}

/// Something to do on one GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Call {
    /// Reads the GPU at this index.
    Find(NvmlIndex),
    Read {
        pci: Pci,
        processes: bool,
    },
    /// Sets the mode, if the GPU at that address is still this one, and reads it back.
    Set {
        gpu: GpuId,
        #[serde(with = "by_name")]
        mode: Mode,
    },
    /// Reads the GPU, and which of the others it has no peer path to.
    Peers {
        pci: Pci,
        others: Vec<Pci>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub uid: Option<u32>,
}

/// A GPU's state after a call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    pub gpu: Gpu,
    #[serde(with = "by_name")]
    pub mode: Mode,
    pub mig: bool,
    pub persistent: bool,
    /// `None` unless they were asked for and the driver can list them.
    pub processes: Option<Vec<Process>>,
    pub no_peer_path: Vec<Pci>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DriverInfo {
    pub version: String,
    pub gpus: u32,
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
    Hung,
    /// An earlier child is still in a call on this GPU.
    Busy,
    /// The child could not be run, which is our failure and not the driver's.
    Child(String),
}

impl DriverError {
    /// The problem for a job. `subject` names the GPU that the call was about.
    pub fn about(&self, subject: impl std::fmt::Display) -> Problem {
        let reset = "an admin must reset it or reboot the node";
        match self {
            Self::NoLibrary => Cause::Driver.says("libnvidia-ml.so.1 cannot be loaded; install the NVIDIA driver"),
            Self::NotLoaded => Cause::Driver.says("the NVIDIA kernel driver is not loaded; an admin must load it"),
            Self::VersionMismatch => Cause::Driver
                .says("the NVIDIA library and kernel driver differ in version; an admin must reboot the node"),
            Self::NoStart(why) => Cause::Driver.says(format!("the NVIDIA driver does not start ({why}); check dmesg")),
            Self::MissingFunction(name) => {
                Cause::NotSupported.says(format!("the NVIDIA driver is too old ({name}); an admin must upgrade it"))
            }
            Self::NoPermission => {
                Cause::Internal.says(format!("the driver denies prologd access to {subject}; it needs CAP_SYS_ADMIN"))
            }
            Self::NotSupported => Cause::NotSupported
                .says(format!("{subject} does not support this compute mode (NOT_SUPPORTED); drop --gpu-mode")),
            Self::NotFound => Cause::GpuLost.says(format!("{subject} is gone; {reset}")),
            Self::Lost(why) => Cause::GpuLost.says(format!("{subject} is lost ({why}); {reset}")),
            Self::Hung => Cause::GpuHung.says(format!("{subject} hangs: the driver did not answer in time; {reset}")),
            Self::Busy => Cause::GpuHung.says(format!("{subject} still hangs in an earlier call; {reset}")),
            Self::Child(why) => Cause::Internal.says(format!("prologd's NVML child failed ({why}); tell your admin")),
        }
    }
}

pub type Answer = Result<Reading, DriverError>;

/// One use of the driver. NVML starts with the first call and ends when the session is closed or dropped.
pub trait Session {
    fn info(&mut self) -> Result<DriverInfo, DriverError>;
    /// Makes the calls side by side, and answers them in order.
    fn run(&mut self, calls: &[Call]) -> Vec<Answer>;
    /// Lets go of the driver. A later call starts it afresh.
    fn close(&mut self);
}

pub trait Driver: Send + Sync {
    fn session(&self, purpose: Purpose, limit: Duration) -> Box<dyn Session + '_>;
}
