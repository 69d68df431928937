//! The simulated node, in `/run/nvml-sim`. The simulated kernel module and the simulated library
//! both work on it.
//!
//! - `gpus`: a line for each GPU, with minor number, UUID, PCI bus id and model.
//! - `UUID.mode`: NVML's number for its compute mode.
//! - `log`: a line for each event, with the process's id and name.
//!
//! A switch is a file, named `MINOR.NAME` for one GPU. With `hidden.` in front, it affects only a
//! process from which a GPU is hidden.
//!
//! | Switch | Effect |
//! |---|---|
//! | `init-error` | the start returns the NVML code in the file: 9 or 18 |
//! | `N.set-error`, `N.read-error`, `N.lost` | a set, a read of the mode, or every call returns the NVML code in the file: 3, 4, 15 or 999 |
//! | `N.open-error` | opening `/dev/nvidiaN` gives the errno in the file |
//! | `N.set-timeouts` | this many sets time out in the kernel; the file counts down |
//! | `init-ms`, `attach-ms` | the start takes this long, and this much longer for each GPU |
//! | `cuda-ignores-modes`, `cuda-ignores-mps` | CUDA admits every process; it uses no MPS daemon |
//! | `cuda-drops-kernels`, `cuda-before-12.3` | a launch does nothing; CUDA cannot say whether it uses MPS |
//! | `lists-cuda` | NVML lists a process that has opened a GPU through CUDA |
//! | `hang-cuda`, `hang-cuda-with-mps`, `hang-init`, `hang-shutdown`, `N.hang-open`, `N.hang-read`, `N.hang-set`, `N.hang-after-set` | waits there until the file is gone |
//! | `unkillable` | names a frozen cgroup's `tasks` file, which a hanging thread joins |
//! | `N.ignore-set` | a set succeeds and changes nothing |
//! | `N.no-persistence`, `N.forget` | persistence mode is off; the mode is lost at shutdown |
//! | `N.mig`, `N.no-peers`, `N.process` | MIG is on; it has no peer path; the process in the file is on it |
//! | `version` | the driver's version |
//! | `params` | the text of `/proc/driver/nvidia/params`, which only NVIDIA's library reads |

pub mod code;
mod gpu;

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use gpu::Gpu;

pub const DIR: &str = "/run/nvml-sim";

fn has_hidden_gpus() -> bool {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    mounts
        .lines()
        .any(|mount| mount.contains(" /dev/nvidia") && mount.contains("nodev"))
}

pub fn path(name: &str) -> PathBuf {
    let only_if_hidden = Path::new(DIR).join(format!("hidden.{name}"));
    if only_if_hidden.exists() && has_hidden_gpus() {
        return only_if_hidden;
    }
    Path::new(DIR).join(name)
}

fn number(name: &str) -> Option<u32> {
    fs::read_to_string(path(name)).ok()?.trim().parse().ok()
}

pub fn error(name: &str) -> Result<(), u32> {
    number(name).map_or(Ok(()), Err)
}

pub fn delay(name: &str) {
    if let Some(milliseconds) = number(name) {
        std::thread::sleep(Duration::from_millis(milliseconds.into()));
    }
}

pub fn log(event: &str) {
    let name = fs::read_to_string("/proc/self/comm").unwrap_or_default();
    let line = format!("{} {} {event}\n", std::process::id(), name.trim());
    let _ = OpenOptions::new()
        .append(true)
        .open(path("log"))
        .and_then(|mut log| log.write_all(line.as_bytes()));
}

pub fn hang(name: &str) {
    if !path(name).exists() {
        return;
    }
    log(name);
    if let Ok(tasks) = fs::read_to_string(path("unkillable")) {
        let _ = fs::write(tasks.trim(), "0");
        return;
    }
    while path(name).exists() {
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn driver_version() -> String {
    fs::read_to_string(path("version"))
        .map_or("0.0-simulated".to_owned(), |text| text.trim().to_owned())
}

/// What happens when NVML starts, before it turns to any GPU.
pub fn start_session() -> Result<(), u32> {
    log("init");
    hang("hang-init");
    delay("init-ms");
    if !path("gpus").exists() {
        return Err(code::DRIVER_NOT_LOADED);
    }
    error("init-error")
}

pub fn end_session(attached: &[Gpu]) {
    hang("hang-shutdown");
    for gpu in attached.iter().filter(|gpu| gpu.has("forget")) {
        gpu.store_mode(0);
    }
    log("shutdown");
}
