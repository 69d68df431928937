//! NVML's return codes, in which the switches name their faults.

pub const UNINITIALIZED: u32 = 1;
pub const INVALID_ARGUMENT: u32 = 2;
pub const NOT_SUPPORTED: u32 = 3;
pub const NO_PERMISSION: u32 = 4;
pub const NOT_FOUND: u32 = 6;
pub const INSUFFICIENT_SIZE: u32 = 7;
pub const DRIVER_NOT_LOADED: u32 = 9;
pub const GPU_IS_LOST: u32 = 15;
pub const VERSION_MISMATCH: u32 = 18;
pub const UNKNOWN: u32 = 999;
