//! The simulated node, in `/run/nvml-sim`.
//!
//! - `gpus`: a line for each GPU in NVML's order, with minor number, UUID, PCI bus id and model.
//! - `UUID.mode`: NVML's number for its compute mode.
//! - `log`: a line for each event, with the process's id and name.
//!
//! A switch is a file, named `MINOR.NAME` for one GPU:
//!
//! | Switch | Effect |
//! |---|---|
//! | `init-error`, `N.set-error`, `N.lost` | the start, a set, or every call returns the code in the file |
//! | `init-ms`, `attach-ms` | the start, or the first use of each GPU, takes this long |
//! | `cuda-ignores-modes` | CUDA admits every process |
//! | `hang-cuda`, `hang-init`, `hang-shutdown`, `N.hang-read`, `N.hang-set`, `N.hang-after-set` | waits there until the file is gone |
//! | `unkillable` | names a frozen cgroup's `tasks` file, which a hanging thread joins |
//! | `N.ignore-set` | a set succeeds and changes nothing |
//! | `N.no-persistence`, `N.forget` | persistence mode is off; the mode is lost at shutdown |
//! | `N.mig`, `N.no-peers`, `N.process` | MIG is on; it has no peer path; the process in the file is on it |

use std::ffi::CString;
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub const DIR: &str = "/run/nvml-sim";

pub fn path(name: &str) -> PathBuf {
    Path::new(DIR).join(name)
}

fn number(name: &str) -> Option<u32> {
    fs::read_to_string(path(name)).ok()?.trim().parse().ok()
}

pub fn error(name: &str) -> Result<(), u32> {
    number(name).map_or(Ok(()), Err)
}

pub fn delay(name: &str) {
    std::thread::sleep(Duration::from_millis(number(name).unwrap_or(0).into()));
}

pub fn log(event: &str) {
    let name = fs::read_to_string("/proc/self/comm").unwrap_or_default();
    let line = format!("{} {} {event}\n", std::process::id(), name.trim());
    let _ = OpenOptions::new().append(true).open(path("log")).and_then(|mut log| log.write_all(line.as_bytes()));
}

pub fn hang(name: &str) {
    if path(name).exists() {
        log(name);
        if let Ok(tasks) = fs::read_to_string(path("unkillable")) {
            let _ = fs::write(tasks.trim(), "0");
            return;
        }
    }
    while path(name).exists() {
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[derive(Clone)]
pub struct Gpu {
    pub minor: u32,
    pub uuid: String,
    pub pci: String,
    pub model: String,
}

impl Gpu {
    /// The GPUs whose device files this process may open. Like the real driver, NVML numbers those from 0.
    pub fn visible() -> Vec<Gpu> {
        let parse = |line: &str| match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
            [minor, uuid, pci, model] => {
                Some(Gpu { minor: minor.parse().ok()?, uuid: uuid.into(), pci: pci.into(), model: model.into() })
            }
            _ => None,
        };
        let may_open = |gpu: &Gpu| {
            let file = CString::new(format!("/dev/nvidia{}", gpu.minor)).unwrap_or_default();
            // SAFETY: a valid C string.
            unsafe { libc::access(file.as_ptr(), libc::R_OK | libc::W_OK) == 0 }
        };
        fs::read_to_string(path("gpus")).unwrap_or_default().lines().filter_map(parse).filter(may_open).collect()
    }

    pub fn switch(&self, name: &str) -> String {
        format!("{}.{name}", self.minor)
    }

    pub fn has(&self, switch: &str) -> bool {
        path(&self.switch(switch)).exists()
    }

    pub fn process(&self) -> Option<u32> {
        number(&self.switch("process"))
    }

    pub fn mode(&self) -> u32 {
        number(&format!("{}.mode", self.uuid)).unwrap_or(0)
    }

    /// One byte is overwritten in place, so that a kill cannot leave the file empty.
    pub fn set_mode(&self, mode: u32) {
        let file = OpenOptions::new().write(true).open(path(&format!("{}.mode", self.uuid)));
        let _ = file.and_then(|mut file| file.write_all(mode.to_string().as_bytes()));
    }
}
