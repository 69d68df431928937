//! The only code that loads NVML. It runs as `prologd --nvml-child`, with a socket to the daemon as standard input.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use gpu_mode_common::files;
use nix::sys::{prctl, signal::Signal};
use nvml_wrapper::enum_wrappers::device::{ComputeMode, P2pCapabilitiesIndex, P2pStatus};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::{Answer, Call, DriverError, DriverInfo, Process, Purpose, Reading};
use crate::Mode;
use crate::gpu::{Gpu, GpuId, Minor, NvmlIndex, Pci, Uuid};
use crate::protocol::{self, Channel};
use crate::util::{lock, run_path};

/// Holds one lock file for each GPU and purpose.
pub const BUSY_DIR: &str = "busy";
/// A look waits this long for another look, and a change for a killed child to be gone.
const LOCK_LIMIT: Duration = Duration::from_secs(1);
/// The daemon ends a child much sooner. This is for a daemon that is itself stuck.
const IDLE_LIMIT: Duration = Duration::from_secs(3600);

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
            // A lost GPU often answers UNKNOWN rather than GPU_IS_LOST.
            other => DriverError::Lost(other.to_string()),
        }
    }
}

/// The kernel keeps this lock for as long as a call cannot be killed, whatever becomes of the daemon.
fn occupy(purpose: Purpose, call: &Call) -> Result<File, DriverError> {
    let name = match call {
        Call::Find(index) => index.to_string(),
        Call::Read { pci, .. } | Call::Peers { pci, .. } | Call::Set { gpu: GpuId { pci, .. }, .. } => pci.to_string(),
    };
    let failed = |error: io::Error| DriverError::Child(error.to_string());
    let file = files::lock_file(&run_path(BUSY_DIR).join(format!("{purpose:?}-{name}"))).map_err(failed)?;
    let deadline = Instant::now() + LOCK_LIMIT;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(failed(error)),
            Err(TryLockError::WouldBlock) if Instant::now() > deadline => return Err(DriverError::Busy),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(2)),
        }
    }
}

fn read(device: &Device<'_>) -> Answer {
    let id =
        GpuId { uuid: Uuid(device.uuid()?), minor: Minor(device.minor_number()?), pci: Pci(device.pci_info()?.bus_id) };
    Ok(Reading {
        gpu: Gpu { id, index: NvmlIndex(device.index()?), model: device.name()? },
        mode: match device.compute_mode()? {
            ComputeMode::Default => Mode::P2p,
            ComputeMode::ExclusiveProcess | ComputeMode::ExclusiveThread => Mode::Exclusive,
            ComputeMode::Prohibited => Mode::Prohibited,
        },
        // GPUs without MIG answer NOT_SUPPORTED.
        mig: device.mig_mode().is_ok_and(|mig| mig.current != 0),
        persistent: device.is_in_persistent_mode().unwrap_or(false),
        processes: None,
        no_peer_path: Vec::new(),
    })
}

fn list_processes(device: &Device<'_>) -> Option<Vec<Process>> {
    // Driver 470 has only the older function.
    let found = device.running_compute_processes().or_else(|_| device.running_compute_processes_v2()).ok()?;
    let owner = |pid| fs::metadata(format!("/proc/{pid}")).ok().map(|metadata| metadata.uid());
    Some(found.iter().map(|process| Process { pid: process.pid, uid: owner(process.pid) }).collect())
}

fn perform(nvml: &Nvml, purpose: Purpose, call: &Call) -> Answer {
    let _busy = occupy(purpose, call)?;
    // Look-up by UUID would fail if any GPU of the node were lost.
    let open = |pci: &Pci| nvml.device_by_pci_bus_id(pci.0.as_str());
    match call {
        Call::Find(index) => read(&nvml.device_by_index(index.0)?),
        Call::Read { pci, processes } => {
            let device = open(pci)?;
            Ok(Reading { processes: processes.then(|| list_processes(&device)).flatten(), ..read(&device)? })
        }
        Call::Set { gpu, mode } => {
            let mut device = open(&gpu.pci)?;
            if device.uuid()? != gpu.uuid.0 {
                return Err(DriverError::NotFound);
            }
            device.set_compute_mode(match mode {
                Mode::P2p => ComputeMode::Default,
                Mode::Exclusive => ComputeMode::ExclusiveProcess,
                Mode::Prohibited => ComputeMode::Prohibited,
            })?;
            read(&device)
        }
        Call::Peers { pci, others } => {
            let device = open(pci)?;
            let cut_off = |other: &&Pci| {
                let status = open(other).and_then(|peer| device.p2p_status(&peer, P2pCapabilitiesIndex::Read));
                status.is_ok_and(|status| !matches!(status, P2pStatus::Ok | P2pStatus::Unknown))
            };
            Ok(Reading { no_peer_path: others.iter().filter(cut_off).cloned().collect(), ..read(&device)? })
        }
    }
}

fn start() -> Result<(Nvml, DriverInfo), DriverError> {
    let nvml = Nvml::init()?;
    let info = DriverInfo { version: nvml.sys_driver_version().unwrap_or_default(), gpus: nvml.device_count()? };
    Ok((nvml, info))
}

/// Reports whether NVML started, then answers batches of calls, each as soon as it is done, until the daemon hangs up.
pub fn serve(daemon_pid: u32) -> io::Result<()> {
    // Otherwise a call that a dead daemon had queued could land after its successor's.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    if std::os::unix::process::parent_id() != daemon_pid {
        return Ok(());
    }
    prctl::set_name(c"prologd-nvml")?;
    let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let writer = Mutex::new(stream.try_clone()?);
    let mut channel = Channel::new(stream)?;

    let started = start().map_err(|error| match error {
        DriverError::Lost(why) => DriverError::NoStart(why),
        other => other,
    });
    channel.send(&started.as_ref().map(|(_, info)| info))?;
    let Ok((nvml, _)) = started else { return Ok(()) };

    while let Ok((purpose, calls)) = channel.receive::<(Purpose, Vec<Call>)>(IDLE_LIMIT) {
        let answer = |number: usize| {
            let line = protocol::encode(&(number, perform(&nvml, purpose, &calls[number])));
            let _ = line.and_then(|line| lock(&writer).write_all(&line));
        };
        std::thread::scope(|scope| {
            for number in 1..calls.len() {
                scope.spawn(move || answer(number));
            }
            if !calls.is_empty() {
                answer(0);
            }
        });
    }
    Ok(())
}
