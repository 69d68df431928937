//! The only code that calls NVML: lists the GPUs, and reads and sets them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, OpenOptions};
use std::os::unix::fs::MetadataExt;
use std::panic::resume_unwind;
use std::sync::{Mutex, PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use gpu_mode_job::device_check::device_file;
use nix::errno::Errno;
use nvml_wrapper::enum_wrappers::device::{
    ComputeMode as NvmlMode, P2pCapabilitiesIndex, P2pStatus,
};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::{Answer, Call, Detail, DriverError, Process, Reading, Scan};
use gpu_mode_core::devices;
use gpu_mode_core::gpu::{Gpu, GpuId, Minor, NvmlIndex, Pci, Uuid};
use gpu_mode_core::util::lock;
use gpu_mode_job::mode::ComputeMode;

/// A lost GPU often answers UNKNOWN, but so does a kernel that timed out or was short of memory for
/// a moment.
const ATTEMPTS_ON_UNKNOWN: u32 = 3;
const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(200);

impl From<NvmlError> for DriverError {
    fn from(error: NvmlError) -> DriverError {
        match error {
            NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => DriverError::NoLibrary,
            NvmlError::DriverNotLoaded => DriverError::NotLoaded,
            NvmlError::LibRmVersionMismatch => DriverError::VersionMismatch,
            NvmlError::FailedToLoadSymbol(name) => DriverError::MissingFunction(name),
            NvmlError::FunctionNotFound => {
                DriverError::MissingFunction("FUNCTION_NOT_FOUND".to_owned())
            }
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

fn identify(nvml: &Nvml, index: u32) -> Result<(Gpu, Device<'_>), NvmlError> {
    let device = nvml.device_by_index(index)?;
    let id = GpuId {
        uuid: Uuid(device.uuid()?),
        minor: Minor(device.minor_number()?),
        pci: Pci(device.pci_info()?.bus_id),
    };
    Ok((
        Gpu {
            id,
            index: NvmlIndex(index),
            model: device.name()?,
        },
        device,
    ))
}

/// A GPU at one index, with its handle.
type Listed<'a> = Result<(Gpu, Device<'a>), NvmlError>;

/// NVML's own list. Driver 550 sleeps for 5 ms whenever it is asked for a handle, so all are asked
/// for at once.
fn identify_all(nvml: &Nvml) -> Result<Vec<Listed<'_>>, NvmlError> {
    let count = patiently(|| nvml.device_count())?;
    Ok(std::thread::scope(|scope| {
        let start = |index| scope.spawn(move || patiently(|| identify(nvml, index)));
        let threads: Vec<_> = (0..count).map(start).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
            .collect()
    }))
}

pub fn start() -> Result<Nvml, DriverError> {
    Ok(patiently(Nvml::init)?)
}

/// Why NVML does not list the GPU of a device file. `None` if the file is only left over, and there
/// is no such GPU.
fn why_unlisted(minor: Minor, listed: &[Result<Gpu, DriverError>]) -> Option<DriverError> {
    let opened = OpenOptions::new()
        .read(true)
        .write(true)
        .open(device_file(minor.0));
    match opened.map_err(|error| Errno::from_raw(error.raw_os_error().unwrap_or(0))) {
        // It is one of those that NVML counts and cannot name, or else NVML dropped it as it
        // started.
        Ok(_) => Some(
            listed
                .iter()
                .find_map(|gpu| gpu.clone().err())
                .unwrap_or(DriverError::Dropped),
        ),
        // The last two are a device cgroup around the daemon, which keeps the GPU from us on
        // purpose.
        Err(Errno::ENODEV | Errno::ENXIO | Errno::ENOENT | Errno::EPERM | Errno::EACCES) => None,
        Err(errno) => Some(DriverError::Lost(format!("opening it gives {errno}"))),
    }
}

fn mode_of(device: &Device<'_>) -> Result<ComputeMode, NvmlError> {
    Ok(match patiently(|| device.compute_mode())? {
        NvmlMode::Default => ComputeMode::Default,
        NvmlMode::ExclusiveProcess | NvmlMode::ExclusiveThread => ComputeMode::ExclusiveProcess,
        NvmlMode::Prohibited => ComputeMode::Prohibited,
    })
}

fn nvml_mode(mode: ComputeMode) -> NvmlMode {
    match mode {
        ComputeMode::Default => NvmlMode::Default,
        ComputeMode::ExclusiveProcess => NvmlMode::ExclusiveProcess,
        ComputeMode::Prohibited => NvmlMode::Prohibited,
    }
}

fn list_processes(device: &Device<'_>) -> Option<Vec<Process>> {
    // Driver 470 has only the older function.
    let found = device
        .running_compute_processes()
        .or_else(|_| device.running_compute_processes_v2())
        .ok()?;
    let owner = |pid| {
        fs::metadata(format!("/proc/{pid}"))
            .ok()
            .map(|metadata| metadata.uid())
    };
    Some(
        found
            .iter()
            .map(|process| Process {
                pid: process.pid,
                uid: owner(process.pid),
            })
            .collect(),
    )
}

fn shared<T>(handle: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    handle.read().unwrap_or_else(PoisonError::into_inner)
}

/// The GPUs of an NVML that has started.
pub struct Library<'a> {
    pub scan: Scan,
    /// Each is asked for once, since a look-up can sleep.
    handles: BTreeMap<Uuid, (GpuId, RwLock<Device<'a>>)>,
    /// The last reading of each GPU, so that a later call reads only what it may have changed.
    known: Mutex<BTreeMap<Uuid, Reading>>,
}

impl<'a> Library<'a> {
    /// Lists the GPUs that are not `hidden`.
    pub fn list(nvml: &'a Nvml, hidden: &BTreeSet<Minor>) -> Result<Library<'a>, DriverError> {
        let mut handles = BTreeMap::new();
        let mut scan = Scan {
            driver: nvml.sys_driver_version().unwrap_or_default(),
            ..Scan::default()
        };
        for found in identify_all(nvml)? {
            match found {
                Ok((gpu, device)) => {
                    handles.insert(gpu.id.uuid.clone(), (gpu.id.clone(), RwLock::new(device)));
                    scan.listed.push(Ok(gpu));
                }
                Err(error) => scan.listed.push(Err(error.into())),
            }
        }
        for minor in devices::present() {
            if !hidden.contains(&minor) && scan.gpu_with(minor).is_none() {
                scan.unlisted
                    .extend(why_unlisted(minor, &scan.listed).map(|error| (minor, error)));
            }
        }
        Ok(Library {
            scan,
            handles,
            known: Mutex::default(),
        })
    }

    /// The GPU as it is now, which may be at another address, and its handle.
    fn find(&self, wanted: &GpuId) -> Result<&(GpuId, RwLock<Device<'a>>), DriverError> {
        let why_not = || {
            self.scan
                .fault_of(wanted.minor)
                .cloned()
                .unwrap_or(DriverError::NotFound)
        };
        self.handles.get(&wanted.uuid).ok_or_else(why_not)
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
        let Ok((_, peer)) = self.find(other) else {
            return false;
        };
        let status = device.p2p_status(&shared(peer), P2pCapabilitiesIndex::Read);
        status.is_ok_and(|status| !matches!(status, P2pStatus::Ok | P2pStatus::Unknown))
    }

    pub fn perform(&self, call: &Call) -> Answer {
        let (gpu, handle) = self.find(call.gpu())?;
        match call {
            Call::Read { detail, .. } => {
                let device = shared(handle);
                let processes = match detail {
                    Detail::Mode => None,
                    Detail::Processes => list_processes(&device),
                };
                Ok(Reading {
                    processes,
                    ..self.read(&device, gpu)?
                })
            }
            Call::Set { mode, .. } => {
                let mut device = handle.write().unwrap_or_else(PoisonError::into_inner);
                let before = self.recall(&device, gpu)?;
                patiently(|| device.set_compute_mode(nvml_mode(*mode)))?;
                Ok(Reading {
                    mode: mode_of(&device)?,
                    ..before
                })
            }
            Call::Peers { others, .. } => {
                let device = shared(handle);
                let cut_off = others
                    .iter()
                    .filter(|other| self.has_no_path(&device, other));
                let no_peer_path = cut_off.map(|other| other.pci.clone()).collect();
                Ok(Reading {
                    no_peer_path,
                    ..self.recall(&device, gpu)?
                })
            }
        }
    }
}
