//! What the kernel shows of the node's NVIDIA GPUs without the driver: their device files and their
//! PCI addresses.

use gpu_mode_job::device_check::device_file;
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use crate::gpu::{Minor, Pci};

/// Minors from here on are control devices.
pub const FIRST_CONTROL_MINOR: u32 = 254;
const NVIDIA_VENDOR: &str = "0x10de";
const DISPLAY_CLASS: &str = "0x03";
const PCI_ADDRESS_WIDTH: usize = "00000000:00:00.0".len();

/// The N of each `/dev/nvidiaN`.
pub fn present() -> Vec<Minor> {
    let entries = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    let numbers = entries.filter_map(|entry| {
        entry
            .file_name()
            .to_str()?
            .strip_prefix("nvidia")?
            .parse()
            .ok()
    });
    let mut minors: Vec<Minor> = numbers
        .filter(|number| *number < FIRST_CONTROL_MINOR)
        .map(Minor)
        .collect();
    minors.sort();
    minors
}

/// The GPUs that this process may not open. Nothing is opened, so the driver is not touched.
pub fn denied() -> Vec<Minor> {
    let is_denied = |minor: &Minor| {
        access(
            device_file(minor.0).as_str(),
            AccessFlags::R_OK | AccessFlags::W_OK,
        ) == Err(Errno::EPERM)
    };
    present().into_iter().filter(is_denied).collect()
}

/// The PCI addresses of NVIDIA's GPUs in NVML's spelling and order, from the kernel's own list. No
/// GPU is touched.
pub fn pci_addresses() -> Vec<Pci> {
    let mut addresses = Vec::new();
    for entry in std::fs::read_dir("/sys/bus/pci/devices")
        .into_iter()
        .flatten()
        .flatten()
    {
        let attribute = |name| std::fs::read_to_string(entry.path().join(name)).unwrap_or_default();
        let is_gpu = attribute("vendor").trim() == NVIDIA_VENDOR
            && attribute("class").starts_with(DISPLAY_CLASS);
        if is_gpu {
            let address = entry.file_name().to_string_lossy().to_ascii_uppercase();
            addresses.push(Pci(format!("{address:0>PCI_ADDRESS_WIDTH$}")));
        }
    }
    addresses.sort();
    addresses
}
