//! Finds out whether processes can really use a GPU, by opening it through CUDA as an application
//! would.

use std::ffi::{c_int, c_uint, c_void};
use std::fmt;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::CommandResult;
use gpu_mode_core::gpu::Uuid;
use gpu_mode_core::protocol::{self, Channel};

const PROBE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Admission {
    NoCuda,
    /// CUDA's error before it came to the GPU, which says nothing of the mode.
    Broken(i32),
    Refused(i32),
    Admitted,
}

impl fmt::Display for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Admission::NoCuda => write!(f, "libcuda.so.1 is not installed"),
            Admission::Broken(code) => write!(f, "CUDA does not start (error {code})"),
            Admission::Refused(code) => write!(f, "refused (CUDA error {code})"),
            Admission::Admitted => write!(f, "admitted"),
        }
    }
}

/// How a probe fared, and the GPU that CUDA gave it.
type ProbeResult = (Admission, Option<Uuid>);

/// As NVML writes it.
pub fn uuid_of(bytes: [u8; 16]) -> Uuid {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &hex[group]);
    Uuid(format!("GPU-{}", groups.join("-")))
}

#[allow(unsafe_code)]
fn open_gpu() -> Result<ProbeResult, libloading::Error> {
    let (mut device, mut context, mut uuid) = (0, std::ptr::null_mut(), [0; 16]);
    // SAFETY: these are the signatures of CUDA's driver API, and the library is never unloaded.
    unsafe {
        let cuda = std::mem::ManuallyDrop::new(libloading::Library::new("libcuda.so.1")?);
        let init = cuda.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit")?;
        let get = cuda.get::<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>(b"cuDeviceGet")?;
        let get_uuid =
            cuda.get::<unsafe extern "C" fn(*mut [u8; 16], c_int) -> c_int>(b"cuDeviceGetUuid")?;
        let retain = cuda.get::<unsafe extern "C" fn(*mut *mut c_void, c_int) -> c_int>(
            b"cuDevicePrimaryCtxRetain",
        )?;
        let started = match init(0) {
            0 => get(&mut device, 0),
            code => code,
        };
        if started != 0 {
            return Ok((Admission::Broken(started), None));
        }
        let opened = (get_uuid(&mut uuid, device) == 0).then(|| uuid_of(uuid));
        Ok(match retain(&mut context, device) {
            0 => (Admission::Admitted, opened),
            code => (Admission::Refused(code), opened),
        })
    }
}

/// `gpu-mode cuda-probe`: opens the visible GPU, reports on the socket that is its input, and stays
/// until that closes.
pub fn probe() -> CommandResult {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.write_all(&protocol::encode(
        &open_gpu().unwrap_or((Admission::NoCuda, None)),
    )?)?;
    socket.read_to_end(&mut Vec::new())?;
    Ok(true)
}

/// A process that has tried to open a GPU, and keeps it open until this is dropped.
pub struct Probe {
    child: Child,
    channel: Channel,
    pub admission: Admission,
    pub opened: Option<Uuid>,
}

impl Probe {
    pub fn start(gpu: &Uuid, variables: &[(&str, String)]) -> io::Result<Probe> {
        let (ours, theirs) = UnixStream::pair()?;
        let channel = Channel::new(ours)?;
        let child = Command::new("/proc/self/exe")
            .arg("cuda-probe")
            .env("CUDA_VISIBLE_DEVICES", &gpu.0)
            .envs(variables.iter().cloned())
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()?;
        let mut probe = Probe {
            child,
            channel,
            admission: Admission::NoCuda,
            opened: None,
        };
        (probe.admission, probe.opened) = probe.channel.receive(PROBE_LIMIT)?;
        Ok(probe)
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        let _ = self.child.kill();
        gpu_mode_core::util::exits_within(&mut self.child, PROBE_LIMIT);
    }
}
