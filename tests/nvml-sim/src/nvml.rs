//! The NVML functions that gpu-mode uses.

use std::ffi::{CStr, c_char};
use std::sync::Mutex;

use crate::state::{self, Gpu};

const UNINITIALIZED: u32 = 1;
const INVALID_ARGUMENT: u32 = 2;
pub const NOT_SUPPORTED: u32 = 3;
const NO_PERMISSION: u32 = 4;
const NOT_FOUND: u32 = 6;
const INSUFFICIENT_SIZE: u32 = 7;
const DRIVER_NOT_LOADED: u32 = 9;
const P2P_CHIPSET_NOT_SUPPORTED: u32 = 1;

/// A GPU's index plus one.
pub type Handle = usize;

/// The GPUs as they were at the start, and whether each has been attached.
static SESSION: Mutex<Option<Vec<(Gpu, bool)>>> = Mutex::new(None);

fn session<T>(work: impl FnOnce(&mut Vec<(Gpu, bool)>) -> Result<T, u32>) -> Result<T, u32> {
    work(SESSION.lock().map_err(|_| UNINITIALIZED)?.as_mut().ok_or(UNINITIALIZED)?)
}

fn code(result: Result<(), u32>) -> u32 {
    result.err().unwrap_or(0)
}

fn gpu(handle: Handle) -> Result<Gpu, u32> {
    let gpu = session(|gpus| Ok(gpus.get(handle.wrapping_sub(1)).ok_or(INVALID_ARGUMENT)?.0.clone()))?;
    state::error(&gpu.switch("lost")).map(|()| gpu)
}

unsafe fn put<T>(out: *mut T, value: Result<T, u32>) -> u32 {
    code(value.map(|value| unsafe { out.write(value) }))
}

pub unsafe fn put_text(out: *mut c_char, size: u32, text: Result<String, u32>) -> u32 {
    code(text.and_then(|text| {
        let bytes = [text.as_bytes(), &[0]].concat();
        let fits = bytes.len() <= size as usize;
        fits.then(|| unsafe { out.copy_from(bytes.as_ptr().cast(), bytes.len()) }).ok_or(INSUFFICIENT_SIZE)
    }))
}

/// Asking for a handle is what attaches a GPU.
pub fn attach(is_it: impl Fn(usize, &Gpu) -> bool) -> Result<Handle, u32> {
    let (index, first) = session(|gpus| {
        let (index, (_, attached)) = gpus.iter_mut().enumerate().find(|(at, it)| is_it(*at, &it.0)).ok_or(NOT_FOUND)?;
        Ok((index, !std::mem::replace(attached, true)))
    })?;
    let gpu = gpu(index + 1)?;
    if first {
        state::log(&format!("attach {}", gpu.minor));
        state::delay("attach-ms");
    }
    Ok(index + 1)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> u32 {
    state::log("init");
    state::hang("hang-init");
    state::delay("init-ms");
    if !state::path("gpus").exists() {
        return DRIVER_NOT_LOADED;
    }
    code(state::error("init-error").and_then(|()| {
        *SESSION.lock().map_err(|_| UNINITIALIZED)? =
            Some(Gpu::visible().into_iter().map(|gpu| (gpu, false)).collect());
        Ok(())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> u32 {
    state::hang("hang-shutdown");
    let Some(gpus) = SESSION.lock().ok().and_then(|mut session| session.take()) else { return UNINITIALIZED };
    gpus.iter().filter(|(gpu, attached)| *attached && gpu.has("forget")).for_each(|(gpu, _)| gpu.set_mode(0));
    state::log("shutdown");
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlSystemGetDriverVersion(out: *mut c_char, size: u32) -> u32 {
    unsafe { put_text(out, size, Ok("0.0-simulated".into())) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetCount_v2(out: *mut u32) -> u32 {
    unsafe { put(out, session(|gpus| Ok(gpus.len() as u32))) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: *mut Handle) -> u32 {
    let handle = attach(|at, _| at == index as usize);
    unsafe { put(out, handle.map_err(|code| if code == NOT_FOUND { INVALID_ARGUMENT } else { code })) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByPciBusId_v2(pci: *const c_char, out: *mut Handle) -> u32 {
    unsafe { put(out, attach(|_, gpu| gpu.pci.as_bytes() == CStr::from_ptr(pci).to_bytes())) }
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
    let info = |Gpu { pci, .. }| PciInfo {
        short_id: padded(&pci[4..]),
        domain: 0,
        bus: u32::from_str_radix(&pci[9..11], 16).unwrap_or(0),
        device_and_ids: [0; 3],
        id: padded(&pci),
    };
    unsafe { put(out, gpu(handle).map(info)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetComputeMode(handle: Handle, out: *mut u32) -> u32 {
    unsafe { put(out, gpu(handle).inspect(|gpu| state::hang(&gpu.switch("hang-read"))).map(|gpu| gpu.mode())) }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceSetComputeMode(handle: Handle, mode: u32) -> u32 {
    code(gpu(handle).and_then(|gpu| {
        // SAFETY: takes no arguments.
        if unsafe { libc::geteuid() } != 0 {
            return Err(NO_PERMISSION);
        }
        if gpu.has("mig") || ![0, 2, 3].contains(&mode) {
            return Err(NOT_SUPPORTED);
        }
        state::error(&gpu.switch("set-error"))?;
        state::hang(&gpu.switch("hang-set"));
        if !gpu.has("ignore-set") {
            gpu.set_mode(mode);
            state::log(&format!("set {} {mode}", gpu.minor));
        }
        state::hang(&gpu.switch("hang-after-set"));
        Ok(())
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetPersistenceMode(handle: Handle, out: *mut u32) -> u32 {
    unsafe { put(out, gpu(handle).map(|gpu| (!gpu.has("no-persistence")).into())) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetMigMode(handle: Handle, current: *mut u32, pending: *mut u32) -> u32 {
    let mig = gpu(handle).map(|gpu| gpu.has("mig").into());
    unsafe { put(current, mig).max(put(pending, mig)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetP2PStatus(first: Handle, second: Handle, _capability: u32, out: *mut u32) -> u32 {
    let cut_off = gpu(first).and_then(|first| Ok(first.has("no-peers") || gpu(second)?.has("no-peers")));
    unsafe { put(out, cut_off.map(|cut_off| if cut_off { P2P_CHIPSET_NOT_SUPPORTED } else { 0 })) }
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
            (Some(pid), _) => out.write(ProcessInfo { pid, memory: 0, mig_ids: [u32::MAX; 2] }),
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
