//! Starts whichever NVML is installed, makes the calls that its arguments name, and prints each
//! answer on a line. It shares no code with gpu-mode or with our simulated library.
//!
//! A call is `count`, `version`, `sh:COMMAND`, or `GPU/WHAT`. GPU is an index, a PCI address or a
//! UUID. WHAT is one of `index`, `minor`, `uuid`, `pci`, `name`, `mode`, `set=MODE`, `persistence`,
//! `mig`, `processes`, `processes-v2` and `peer=GPU`. A failure reads `error CODE`, or `no handle
//! CODE` if the look-up failed.

use std::ffi::{CStr, CString, c_char, c_void};
use std::process::{Command, ExitCode};

type Handle = *mut c_void;
type Answer = Result<String, String>;

const TEXT_SIZE: usize = 96;
const MOST_PROCESSES: usize = 8;
const PEER_READ: u32 = 0;

#[repr(C)]
struct PciInfo {
    short_id: [u8; 16],
    numbers: [u32; 5],
    id: [u8; 32],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct ProcessInfo {
    pid: u32,
    memory: u64,
    mig_ids: [u32; 2],
}

/// Calls a function of NVML, whose parameters must have the types that are written here.
macro_rules! nvml {
    ($name:expr $(, $argument:expr => $kind:ty)*) => {{
        let function = unsafe { std::mem::transmute::<*mut c_void, extern "C" fn($($kind),*) -> u32>(symbol($name)) };
        check(function($($argument),*))
    }};
}

fn symbol(name: &CStr) -> *mut c_void {
    // SAFETY: valid C strings.
    let library = unsafe { libc::dlopen(c"libnvidia-ml.so.1".as_ptr(), libc::RTLD_NOW) };
    assert!(!library.is_null(), "NVML cannot be loaded");
    // SAFETY: the library is open.
    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
    assert!(!address.is_null(), "NVML lacks {name:?}");
    address
}

fn check(code: u32) -> Result<(), String> {
    if code == 0 {
        Ok(())
    } else {
        Err(format!("error {code}"))
    }
}

fn text_in(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer)
        .unwrap()
        .to_string_lossy()
        .into_owned()
}

fn look_up(gpu: &str) -> Result<Handle, String> {
    let mut handle: Handle = std::ptr::null_mut();
    let text = CString::new(gpu).unwrap();
    let by_text = if gpu.starts_with("GPU-") {
        c"nvmlDeviceGetHandleByUUID"
    } else {
        c"nvmlDeviceGetHandleByPciBusId_v2"
    };
    let found = match gpu.parse() {
        Ok(index) => {
            nvml!(c"nvmlDeviceGetHandleByIndex_v2", index => u32, &mut handle => *mut Handle)
        }
        Err(_) => nvml!(by_text, text.as_ptr() => *const c_char, &mut handle => *mut Handle),
    };
    found
        .map(|()| handle)
        .map_err(|error| error.replace("error", "no handle"))
}

fn number(function: &CStr, gpu: Handle) -> Answer {
    let mut number = 0;
    nvml!(function, gpu => Handle, &mut number => *mut u32)?;
    Ok(number.to_string())
}

fn text(function: &CStr, gpu: Handle) -> Answer {
    let mut buffer = [0; TEXT_SIZE];
    nvml!(function, gpu => Handle, buffer.as_mut_ptr() => *mut u8, TEXT_SIZE as u32 => u32)?;
    Ok(text_in(&buffer))
}

fn pci_address(gpu: Handle) -> Answer {
    let mut info = PciInfo {
        short_id: [0; 16],
        numbers: [0; 5],
        id: [0; 32],
    };
    nvml!(c"nvmlDeviceGetPciInfo_v3", gpu => Handle, &mut info => *mut PciInfo)?;
    Ok(text_in(&info.id))
}

