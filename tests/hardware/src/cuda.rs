//! A CUDA program, on the driver's own API.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::time::{Duration, Instant};
use std::{fmt, io};

use gpu_mode_admin::cuda::uuid_of;
use gpu_mode_core::gpu::Uuid;
use libloading::Library;
use serde::{Deserialize, Serialize};

use crate::child;

const KERNEL: &str = concat!(include_str!("kernel.ptx"), "\0");
/// `CU_DEVICE_ATTRIBUTE_MPS_ENABLED`, from CUDA 12.3 on.
const MPS_ENABLED: c_int = 133;
const OUT_OF_MEMORY: c_int = 2;
const DEVICE_UNAVAILABLE: c_int = 46;
const INVALID_DEVICE: c_int = 101;
/// The parent hangs up much sooner.
const IDLE_LIMIT: Duration = Duration::from_secs(600);

type Handle = *mut c_void;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Failure {
    /// With the name of the function, and its result.
    Cuda(String, c_int),
    Other(String),
}

impl Failure {
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Failure::Cuda(_, OUT_OF_MEMORY))
    }

    /// Whether the compute mode has kept the process out.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Failure::Cuda(name, DEVICE_UNAVAILABLE | INVALID_DEVICE) if name == "cuDevicePrimaryCtxRetain")
    }
}

impl From<String> for Failure {
    fn from(text: String) -> Failure {
        Failure::Other(text)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Failure::Cuda(name, code) => write!(f, "{name} gives error {code}"),
            Failure::Other(text) => f.write_str(text),
        }
    }
}

/// The first visible GPU, once a process has a context on it.
#[derive(Serialize, Deserialize)]
pub struct Opened {
    pub uuid: Uuid,
    /// `None` if CUDA is too old to say.
    pub has_mps: Option<bool>,
}

/// Calls a function of CUDA, whose parameters must have the types that are written here.
macro_rules! call {
    ($cuda:expr, $name:ident $(, $argument:expr => $kind:ty)*) => {{
        let name = stringify!($name);
        // SAFETY: each use has the signature of CUDA's driver API, and pointers that outlive the call.
        let code = unsafe {
            let function = $cuda.get::<unsafe extern "C" fn($($kind),*) -> c_int>(name.as_bytes());
            function.map(|function| function($($argument),*))
        };
        match code {
            Ok(0) => Ok(()),
            Ok(code) => Err(Failure::Cuda(name.to_owned(), code)),
            Err(_) => Err(Failure::Other(format!("libcuda.so.1 lacks {name}"))),
        }
    }};
}

/// The library has threads of its own, so it is never unloaded.
struct Cuda(ManuallyDrop<Library>);

impl Cuda {
    fn start() -> Result<Cuda, Failure> {
        // SAFETY: loading the driver's library is what every CUDA program does.
        let library = unsafe { Library::new("libcuda.so.1") };
        let library = library.map_err(|_| "libcuda.so.1 cannot be loaded".to_owned())?;
        let library = ManuallyDrop::new(library);
        call!(library, cuInit, 0 => c_uint)?;
        Ok(Cuda(library))
    }

    fn device(&self, number: c_int) -> Result<(c_int, Uuid), Failure> {
        let (mut device, mut uuid) = (0, [0; 16]);
        call!(self.0, cuDeviceGet, &mut device => *mut c_int, number => c_int)?;
        call!(self.0, cuDeviceGetUuid, &mut uuid => *mut [u8; 16], device => c_int)?;
        Ok((device, uuid_of(uuid)))
    }

    fn open_first_gpu(&self) -> Result<Opened, Failure> {
        let (device, uuid) = self.device(0)?;
        let (mut context, mut has_mps) = (null_mut(), 0);
        call!(self.0, cuDevicePrimaryCtxRetain, &mut context => *mut Handle, device => c_int)?;
        call!(self.0, cuCtxSetCurrent, context => Handle)?;
        let asked = call!(self.0, cuDeviceGetAttribute, &mut has_mps => *mut c_int, MPS_ENABLED => c_int, device => c_int);
        Ok(Opened {
            uuid,
            has_mps: asked.ok().map(|()| has_mps != 0),
        })
    }

    fn load_kernel(&self) -> Result<Kernel<'_>, Failure> {
        let (mut module, mut function, mut counter) = (null_mut(), null_mut(), 0);
        let name = c"count_launch";
        call!(self.0, cuModuleLoadData, &mut module => *mut Handle, KERNEL.as_ptr() => *const u8)?;
        call!(self.0, cuModuleGetFunction, &mut function => *mut Handle, module => Handle, name.as_ptr() => *const c_char)?;
        call!(self.0, cuMemAlloc_v2, &mut counter => *mut u64, size_of::<u32>() => usize)?;
        call!(self.0, cuMemsetD32_v2, counter => u64, 0 => c_uint, 1 => usize)?;
        Ok(Kernel {
            cuda: &self.0,
            function,
            counter,
        })
    }
}

struct Kernel<'a> {
    cuda: &'a Library,
    function: Handle,
    /// An address on the GPU.
    counter: u64,
}

impl Kernel<'_> {
    /// With one block of one thread, on the default stream.
    fn launch_and_wait(&self) -> Result<(), Failure> {
        let mut counter = self.counter;
        let mut parameters: [Handle; 1] = [(&raw mut counter).cast()];
        call!(self.cuda, cuLaunchKernel, self.function => Handle,
            1 => c_uint, 1 => c_uint, 1 => c_uint, 1 => c_uint, 1 => c_uint, 1 => c_uint,
            0 => c_uint, null_mut() => Handle,
            parameters.as_mut_ptr() => *mut Handle, null_mut() => *mut Handle)?;
        call!(self.cuda, cuCtxSynchronize)
    }

    /// Returns the launches in a second, once the GPU's own count has confirmed them.
    fn run_for(&self, length: Duration) -> Result<f64, Failure> {
        let (began, mut launched, mut counted) = (Instant::now(), 0u32, 0u32);
        while began.elapsed() < length {
            self.launch_and_wait()?;
            launched += 1;
        }
        let rate = f64::from(launched) / began.elapsed().as_secs_f64();
        call!(self.cuda, cuMemcpyDtoH_v2, &mut counted => *mut u32, self.counter => u64, size_of::<u32>() => usize)?;
        if counted != launched {
            return Err(format!("the GPU counted {counted} of {launched} kernels").into());
        }
        Ok(rate)
    }
}

/// Answers with the visible GPUs in CUDA's order, and makes no context.
pub fn serve_list() -> io::Result<()> {
    let uuids = Cuda::start()
        .map(|cuda| Vec::from_iter((0..).map_while(|number| Some(cuda.device(number).ok()?.1))));
    child::channel_to_parent()?.send(&uuids)
}

/// Opens a GPU and says so. Then, if it is told for how long, it runs kernels.
pub fn serve_client() -> io::Result<()> {
    let mut parent = child::channel_to_parent()?;
    let cuda = match Cuda::start() {
        Ok(cuda) => cuda,
        Err(failure) => return parent.send(&Err::<Opened, _>(failure)),
    };
    let opened = cuda.open_first_gpu();
    // Compiling takes long, and is done first so that all processes run their kernels together.
    let kernel = cuda.load_kernel();
    parent.send(&opened)?;
    if let Ok(length) = parent.receive(IDLE_LIMIT) {
        parent.send(&kernel.and_then(|kernel| kernel.run_for(length)))?;
    }
    Ok(())
}
