//! The only code that calls NVML: lists the GPUs, and reads and sets them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, OpenOptions};
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;
use std::time::Duration;

use gpu_mode_common::device_check::device_file;
use nix::errno::Errno;
use nvml_wrapper::enum_wrappers::device::{ComputeMode, P2pCapabilitiesIndex, P2pStatus};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::{Answer, Call, DriverError, Process, Reading, Scan};
use crate::gpu::{Gpu, GpuId, Minor, NvmlIndex, Pci, Uuid};
use crate::util::lock;
use crate::{Mode, devices};

/// A lost GPU often answers UNKNOWN, but so does a kernel that timed out or was short of memory for a moment.
const ATTEMPTS_ON_UNKNOWN: u32 = 3;
const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(200);

impl From<NvmlError> for DriverError {
    fn from(error: NvmlError) -> DriverError {
        match error {
            NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => DriverError::NoLibrary,
            NvmlError::DriverNotLoaded => DriverError::NotLoaded,
            NvmlError::LibRmVersionMismatch => DriverError::VersionMismatch,
            NvmlError::FailedToLoadSymbol(name) => DriverError::MissingFunction(name),
            NvmlError::FunctionNotFound => DriverError::MissingFunction("FUNCTION_NOT_FOUND".to_owned()),
            NvmlError::NoPermission => DriverError::NoPermission,
            NvmlError::NotSupported => DriverError::NotSupported,
            NvmlError::NotFound => DriverError::NotFound,
            other => DriverError::Lost(other.to_string()),
        }
    }
}

/// Makes a call, and again a few times while its failure may be a passing one.
fn patiently<T>(mut call: impl FnMut() -> Result<T, NvmlError>) -> Result<T, NvmlError> {
    for _ in 1..ATTEMPTS_ON_UNKNOWN {
        match call() {
            Err(NvmlError::Unknown | NvmlError::Timeout) => std::thread::sleep(BETWEEN_ATTEMPTS),
            result => return result,
        }
    }
    call()
}

fn identify(nvml: &Nvml, index: u32) -> Result<Gpu, NvmlError> {
    let device = nvml.device_by_index(index)?;
    let id =
        GpuId { uuid: Uuid(device.uuid()?), minor: Minor(device.minor_number()?), pci: Pci(device.pci_info()?.bus_id) };
    Ok(Gpu { id, index: NvmlIndex(index), model: device.name()? })
}

/// Why NVML does not list the GPU of a device file. `None` if the file is only left over, and there is no such GPU.
fn why_unlisted(minor: Minor, listed: &[Result<Gpu, DriverError>]) -> Option<DriverError> {
    let opened = OpenOptions::new().read(true).write(true).open(device_file(minor.0));
    match opened.map_err(|error| Errno::from_raw(error.raw_os_error().unwrap_or(0))) {
        // It is one of those that NVML counts and cannot name, or else NVML dropped it as it started.
        Ok(_) => Some(listed.iter().find_map(|gpu| gpu.clone().err()).unwrap_or(DriverError::Dropped)),
        // The last two are a device cgroup around the daemon, which keeps the GPU from us on purpose.
        Err(Errno::ENODEV | Errno::ENXIO | Errno::ENOENT | Errno::EPERM | Errno::EACCES) => None,
        Err(errno) => Some(DriverError::Lost(format!("opening it gives {errno}"))),
    }
}

fn mode_of(device: &Device<'_>) -> Result<Mode, NvmlError> {
    Ok(match patiently(|| device.compute_mode())? {
        ComputeMode::Default => Mode::P2p,
        ComputeMode::ExclusiveProcess | ComputeMode::ExclusiveThread => Mode::Exclusive,
        ComputeMode::Prohibited => Mode::Prohibited,
    })
}

fn nvml_mode(mode: Mode) -> ComputeMode {
    match mode {
        Mode::P2p => ComputeMode::Default,
        Mode::Exclusive => ComputeMode::ExclusiveProcess,
        Mode::Prohibited => ComputeMode::Prohibited,
    }
}

