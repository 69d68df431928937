//! The module's own status codes, which NVML turns into its return codes.

use sim_state::code;

#[derive(Clone, Copy)]
pub enum Status {
    GpuIsLost = 0x0f,
    InsufficientPermissions = 0x1b,
    InvalidArgument = 0x1f,
    NotSupported = 0x56,
    Timeout = 0x65,
}

impl Status {
    /// The status that makes NVML return the code that a switch names. Many give UNKNOWN, and a
    /// time-out is one.
    pub fn behind(nvml_code: u32) -> Status {
        match nvml_code {
            code::INVALID_ARGUMENT => Status::InvalidArgument,
            code::NOT_SUPPORTED => Status::NotSupported,
            code::NO_PERMISSION => Status::InsufficientPermissions,
            code::GPU_IS_LOST => Status::GpuIsLost,
            _ => Status::Timeout,
        }
    }
}

pub fn number(result: Result<(), Status>) -> u32 {
    result.map_or_else(|status| status as u32, |()| 0)
}
