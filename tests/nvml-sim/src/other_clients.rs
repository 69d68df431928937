//! What NVIDIA's `nvidia-smi` and Slurm's `AutoDetect=nvml` need beyond what gpu-mode does.

use std::ffi::{c_char, c_ulong};
use std::sync::OnceLock;

use sim_state::code::NOT_SUPPORTED;

use crate::nvml::{self, Handle};

const TABLE_SLOTS: usize = 512;
const HANDLE_BY_INDEX_SLOT: usize = 81;

#[unsafe(no_mangle)]
extern "C" fn nvmlInitWithFlags(_flags: u32) -> u32 {
    nvml::nvmlInit_v2()
}

/// `nvidia-smi` takes its handles from a table of functions, whose first slot is its size.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlInternalGetExportTable(out: *mut *const usize, _id: *const u8) -> u32 {
    extern "C" fn succeed() -> u32 {
        0
    }
    static TABLE: OnceLock<[usize; TABLE_SLOTS]> = OnceLock::new();
    let table = TABLE.get_or_init(|| {
        std::array::from_fn(|slot| match slot {
            0 => size_of::<[usize; TABLE_SLOTS]>(),
            HANDLE_BY_INDEX_SLOT => nvml::nvmlDeviceGetHandleByIndex_v2 as *const () as usize,
            _ => succeed as *const () as usize,
        })
    });
    unsafe { out.write(table.as_ptr()) };
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(_code: u32) -> *const c_char {
    c"simulated error".as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlSystemGetNVMLVersion(out: *mut c_char, size: u32) -> u32 {
    unsafe { nvml::nvmlSystemGetDriverVersion(out, size) }
}

/// Every GPU is near every CPU.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetCpuAffinity(
    _handle: Handle,
    words: u32,
    out: *mut c_ulong,
) -> u32 {
    unsafe {
        out.write_bytes(0, words as usize);
        let cpus = libc::sysconf(libc::_SC_NPROCESSORS_ONLN).clamp(1, 64) as u32;
        out.write(c_ulong::MAX >> (c_ulong::BITS - cpus));
    }
    0
}

macro_rules! not_supported {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> u32 {
            NOT_SUPPORTED
        }
    )*};
}

not_supported! {
    nvmlDeviceGetApplicationsClock nvmlDeviceGetAttributes_v2 nvmlDeviceGetClockInfo nvmlDeviceGetComputeInstanceId
    nvmlDeviceGetGpuInstanceId nvmlDeviceGetMaxMigDeviceCount nvmlDeviceGetMigDeviceHandleByIndex
    nvmlDeviceGetNvLinkRemotePciInfo_v2 nvmlDeviceGetNvLinkState nvmlDeviceGetProcessUtilization
    nvmlDeviceGetGraphicsRunningProcesses_v3 nvmlDeviceGetSupportedGraphicsClocks nvmlDeviceGetSupportedMemoryClocks
    nvmlDeviceResetApplicationsClocks nvmlDeviceSetApplicationsClocks
}
