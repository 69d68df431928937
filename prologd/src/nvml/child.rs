//! The only code that loads NVML. It runs as `prologd --nvml-child`, with a socket to the daemon as standard input.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use nix::fcntl::Flock;
use nix::sys::{prctl, signal::Signal};
use nvml_wrapper::enum_wrappers::device::{ComputeMode, P2pCapabilitiesIndex, P2pStatus};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::{Answer, Call, DriverError, DriverInfo, Process, Purpose, Reading};
use crate::Mode;
use crate::gpu::{Gpu, GpuId, Minor, NvmlIndex, Pci, Uuid};
use crate::protocol::{self, Channel};
use crate::util::{lock, run_path, try_lock_file};

/// Holds one lock file for each GPU and purpose.
pub const BUSY_DIR: &str = "busy";
/// A look waits this long for another look, and a change for a killed child to be gone.
const LOCK_LIMIT: Duration = Duration::from_secs(1);
const SLOW_BATCH: Duration = Duration::from_millis(2);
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
fn occupy(purpose: Purpose, call: &Call) -> Result<Flock<File>, DriverError> {
    let name = match call {
        Call::Find(index) => index.to_string(),
        Call::Read { pci, .. } | Call::Peers { pci, .. } | Call::Set { gpu: GpuId { pci, .. }, .. } => pci.to_string(),
    };
    let path = run_path(BUSY_DIR).join(format!("{purpose:?}-{name}"));
    let deadline = Instant::now() + LOCK_LIMIT;
    loop {
        match try_lock_file(&path) {
            Ok(Some(lock)) => return Ok(lock),
            Err(error) => return Err(DriverError::Child(error.to_string())),
            Ok(None) if Instant::now() > deadline => return Err(DriverError::Busy),
            Ok(None) => std::thread::sleep(Duration::from_millis(2)),
        }
    }
}

fn mode_of(device: &Device<'_>) -> Result<Mode, NvmlError> {
    Ok(match device.compute_mode()? {
        ComputeMode::Default => Mode::P2p,
        ComputeMode::ExclusiveProcess | ComputeMode::ExclusiveThread => Mode::Exclusive,
        ComputeMode::Prohibited => Mode::Prohibited,
    })
}

fn read(device: &Device<'_>) -> Answer {
    let id =
        GpuId { uuid: Uuid(device.uuid()?), minor: Minor(device.minor_number()?), pci: Pci(device.pci_info()?.bus_id) };
    Ok(Reading {
        gpu: Gpu { id, index: NvmlIndex(device.index()?), model: device.name()? },
        mode: mode_of(device)?,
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

/// NVML, and the last reading of each GPU, so that a later call reads only what it may have changed.
struct Reader {
    nvml: Nvml,
    known: Mutex<BTreeMap<Pci, Reading>>,
}

impl Reader {
    /// Look-up by UUID would fail if any GPU of the node were lost.
    fn open(&self, pci: &Pci) -> Result<Device<'_>, NvmlError> {
        self.nvml.device_by_pci_bus_id(pci.0.as_str())
    }

    fn read(&self, device: &Device<'_>) -> Answer {
        read(device).inspect(|reading| drop(lock(&self.known).insert(reading.gpu.id.pci.clone(), reading.clone())))
    }

    fn recall(&self, pci: &Pci, device: &Device<'_>) -> Answer {
        let known = lock(&self.known).get(pci).cloned();
        known.map_or_else(|| self.read(device), Ok)
    }

    fn perform(&self, purpose: Purpose, call: &Call) -> Answer {
        let _busy = occupy(purpose, call)?;
        match call {
            Call::Find(index) => self.read(&self.nvml.device_by_index(index.0)?),
            Call::Read { pci, processes } => {
                let device = self.open(pci)?;
                Ok(Reading { processes: processes.then(|| list_processes(&device)).flatten(), ..self.read(&device)? })
            }
            Call::Set { gpu, mode } => {
                let mut device = self.open(&gpu.pci)?;
                let before = self.recall(&gpu.pci, &device)?;
                if before.gpu.id.uuid != gpu.uuid {
                    return Err(DriverError::NotFound);
                }
                device.set_compute_mode(match mode {
                    Mode::P2p => ComputeMode::Default,
                    Mode::Exclusive => ComputeMode::ExclusiveProcess,
                    Mode::Prohibited => ComputeMode::Prohibited,
                })?;
                Ok(Reading { mode: mode_of(&device)?, ..before })
            }
            Call::Peers { pci, others } => {
                let device = self.open(pci)?;
                let cut_off = |other: &&Pci| {
                    let status = self.open(other).and_then(|peer| device.p2p_status(&peer, P2pCapabilitiesIndex::Read));
                    status.is_ok_and(|status| !matches!(status, P2pStatus::Ok | P2pStatus::Unknown))
                };
                Ok(Reading {
                    no_peer_path: others.iter().filter(cut_off).cloned().collect(),
                    ..self.recall(pci, &device)?
                })
            }
        }
    }
}

/// Does `work` for each number below `count`. Most calls take less time than starting a thread does, so they are made
/// one after another, until one is slow: then each that is left gets a thread, and none waits for a GPU that hangs.
fn side_by_side(count: usize, work: impl Fn(usize) + Sync) {
    let next = AtomicUsize::new(0);
    let work_off =
        || std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|at| *at < count).for_each(&work);
    let (working, finished) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let (next, work_off) = (&next, &work_off);
        if count > 1 {
            scope.spawn(move || {
                if finished.recv_timeout(SLOW_BATCH) == Err(RecvTimeoutError::Timeout) {
                    (next.load(Relaxed)..count).for_each(|_| drop(scope.spawn(work_off)));
                }
            });
        }
        work_off();
        drop(working);
    });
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
    let reader = Reader { nvml, known: Mutex::default() };

    while let Ok((purpose, calls)) = channel.receive::<(Purpose, Vec<Call>)>(IDLE_LIMIT) {
        side_by_side(calls.len(), |number| {
            let line = protocol::encode(&(number, reader.perform(purpose, &calls[number])));
            let _ = line.and_then(|line| lock(&writer).write_all(&line));
        });
    }
    Ok(())
}
