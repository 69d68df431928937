//! One start of NVML, which only reads.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};
use std::{fs, io};

use gpu_mode_core::gpu::{Minor, Uuid};
use gpu_mode_daemon::nvml::hide::hide;
use gpu_mode_job::mode::ComputeMode;
use nix::sched::{CloneFlags, unshare};
use nvml_wrapper::enum_wrappers::device::{ComputeMode as NvmlMode, P2pCapabilitiesIndex};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

use crate::child::{self, ANSWER_LIMIT, RunningRole};

/// How an error starts if NVML did not get its turn.
pub const CANNOT_MOUNT: &str = "this user may not mount";

#[derive(Serialize, Deserialize)]
pub enum Setup {
    Plain,
    /// In a mount namespace, as prologd does it.
    Hiding(BTreeSet<Minor>),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Gpu {
    pub index: usize,
    pub uuid: Uuid,
    pub minor: Minor,
    pub pci: String,
    pub model: String,
    pub mode: Result<ComputeMode, String>,
    pub is_persistent: Result<bool, String>,
    pub has_mig: Result<bool, String>,
    pub process_count: Result<usize, String>,
}

#[derive(Serialize, Deserialize)]
pub struct Machine {
    pub driver: String,
    /// In NVML's order.
    pub gpus: Vec<Gpu>,
    /// Whether the first two GPUs have a peer path, in NVML's words.
    pub peer_status: Option<Result<String, String>>,
    pub time_to_start: Duration,
    /// NVIDIA's device files that were open once it had started.
    pub open_files: BTreeSet<String>,
}

impl Gpu {
    pub fn is_idle(&self) -> bool {
        self.process_count == Ok(0) && self.has_mig == Ok(false)
    }
}

pub fn look(setup: &Setup) -> Result<Machine, String> {
    let mut child = RunningRole::start(child::command("read-nvml"))?;
    child.tell(setup)?;
    child.answer()?
}

fn in_words<T>(result: Result<T, NvmlError>) -> Result<T, String> {
    result.map_err(|error| match error {
        // The loader's own words may have a user's folder in them.
        NvmlError::LibloadingError(_) => "libnvidia-ml.so.1 cannot be loaded".to_owned(),
        error => error.to_string(),
    })
}

fn read_gpu(device: &Device<'_>) -> Result<Gpu, NvmlError> {
    let mode = device.compute_mode().map(|mode| match mode {
        NvmlMode::Default => ComputeMode::Default,
        NvmlMode::ExclusiveProcess | NvmlMode::ExclusiveThread => ComputeMode::ExclusiveProcess,
        NvmlMode::Prohibited => ComputeMode::Prohibited,
    });
    let has_mig = match device.mig_mode() {
        Err(NvmlError::NotSupported) => Ok(false),
        mig => mig.map(|mig| mig.current != 0),
    };
    let processes = device.running_compute_processes();
    let processes = processes.or_else(|_| device.running_compute_processes_v2());
    Ok(Gpu {
        index: device.index()? as usize,
        uuid: Uuid(device.uuid()?),
        minor: Minor(device.minor_number()?),
        pci: device.pci_info()?.bus_id,
        model: device.name()?,
        mode: in_words(mode),
        is_persistent: in_words(device.is_in_persistent_mode()),
        has_mig: in_words(has_mig),
        process_count: in_words(processes.map(|list| list.len())),
    })
}

fn open_device_files() -> BTreeSet<String> {
    let descriptors = fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten();
    descriptors
        .filter_map(|entry| Some(entry.path().read_link().ok()?.to_str()?.to_owned()))
        .filter(|file| file.starts_with("/dev/nvidia"))
        .collect()
}

fn read_machine() -> Result<Machine, NvmlError> {
    let began = Instant::now();
    let nvml = Nvml::init()?;
    let (time_to_start, open_files) = (began.elapsed(), open_device_files());
    let devices = (0..nvml.device_count()?).map(|index| nvml.device_by_index(index));
    let devices: Vec<Device<'_>> = devices.collect::<Result<_, _>>()?;
    let peer_status = devices.first_chunk().map(|[first, second]| {
        let status = first.p2p_status(second, P2pCapabilitiesIndex::Read);
        in_words(status.map(|status| format!("{status:?}")))
    });
    Ok(Machine {
        driver: nvml.sys_driver_version()?,
        gpus: devices.iter().map(read_gpu).collect::<Result<_, _>>()?,
        peer_status,
        time_to_start,
        open_files,
    })
}

/// Anyone but root may mount only in a user namespace.
fn hide_as_anyone(minors: &BTreeSet<Minor>) -> nix::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS).or_else(|_| unshare(CloneFlags::CLONE_NEWUSER))?;
    hide(minors)
}

pub fn serve() -> io::Result<()> {
    let mut parent = child::channel_to_parent()?;
    let ready = match parent.receive(ANSWER_LIMIT)? {
        Setup::Plain => Ok(()),
        Setup::Hiding(minors) => {
            hide_as_anyone(&minors).map_err(|errno| format!("{CANNOT_MOUNT} ({errno})"))
        }
    };
    parent.send(&ready.and_then(|()| in_words(read_machine())))
}
