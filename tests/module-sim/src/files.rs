//! The files that a loaded module has in `/dev`, `/proc` and `/sys`.

use sim_state::Gpu;

use crate::session;

const MODULES: &str = "nvidia 56823808 0 - Live 0x0000000000000000\n";
const USUAL_PARAMS: &str =
    "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 438\n";

pub enum Device {
    Control,
    Gpu { minor: u32 },
}

impl Device {
    pub fn at(path: &[u8]) -> Option<Device> {
        match path.strip_prefix(b"/dev/nvidia")? {
            b"ctl" => Some(Device::Control),
            minor => Some(Device::Gpu {
                minor: std::str::from_utf8(minor).ok()?.parse().ok()?,
            }),
        }
    }

    /// The error is an errno.
    pub fn open(&self) -> Result<(), i32> {
        match self {
            Device::Control => session::note_open(),
            Device::Gpu { minor } => {
                Gpu::all()
                    .iter()
                    .find(|gpu| gpu.minor == *minor)
                    .ok_or(libc::ENODEV)?
                    .open()?;
                session::attach(*minor);
            }
        }
        Ok(())
    }
}

pub fn text_of(path: &[u8]) -> Option<String> {
    match path {
        b"/proc/modules" => Some(MODULES.to_owned()),
        b"/proc/driver/nvidia/params" => Some(
            std::fs::read_to_string(sim_state::path("params")).unwrap_or(USUAL_PARAMS.to_owned()),
        ),
        _ => None,
    }
}

pub fn is_drivers_folder(path: &[u8]) -> bool {
    matches!(path, b"/proc/driver/nvidia" | b"/sys/module/nvidia")
}
