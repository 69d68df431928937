//! The NVML functions that gpu-mode uses.

use std::ffi::{CStr, c_char};
use std::fs::OpenOptions;
use std::sync::Mutex;

use sim_state::code::{
    INSUFFICIENT_SIZE, INVALID_ARGUMENT, NOT_FOUND, NOT_SUPPORTED, UNINITIALIZED,
};
use sim_state::{self as state, Gpu};

/// NVML refuses this mode itself, whoever asks.
const EXCLUSIVE_THREAD: u32 = 1;
const P2P_CHIPSET_NOT_SUPPORTED: u32 = 1;

/// A GPU's index plus one.
pub type Handle = usize;

/// The GPUs that were attached at the start.
static SESSION: Mutex<Option<Vec<Gpu>>> = Mutex::new(None);

fn session<T>(work: impl FnOnce(&[Gpu]) -> Result<T, u32>) -> Result<T, u32> {
    work(
        SESSION
            .lock()
            .map_err(|_| UNINITIALIZED)?
            .as_ref()
            .ok_or(UNINITIALIZED)?,
    )
}

fn code(result: Result<(), u32>) -> u32 {
    result.err().unwrap_or(0)
}

fn gpu(handle: Handle) -> Result<Gpu, u32> {
    let gpu = session(|gpus| {
        Ok(gpus
            .get(handle.wrapping_sub(1))
            .ok_or(INVALID_ARGUMENT)?
            .clone())
    })?;
    gpu.answers().map(|()| gpu)
}

unsafe fn put<T>(out: *mut T, value: Result<T, u32>) -> u32 {
    code(value.map(|value| unsafe { out.write(value) }))
}

pub unsafe fn put_text(out: *mut c_char, size: u32, text: Result<String, u32>) -> u32 {
    code(text.and_then(|text| {
        let bytes = [text.as_bytes(), &[0]].concat();
        let fits = bytes.len() <= size as usize;
        fits.then(|| unsafe { out.copy_from(bytes.as_ptr().cast(), bytes.len()) })
            .ok_or(INSUFFICIENT_SIZE)
    }))
}

fn find(is_it: impl Fn(&Gpu) -> bool) -> Result<Handle, u32> {
    let index = session(|gpus| gpus.iter().position(&is_it).ok_or(NOT_FOUND))?;
    gpu(index + 1).map(|_| index + 1)
}

/// Like the real library, this attaches every GPU that it can open, one after another, and leaves
/// the others out.
fn attach_all() -> Vec<Gpu> {
    let mut attached = Vec::new();
    for gpu in Gpu::in_nvmls_order() {
        let opened = OpenOptions::new()
            .read(true)
            .write(true)
            .open(gpu.device_file());
        if opened.is_ok() {
            gpu.attach();
            attached.push(gpu);
        }
    }
    attached
}