fn mig_mode(gpu: Handle) -> Answer {
    let (mut current, mut pending) = (0, 0);
    nvml!(c"nvmlDeviceGetMigMode", gpu => Handle, &mut current => *mut u32, &mut pending => *mut u32)?;
    Ok(current.to_string())
}

fn processes(function: &CStr, gpu: Handle) -> Answer {
    let mut count = MOST_PROCESSES as u32;
    let mut list = [ProcessInfo::default(); MOST_PROCESSES];
    nvml!(function, gpu => Handle, &mut count => *mut u32, list.as_mut_ptr() => *mut ProcessInfo)?;
    let pids: Vec<u32> = list[..count as usize]
        .iter()
        .map(|process| process.pid)
        .collect();
    Ok(format!("{pids:?}"))
}

fn peer_status(gpu: Handle, peer: Handle) -> Answer {
    let mut status = 0;
    nvml!(c"nvmlDeviceGetP2PStatus", gpu => Handle, peer => Handle, PEER_READ => u32, &mut status => *mut u32)?;
    Ok(status.to_string())
}

fn set_mode(gpu: Handle, mode: u32) -> Answer {
    nvml!(c"nvmlDeviceSetComputeMode", gpu => Handle, mode => u32)?;
    Ok("ok".to_owned())
}

fn ask_gpu(gpu: Handle, what: &str) -> Answer {
    match what.split_once('=').unwrap_or((what, "")) {
        ("index", _) => number(c"nvmlDeviceGetIndex", gpu),
        ("minor", _) => number(c"nvmlDeviceGetMinorNumber", gpu),
        ("uuid", _) => text(c"nvmlDeviceGetUUID", gpu),
        ("pci", _) => pci_address(gpu),
        ("name", _) => text(c"nvmlDeviceGetName", gpu),
        ("mode", _) => number(c"nvmlDeviceGetComputeMode", gpu),
        ("set", mode) => set_mode(gpu, mode.parse().unwrap()),
        ("persistence", _) => number(c"nvmlDeviceGetPersistenceMode", gpu),
        ("mig", _) => mig_mode(gpu),
        ("processes", _) => processes(c"nvmlDeviceGetComputeRunningProcesses_v3", gpu),
        ("processes-v2", _) => processes(c"nvmlDeviceGetComputeRunningProcesses_v2", gpu),
        ("peer", peer) => peer_status(gpu, look_up(peer)?),
        _ => panic!("`{what}` is not a call"),
    }
}

fn count() -> Answer {
    let mut count = 0;
    nvml!(c"nvmlDeviceGetCount_v2", &mut count => *mut u32)?;
    Ok(count.to_string())
}

fn version() -> Answer {
    let mut buffer = [0; TEXT_SIZE];
    nvml!(c"nvmlSystemGetDriverVersion", buffer.as_mut_ptr() => *mut u8, TEXT_SIZE as u32 => u32)?;
    Ok(text_in(&buffer))
}

/// Lets a test cause a fault while NVML is running.
fn run_shell(command: &str) -> Answer {
    let status = Command::new("sh").args(["-c", command]).status().unwrap();
    if status.success() {
        Ok("ok".to_owned())
    } else {
        Err(status.to_string())
    }
}

fn answer(call: &str) -> Answer {
    if let Some(command) = call.strip_prefix("sh:") {
        return run_shell(command);
    }
    match call.split_once('/') {
        Some((gpu, what)) => ask_gpu(look_up(gpu)?, what),
        None if call == "count" => count(),
        None if call == "version" => version(),
        None => panic!("`{call}` is not a call"),
    }
}

fn main() -> ExitCode {
    if let Err(error) = nvml!(c"nvmlInit_v2") {
        println!("init: {error}");
        return ExitCode::FAILURE;
    }
    for call in std::env::args().skip(1) {
        let (Ok(answer) | Err(answer)) = answer(&call);
        println!("{call}: {answer}");
    }
    if let Err(error) = nvml!(c"nvmlShutdown") {
        println!("shutdown: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
