//! Just enough of CUDA's driver API to show what a compute mode does to a process.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use sim_state::{self as state, Gpu};

const MPS_ENABLED: i32 = 133;
const INVALID_VALUE: i32 = 1;
const NO_DEVICE: i32 = 100;
const INVALID_DEVICE: i32 = 101;
const DEVICE_UNAVAILABLE: i32 = 46;

fn is_permitted(gpu: &Gpu) -> bool {
    let file = CString::new(gpu.device_file()).unwrap_or_default();
    // SAFETY: a valid C string.
    unsafe { libc::access(file.as_ptr(), libc::R_OK | libc::W_OK) == 0 }
}

/// Asked once, when CUDA starts.
static MPS_SERVERS_GPUS: LazyLock<Option<String>> = LazyLock::new(crate::mps::servers_gpus);

/// The GPUs that `CUDA_VISIBLE_DEVICES` selects. A number counts those that can be opened, or under
/// MPS the server's.
pub fn devices() -> Vec<Gpu> {
    let mut all = Gpu::in_nvmls_order();
    match &*MPS_SERVERS_GPUS {
        Some(list) => all = select(&all, list),
        None => all.retain(is_permitted),
    }
    if let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") {
        all = select(&all, &list);
    }
    all.retain(is_permitted);
    all
}

fn select(all: &[Gpu], list: &str) -> Vec<Gpu> {
    let find = |name: &str| {
        all.iter()
            .find(|gpu| gpu.uuid == name)
            .or_else(|| all.get(name.parse::<usize>().ok()?))
    };
    list.split(',').map_while(find).cloned().collect()
}

fn try_lock(file: &File, kind: libc::c_int) -> bool {
    // SAFETY: the descriptor is open.
    unsafe { libc::flock(file.as_raw_fd(), kind | libc::LOCK_NB) == 0 }
}

/// Makes a context, which is a lock that lasts as long as the process.
pub fn open(gpu: &Gpu) -> bool {
    let Ok(context) = File::open(state::path(&format!("{}.mode", gpu.uuid))) else {
        return false;
    };
    let admitted = match gpu.stored_mode() {
        0 => try_lock(&context, libc::LOCK_SH),
        // The clients of an MPS server count as one process.
        3 if MPS_SERVERS_GPUS.is_some() => try_lock(&context, libc::LOCK_SH),
        3 => try_lock(&context, libc::LOCK_EX),
        _ => false,
    };
    std::mem::forget(context);
    admitted
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> i32 {
    state::hang("hang-cuda");
    if MPS_SERVERS_GPUS.is_some() {
        state::hang("hang-cuda-with-mps");
    }
    if devices().is_empty() { NO_DEVICE } else { 0 }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGet(out: *mut i32, ordinal: i32) -> i32 {
    unsafe { out.write(ordinal) };
    if (ordinal as usize) < devices().len() {
        0
    } else {
        INVALID_DEVICE
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(_context: *mut usize, device: i32) -> i32 {
    let ignores_modes = state::path("cuda-ignores-modes").exists();
    if devices().get(device as usize).is_some_and(open) || ignores_modes {
        0
    } else {
        DEVICE_UNAVAILABLE
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetAttribute(out: *mut i32, attribute: i32, _device: i32) -> i32 {
    if attribute != MPS_ENABLED || state::path("cuda-before-12.3").exists() {
        return INVALID_VALUE;
    }
    unsafe { out.write(MPS_SERVERS_GPUS.is_some().into()) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetUuid(out: *mut [u8; 16], device: i32) -> i32 {
    let hex = devices()
        .get(device as usize)
        .map(|gpu| gpu.uuid["GPU-".len()..].replace('-', ""));
    let Some(number) = hex.and_then(|hex| u128::from_str_radix(&hex, 16).ok()) else {
        return INVALID_DEVICE;
    };
    unsafe { out.write(number.to_be_bytes()) };
    0
}