fn start() -> Result<(), u32> {
    state::start_session()?;
    let attached = attach_all();
    *SESSION.lock().map_err(|_| UNINITIALIZED)? = Some(attached);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> u32 {
    code(start())
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> u32 {
    let Some(gpus) = SESSION.lock().ok().and_then(|mut session| session.take()) else {
        return UNINITIALIZED;
    };
    state::end_session(&gpus);
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlSystemGetDriverVersion(out: *mut c_char, size: u32) -> u32 {
    unsafe { put_text(out, size, Ok(state::driver_version())) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetCount_v2(out: *mut u32) -> u32 {
    unsafe { put(out, session(|gpus| Ok(gpus.len() as u32))) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: *mut Handle) -> u32 {
    let handle = index as usize + 1;
    unsafe { put(out, gpu(handle).map(|_| handle)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByPciBusId_v2(pci: *const c_char, out: *mut Handle) -> u32 {
    unsafe {
        put(
            out,
            find(|gpu| gpu.pci.as_bytes() == CStr::from_ptr(pci).to_bytes()),
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, out: *mut Handle) -> u32 {
    unsafe {
        put(
            out,
            find(|gpu| gpu.uuid.as_bytes() == CStr::from_ptr(uuid).to_bytes()),
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetIndex(handle: Handle, out: *mut u32) -> u32 {
    unsafe { put(out, gpu(handle).map(|_| handle as u32 - 1)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetMinorNumber(handle: Handle, out: *mut u32) -> u32 {
    unsafe { put(out, gpu(handle).map(|gpu| gpu.minor)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetUUID(handle: Handle, out: *mut c_char, size: u32) -> u32 {
    unsafe { put_text(out, size, gpu(handle).map(|gpu| gpu.uuid)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetName(handle: Handle, out: *mut c_char, size: u32) -> u32 {
    unsafe { put_text(out, size, gpu(handle).map(|gpu| gpu.model)) }
}

#[repr(C)]
struct PciInfo {
    short_id: [u8; 16],
    domain: u32,
    bus: u32,
    device_and_ids: [u32; 3],
    id: [u8; 32],
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetPciInfo_v3(handle: Handle, out: *mut PciInfo) -> u32 {
    fn padded<const N: usize>(text: &str) -> [u8; N] {
        std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
    }
    let info = |gpu: Gpu| PciInfo {
        short_id: padded(&gpu.pci[4..]),
        domain: 0,
        bus: gpu.bus().into(),
        device_and_ids: [0; 3],
        id: padded(&gpu.pci),
    };
    unsafe { put(out, gpu(handle).map(info)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetComputeMode(handle: Handle, out: *mut u32) -> u32 {
    unsafe { put(out, gpu(handle).and_then(|gpu| gpu.read_mode())) }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceSetComputeMode(handle: Handle, mode: u32) -> u32 {
    if mode == EXCLUSIVE_THREAD {
        return NOT_SUPPORTED;
    }
    code(gpu(handle).and_then(|gpu| gpu.set_mode(mode)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetPersistenceMode(handle: Handle, out: *mut u32) -> u32 {
    unsafe {
        put(
            out,
            gpu(handle).map(|gpu| (!gpu.has("no-persistence")).into()),
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetMigMode(
    handle: Handle,
    current: *mut u32,
    pending: *mut u32,
) -> u32 {
    let mig = gpu(handle).map(|gpu| gpu.has("mig").into());
    unsafe { put(current, mig).max(put(pending, mig)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetP2PStatus(
    first: Handle,
    second: Handle,
    _capability: u32,
    out: *mut u32,
) -> u32 {
    let cut_off =
        gpu(first).and_then(|first| Ok(first.has("no-peers") || gpu(second)?.has("no-peers")));
    unsafe {
        put(
            out,
            cut_off.map(|cut_off| {
                if cut_off {
                    P2P_CHIPSET_NOT_SUPPORTED
                } else {
                    0
                }
            }),
        )
    }
}

#[repr(C)]
struct ProcessInfo {
    pid: u32,
    memory: u64,
    mig_ids: [u32; 2],
}

unsafe fn list_processes(handle: Handle, count: *mut u32, out: *mut ProcessInfo) -> u32 {
    code(gpu(handle).and_then(|gpu| unsafe {
        match (gpu.process(), count.replace(gpu.process().is_some().into())) {
            (Some(_), 0) => return Err(INSUFFICIENT_SIZE),
            (Some(pid), _) => out.write(ProcessInfo {
                pid,
                memory: 0,
                mig_ids: [u32::MAX; 2],
            }),
            (None, _) => {}
        }
        Ok(())
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v2(
    gpu: Handle,
    count: *mut u32,
    out: *mut ProcessInfo,
) -> u32 {
    unsafe { list_processes(gpu, count, out) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    gpu: Handle,
    count: *mut u32,
    out: *mut ProcessInfo,
) -> u32 {
    unsafe { list_processes(gpu, count, out) }
}
