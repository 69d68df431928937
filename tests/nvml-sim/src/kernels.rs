//! A stand-in for running a kernel. Whatever is launched adds one to the number at its first
//! parameter, and the GPU's memory is the process's own.

use std::ffi::{c_char, c_void};

type Handle = *mut c_void;

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(_context: Handle) -> i32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> i32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadData(_module: *mut Handle, _image: *const c_void) -> i32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleGetFunction(_out: *mut Handle, _module: Handle, _name: *const c_char) -> i32 {
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemAlloc_v2(out: *mut Handle, size: usize) -> i32 {
    unsafe { out.write(libc::malloc(size)) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemsetD32_v2(address: *mut u32, value: u32, count: usize) -> i32 {
    unsafe { std::slice::from_raw_parts_mut(address, count) }.fill(value);
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u8, from: *const u8, size: usize) -> i32 {
    unsafe { to.copy_from(from, size) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    _function: Handle,
    _grid_x: u32,
    _grid_y: u32,
    _grid_z: u32,
    _block_x: u32,
    _block_y: u32,
    _block_z: u32,
    _shared_bytes: u32,
    _stream: Handle,
    parameters: *const *const *mut u32,
    _extra: *mut Handle,
) -> i32 {
    // This leaves the cores to the other tests.
    std::thread::sleep(std::time::Duration::from_millis(10));
    if !sim_state::path("cuda-drops-kernels").exists() {
        unsafe { ***parameters += 1 };
    }
    0
}
