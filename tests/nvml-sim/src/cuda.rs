//! Just enough of CUDA's driver API to show what a compute mode does to a process.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::AsRawFd;

use sim_state::{self as state, Gpu};

const NO_DEVICE: i32 = 100;
const INVALID_DEVICE: i32 = 101;
const DEVICE_UNAVAILABLE: i32 = 46;

fn is_permitted(gpu: &Gpu) -> bool {
    let file = CString::new(gpu.device_file()).unwrap_or_default();
    // SAFETY: a valid C string.
    unsafe { libc::access(file.as_ptr(), libc::R_OK | libc::W_OK) == 0 }
}

/// The GPUs that `CUDA_VISIBLE_DEVICES` selects, by UUID or by their place among those that can be
/// opened.
pub fn devices() -> Vec<Gpu> {
    let all: Vec<Gpu> = Gpu::in_nvmls_order()
        .into_iter()
        .filter(is_permitted)
        .collect();
    let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") else {
        return all;
    };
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
        3 => try_lock(&context, libc::LOCK_EX),
        _ => false,
    };
    std::mem::forget(context);
    admitted
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> i32 {
    state::hang("hang-cuda");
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
