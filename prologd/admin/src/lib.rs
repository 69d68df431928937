//! The commands that people run.

pub mod audit;
pub mod check_config;
pub mod cuda;
pub mod doctor;
pub mod explain;
pub mod job_submit;
mod jobs_here;
pub mod mps_env;
pub mod reconcile;
pub mod removal;
pub mod repairs;
pub mod restore;
mod rules;
mod script_search;
pub mod selftest;
pub mod status;
pub mod table;

use std::io::{self, Write};
use std::path::Path;

use gpu_mode_core::devices;
use gpu_mode_core::node::Node;
use gpu_mode_job::text::{printable, printable_json};
use gpu_mode_job::{RUN_DIR, variable};
use gpu_mode_slurm::slurmd::process::RunningSlurmd;
use nix::unistd::{Uid, User, geteuid};

/// Whether all is well, which decides between exit codes 0 and 1.
pub type CommandResult = Result<bool, Box<dyn std::error::Error>>;

#[derive(Clone, Copy, clap::Args)]
pub struct Output {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    writeln!(
        io::stdout(),
        "{}",
        printable_json(&serde_json::to_string_pretty(value)?)
    )
}

fn say(line: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable(line))
}

fn warn(line: &str) {
    eprintln!("gpu-mode: {}", printable(line));
}

/// Whether jobs get NVIDIA's GPUs here. A login node may run slurmd too, as a configless one does, and
/// may have prologd installed.
fn is_gpu_node() -> bool {
    match Node::stored() {
        Some(node) => node.has_nvidia() || node.known_name().is_none(),
        None => {
            let has_daemons = Path::new(RUN_DIR).exists() || RunningSlurmd::find().is_some();
            has_daemons && !devices::present().is_empty()
        }
    }
}

/// Who is behind root, for the audit log. The kernel's login id survives sudo and su.
fn admin_name() -> Result<String, &'static str> {
    if !geteuid().is_root() {
        return Err("only root may do this; use sudo");
    }
    let login = std::fs::read_to_string("/proc/self/loginuid")
        .ok()
        .and_then(|uid| uid.parse().ok());
    let user = login
        .filter(|uid| *uid != 0)
        .and_then(|uid| User::from_uid(Uid::from_raw(uid)).ok()?);
    Ok(user
        .map(|user| user.name)
        .or_else(|| variable("SUDO_USER"))
        .unwrap_or_else(|| "root".to_owned()))
}

/// Whether `name`, as an admin types it, is this GPU: its minor number, device file, PCI id, or the
/// start of its UUID.
fn names_gpu(name: &str, gpu: &gpu_mode_core::gpu::GpuId) -> bool {
    let name = name.to_ascii_lowercase();
    name.trim_start_matches("/dev/nvidia") == gpu.minor.to_string()
        || (name.starts_with("gpu-") && gpu.uuid.0.to_ascii_lowercase().starts_with(&name))
        || (name.contains(':') && gpu.pci.0.to_ascii_lowercase().ends_with(&name))
}

/// A prolog is not told which element of an array, or which component, its job is. So the log has
/// only each one's own number.
fn job_number(text: &str) -> Result<u32, String> {
    let is_part = text
        .split_once(['_', '+'])
        .is_some_and(|(job, part)| [job, part].iter().all(|it| it.parse::<u32>().is_ok()));
    if is_part {
        return Err(format!(
            "gpu-mode knows this job by a number of its own; `sacct -X -n -j {text} -o JobIDRaw` \
             prints it, or `squeue -h -t all -j {text} -o %A` while Slurm still lists the job"
        ));
    }
    text.parse().map_err(|_| "give the job's number".to_owned())
}