fn list_processes(device: &Device<'_>) -> Option<Vec<Process>> {
    // Driver 470 has only the older function.
    let found = device.running_compute_processes().or_else(|_| device.running_compute_processes_v2()).ok()?;
    let owner = |pid| fs::metadata(format!("/proc/{pid}")).ok().map(|metadata| metadata.uid());
    Some(found.iter().map(|process| Process { pid: process.pid, uid: owner(process.pid) }).collect())
}

/// NVML, started.
pub struct Library {
    nvml: Nvml,
    pub scan: Scan,
    /// The last reading of each GPU, so that a later call reads only what it may have changed.
    known: Mutex<BTreeMap<Uuid, Reading>>,
}

impl Library {
    /// Starts NVML, and lists the GPUs that are not `hidden`.
    pub fn start(hidden: &BTreeSet<Minor>) -> Result<Library, DriverError> {
        let nvml = patiently(Nvml::init)?;
        let mut scan = Scan { driver: nvml.sys_driver_version().unwrap_or_default(), ..Scan::default() };
        for index in 0..nvml.device_count()? {
            scan.listed.push(patiently(|| identify(&nvml, index)).map_err(DriverError::from));
        }
        for minor in devices::present() {
            if !hidden.contains(&minor) && scan.gpu_with(minor).is_none() {
                scan.unlisted.extend(why_unlisted(minor, &scan.listed).map(|error| (minor, error)));
            }
        }
        Ok(Library { nvml, scan, known: Mutex::default() })
    }

    /// The GPU as it is now, which may be at another address. NVML's look-up by UUID would fail if any GPU were lost.
    fn open(&self, wanted: &GpuId) -> Result<(Device<'_>, &GpuId), DriverError> {
        match self.scan.gpus().find(|gpu| gpu.id.uuid == wanted.uuid) {
            Some(gpu) => Ok((self.nvml.device_by_index(gpu.index.0)?, &gpu.id)),
            None => Err(self.scan.fault_of(wanted.minor).cloned().unwrap_or(DriverError::NotFound)),
        }
    }

    fn read(&self, device: &Device<'_>, gpu: &GpuId) -> Answer {
        let reading = Reading {
            gpu: gpu.clone(),
            mode: mode_of(device)?,
            // GPUs without MIG answer NOT_SUPPORTED.
            mig: device.mig_mode().is_ok_and(|mig| mig.current != 0),
            persistent: device.is_in_persistent_mode().unwrap_or(false),
            processes: None,
            no_peer_path: Vec::new(),
        };
        lock(&self.known).insert(gpu.uuid.clone(), reading.clone());
        Ok(reading)
    }

    fn recall(&self, device: &Device<'_>, gpu: &GpuId) -> Answer {
        let known = lock(&self.known).get(&gpu.uuid).cloned();
        known.map_or_else(|| self.read(device, gpu), Ok)
    }

    fn has_no_path(&self, device: &Device<'_>, other: &GpuId) -> bool {
        let Ok((peer, _)) = self.open(other) else { return false };
        let status = device.p2p_status(&peer, P2pCapabilitiesIndex::Read);
        status.is_ok_and(|status| !matches!(status, P2pStatus::Ok | P2pStatus::Unknown))
    }

    pub fn perform(&self, call: &Call) -> Answer {
        let (mut device, gpu) = self.open(call.gpu())?;
        match call {
            Call::Read { processes, .. } => {
                let processes = processes.then(|| list_processes(&device)).flatten();
                Ok(Reading { processes, ..self.read(&device, gpu)? })
            }
            Call::Set { mode, .. } => {
                let before = self.recall(&device, gpu)?;
                patiently(|| device.set_compute_mode(nvml_mode(*mode)))?;
                Ok(Reading { mode: mode_of(&device)?, ..before })
            }
            Call::Peers { others, .. } => {
                let cut_off = others.iter().filter(|other| self.has_no_path(&device, other));
                let no_peer_path = cut_off.map(|other| other.pci.clone()).collect();
                Ok(Reading { no_peer_path, ..self.recall(&device, gpu)? })
            }
        }
    }
}
