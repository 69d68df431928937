//! What an MPS daemon does to a CUDA process. The daemon is NVIDIA's own, but its handshake with a
//! server is private, so the rest is a model.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};

const PIPE: &str = "CUDA_MPS_PIPE_DIRECTORY";
const CONTROL: &str = "/usr/bin/nvidia-cuda-mps-control";

/// One that is busy with another command turns this one away, which is an answer too. The command
/// then fails with one message or with none, and has other messages for a daemon that is not there.
fn daemon_answers() -> Option<bool> {
    let mut control = Command::new(CONTROL)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .ok()?;
    let _ = control.stdin.take()?.write_all(b"get_server_list\n");
    let output = control.wait_with_output().ok()?;
    let text = [output.stdout, output.stderr].concat();
    let is_busy = text.is_empty() || text.starts_with(b"Cannot send command");
    Some(output.status.success() || is_busy)
}

/// The `CUDA_VISIBLE_DEVICES` of this process, if it is the daemon for this folder.
fn gpus_of_daemon(process: &fs::DirEntry, folder: &str) -> Option<String> {
    let read = |file| fs::read_to_string(process.path().join(file)).ok();
    read("cmdline").filter(|words| words.contains("nvidia-cuda-mps-control\0-"))?;
    // The nodes of a test share one list of processes.
    let namespace = |process: &Path| fs::read_link(process.join("ns/uts")).ok();
    namespace(&process.path())
        .filter(|its| Some(its) == namespace(Path::new("/proc/self")).as_ref())?;
    let environment = read("environ")?;
    let value = |name: &str| {
        environment
            .split('\0')
            .find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    };
    let identity = |path: &str| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    value(PIPE).filter(|its_folder| identity(its_folder) == identity(folder))?;
    value("CUDA_VISIBLE_DEVICES").map(str::to_owned)
}

/// The GPUs of the daemon that serves this process. Where none answers, CUDA runs without MPS.
pub fn servers_gpus() -> Option<String> {
    let is_ignored = sim_state::path("cuda-ignores-mps").exists();
    let folder = std::env::var(PIPE).ok().filter(|_| !is_ignored)?;
    daemon_answers().filter(|answers| *answers)?;
    fs::read_dir("/proc")
        .ok()?
        .flatten()
        .find_map(|process| gpus_of_daemon(&process, &folder))
}
