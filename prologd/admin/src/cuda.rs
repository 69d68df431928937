//! Finds out whether processes can really use a GPU, by opening it through CUDA as an application
//! would.

use std::ffi::{c_int, c_uint, c_void};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::CommandResult;
use gpu_mode_shared::gpu::Uuid;
use gpu_mode_shared::protocol::{self, Channel};

const PROBE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Admission {
    NoCuda,
    /// CUDA's error before it came to the GPU, which says nothing of the mode.
    Broken(i32),
    Refused(i32),
    Admitted,
}

#[allow(unsafe_code)]
fn open_gpu() -> Result<Admission, libloading::Error> {
    let (mut device, mut context) = (0, std::ptr::null_mut());
    // SAFETY: these are the signatures of CUDA's driver API, and the library is never unloaded.
    unsafe {
        let cuda = std::mem::ManuallyDrop::new(libloading::Library::new("libcuda.so.1")?);
        let init = cuda.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit")?;
        let get = cuda.get::<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>(b"cuDeviceGet")?;
        let retain = cuda.get::<unsafe extern "C" fn(*mut *mut c_void, c_int) -> c_int>(
            b"cuDevicePrimaryCtxRetain",
        )?;
        Ok(
            match Some(init(0))
                .filter(|code| *code != 0)
                .unwrap_or_else(|| get(&mut device, 0))
            {
                0 => Some(retain(&mut context, device))
                    .filter(|code| *code != 0)
                    .map_or(Admission::Admitted, Admission::Refused),
                code => Admission::Broken(code),
            },
        )
    }
}

/// `gpu-mode cuda-probe`: opens the visible GPU, reports on the socket that is its input, and stays
/// until that closes.
pub fn probe() -> CommandResult {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.write_all(&protocol::encode(&open_gpu().unwrap_or(Admission::NoCuda))?)?;
    socket.read_to_end(&mut Vec::new())?;
    Ok(true)
}

/// A process that has tried to open a GPU, and keeps it open until this is dropped.
pub struct Probe {
    child: Child,
    channel: Channel,
}

impl Probe {
    pub fn start(gpu: &Uuid) -> io::Result<(Probe, Admission)> {
        let (ours, theirs) = UnixStream::pair()?;
        let channel = Channel::new(ours)?;
        let child = Command::new("/proc/self/exe")
            .arg("cuda-probe")
            .env("CUDA_VISIBLE_DEVICES", &gpu.0)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()?;
        let mut probe = Probe { child, channel };
        let admission = probe.channel.receive(PROBE_LIMIT)?;
        Ok((probe, admission))
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        let _ = self.child.kill();
        gpu_mode_shared::util::exits_within(&mut self.child, PROBE_LIMIT);
    }
}
