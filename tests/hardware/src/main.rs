//! Checks on a real GPU what docs/nvml.md assumes, and prints one table of what it found.
//!
//! NVML and CUDA run only in children of this program, since a call can hang for good.

mod child;
mod clients;
mod cuda;
mod hiding;
mod interrupt;
mod mps;
mod nvml;
mod processes;
mod reading;
mod report;
mod selftest;

use std::error::Error;
use std::ffi::CString;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use gpu_mode_job::variable;
use nix::unistd::{self, Gid, Uid, User};
use procfs::process::Process;

use crate::clients::Folder;
use crate::nvml::Setup;
use crate::report::{Outcome, Report};

/// `nobody`, for a root that has not come through sudo.
const UNPRIVILEGED: u32 = 65534;
const CAP_SYS_ADMIN: u32 = 21;

/// Checks what gpu-mode assumes of NVIDIA's driver. By default it changes no setting
#[derive(Parser)]
#[command(name = "test-hardware", version)]
struct Cli {
    /// Also run `gpu-mode selftest`, which sets each mode on an idle GPU and puts it back (root)
    #[arg(long)]
    set_modes: bool,
    #[command(subcommand)]
    role: Option<Role>,
}

/// What a child of this program does.
#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    ReadNvml,
    #[command(hide = true)]
    ListCuda,
    #[command(hide = true)]
    CudaClient,
}

/// A container's root often may not, and every set would then seem to refute something.
fn may_set_modes() -> bool {
    let status = Process::myself().and_then(|process| process.status());
    status.is_ok_and(|it| it.euid == 0 && it.capeff & (1 << CAP_SYS_ADMIN) != 0)
}

/// A job's processes and its MPS daemon are never root's.
fn become_ordinary_user() -> Result<(), Box<dyn Error>> {
    let from_sudo = variable("SUDO_UID").and_then(|uid| uid.parse().ok());
    let uid = Uid::from_raw(from_sudo.filter(|uid| *uid != 0).unwrap_or(UNPRIVILEGED));
    let user = User::from_uid(uid)?;
    let gid = user
        .as_ref()
        .map_or(Gid::from_raw(UNPRIVILEGED), |it| it.gid);
    match user {
        Some(user) => unistd::initgroups(&CString::new(user.name)?, gid)?,
        None => unistd::setgroups(&[])?,
    }
    unistd::setgid(gid)?;
    Ok(unistd::setuid(uid)?)
}

/// Whether nothing was refuted, and all that was asked for could be run.
fn check_everything(cli: &Cli) -> Result<bool, Box<dyn Error>> {
    let is_root = unistd::geteuid().is_root();
    if cli.set_modes && !may_set_modes() {
        return Err("--set-modes needs root, with CAP_SYS_ADMIN; use sudo".into());
    }
    interrupt::catch()?;
    let machine = nvml::look(&Setup::Plain).map_err(|why| format!("no GPU was found: {why}"))?;
    if machine.gpus.is_empty() {
        return Err("no GPU was found: NVML lists none".into());
    }
    let mut report = Report::default();
    reading::check(&machine, &mut report);
    hiding::check(&machine, &mut report);
    let selftest_has_run = if cli.set_modes {
        selftest::run(&mut report)
    } else {
        selftest::leave_out(&mut report);
        true
    };
    // A user namespace may have no other user, and its root is then an ordinary one.
    if let Some(Err(error)) = is_root.then(become_ordinary_user) {
        eprintln!("test-hardware: the CUDA processes stay root's: {error}");
    }
    match Folder::make() {
        Ok(folder) => processes::check(&machine, &folder, &mut report),
        Err(error) => report.add(
            "All that concerns CUDA and MPS",
            Outcome::not_tried(format!("/dev/shm cannot be used ({})", error.kind())),
        ),
    }
    reading::list_what_needs_a_fault(&mut report);
    interrupt::check()?;
    report.print(&machine)?;
    Ok(selftest_has_run && !report.has_refuted())
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let served = match cli.role {
        None => None,
        Some(Role::ReadNvml) => Some(nvml::serve()),
        Some(Role::ListCuda) => Some(cuda::serve_list()),
        Some(Role::CudaClient) => Some(cuda::serve_client()),
    };
    let result = match served {
        Some(served) => served.map(|()| true).map_err(Box::from),
        None => check_everything(&cli),
    };
    match result {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("test-hardware: {error}");
            ExitCode::FAILURE
        }
    }
}
