//! One simulated GPU, and what its switches do to it.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::MetadataExt;

use crate::{code, delay, error, hang, log, number, path};

/// Default, prohibited and exclusive.
const COMPUTE_MODES: [u32; 3] = [0, 2, 3];
const CAP_SYS_ADMIN: u32 = 21;
const CAPABILITY_VERSION_3: u32 = 0x2008_0522;

#[derive(Clone)]
pub struct Gpu {
    pub minor: u32,
    pub uuid: String,
    pub pci: String,
    pub model: String,
}

fn has_cap_sys_admin() -> bool {
    let mut header = [CAPABILITY_VERSION_3, 0];
    // The effective, permitted and inheritable sets, in two halves.
    let mut sets = [0u32; 6];
    // SAFETY: both arrays have the size that this version asks for.
    unsafe { libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) };
    sets[0] & (1 << CAP_SYS_ADMIN) != 0
}

impl Gpu {
    fn parse(line: &str) -> Option<Gpu> {
        let [minor, uuid, pci, model] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Gpu {
            minor: minor.parse().ok()?,
            uuid: uuid.into(),
            pci: pci.into(),
            model: model.into(),
        })
    }

    pub fn all() -> Vec<Gpu> {
        fs::read_to_string(path("gpus"))
            .unwrap_or_default()
            .lines()
            .filter_map(Gpu::parse)
            .collect()
    }

    /// NVML sorts by PCI address, whatever the order in which the module lists the GPUs.
    pub fn in_nvmls_order() -> Vec<Gpu> {
        let mut gpus = Gpu::all();
        gpus.sort_by(|first, second| first.pci.cmp(&second.pci));
        gpus
    }

    pub fn device_file(&self) -> String {
        format!("/dev/nvidia{}", self.minor)
    }

    /// The bus number in an address such as `00000000:1A:00.0`.
    pub fn bus(&self) -> u8 {
        self.pci
            .split(':')
            .nth(1)
            .and_then(|bus| u8::from_str_radix(bus, 16).ok())
            .unwrap_or(0)
    }

    fn switch(&self, name: &str) -> String {
        format!("{}.{name}", self.minor)
    }

    pub fn has(&self, switch: &str) -> bool {
        path(&self.switch(switch)).exists()
    }

    pub fn process(&self) -> Option<u32> {
        number(&self.switch("process")).or_else(|| self.process_with_context())
    }

    /// A context is a lock on the file that has the mode.
    fn process_with_context(&self) -> Option<u32> {
        path("lists-cuda").exists().then_some(())?;
        let file = path(&format!("{}.mode", self.uuid)).metadata().ok()?;
        let (major, minor) = (libc::major(file.dev()), libc::minor(file.dev()));
        let name = format!(" {major:02x}:{minor:02x}:{} ", file.ino());
        let locks = fs::read_to_string("/proc/locks").ok()?;
        locks.split_once(&name)?.0.rsplit(' ').next()?.parse().ok()
    }

    /// The driver's part in opening the device file. The error is an errno.
    pub fn open(&self) -> Result<(), i32> {
        hang(&self.switch("hang-open"));
        error(&self.switch("open-error")).map_err(|errno| errno as i32)
    }

    pub fn attach(&self) {
        log(&format!("attach {}", self.minor));
        delay("attach-ms");
    }

    pub fn answers(&self) -> Result<(), u32> {
        error(&self.switch("lost"))
    }

    pub fn stored_mode(&self) -> u32 {
        number(&format!("{}.mode", self.uuid)).unwrap_or(0)
    }

    /// One byte is overwritten in place, so that a kill cannot leave the file empty.
    pub(crate) fn store_mode(&self, mode: u32) {
        let file = OpenOptions::new()
            .write(true)
            .open(path(&format!("{}.mode", self.uuid)));
        let _ = file.and_then(|mut file| file.write_all(mode.to_string().as_bytes()));
    }

    pub fn read_mode(&self) -> Result<u32, u32> {
        hang(&self.switch("hang-read"));
        error(&self.switch("read-error"))?;
        Ok(self.stored_mode())
    }

    fn use_up_a_timeout(&self) -> Result<(), u32> {
        let switch = self.switch("set-timeouts");
        let Some(left @ 1..) = number(&switch) else {
            return Ok(());
        };
        let _ = fs::write(path(&switch), (left - 1).to_string());
        Err(code::UNKNOWN)
    }

    pub fn set_mode(&self, mode: u32) -> Result<(), u32> {
        if !has_cap_sys_admin() {
            return Err(code::NO_PERMISSION);
        }
        if self.has("mig") || !COMPUTE_MODES.contains(&mode) {
            return Err(code::NOT_SUPPORTED);
        }
        error(&self.switch("set-error"))?;
        self.use_up_a_timeout()?;
        hang(&self.switch("hang-set"));
        if !self.has("ignore-set") {
            self.store_mode(mode);
            log(&format!("set {} {mode}", self.minor));
        }
        hang(&self.switch("hang-after-set"));
        Ok(())
    }
}
