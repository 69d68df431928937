//! `gpu-mode selftest --mps`: proves with real CUDA processes what `--gpu-mode=mps` relies on. The
//! daemon here is root's own, outside any job.

use std::error::Error;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, io};

use gpu_mode_core::client::Control;
use gpu_mode_core::gpu::Gpu;
use gpu_mode_core::owner::NO_JOB;
use gpu_mode_core::protocol::{GpuStatus, Request, Trial};
use gpu_mode_core::util::{exits_within, join};
use gpu_mode_hooks::mps::program;
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::{files, mps, wait};
use nix::sys::prctl;
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

use super::check::{Check, have_done, read_back};
use crate::CommandResult;
use crate::cuda::{Admission, Probe};
use crate::table::or_dash;

/// Only one selftest runs at a time.
const FOLDER: &str = "/run/gpu-mode-mps/selftest";
const LIMIT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(20);

/// `gpu-mode selftest-mps-daemon`: becomes a daemon that ends with the selftest, however that ends.
pub fn become_daemon(gpus: &str) -> CommandResult {
    prctl::set_pdeathsig(Signal::SIGTERM)?;
    let mut daemon = program::daemon(FOLDER, gpus);
    Err(daemon.stdout(Stdio::null()).exec().into())
}

struct MpsDaemon(Child);

impl MpsDaemon {
    fn start(gpus: &[&Gpu]) -> io::Result<MpsDaemon> {
        files::ensure_dir(Path::new(mps::RECORDS), 0o755)?;
        files::ensure_dir(Path::new(FOLDER), 0o700)?;
        mps::variables(FOLDER)
            .iter()
            .try_for_each(|(_, path)| fs::create_dir_all(path))?;
        let mut command = Command::new("/proc/self/exe");
        command.args([
            "selftest-mps-daemon",
            &join(gpus.iter().map(|gpu| &gpu.id.uuid), ","),
        ]);
        let daemon = MpsDaemon(command.stdin(Stdio::null()).process_group(0).spawn()?);
        let listens = || mps::is_listening(&mps::pipe_folder(FOLDER));
        if !wait::until(program::START_LIMIT, RETRY, listens) {
            return Err(io::Error::other("it does not start"));
        }
        Ok(daemon)
    }
}

impl Drop for MpsDaemon {
    /// Its server is in its process group.
    fn drop(&mut self) {
        let group = Pid::from_raw(self.0.id() as i32);
        let _ = signal::killpg(group, Signal::SIGTERM);
        if !exits_within(&mut self.0, LIMIT) {
            let _ = signal::killpg(group, Signal::SIGKILL);
        }
        let _ = fs::remove_dir_all(FOLDER);
    }
}

fn client_of(gpu: &Gpu) -> io::Result<Probe> {
    Probe::start(&gpu.id.uuid, &mps::variables(FOLDER))
}

fn two_share(gpu: &Gpu) -> io::Result<Check> {
    let both = [client_of(gpu)?, client_of(gpu)?];
    Ok(Check::of_admissions(
        "with MPS it admits two processes".to_owned(),
        both.each_ref().map(|probe| probe.admission),
        [true, true],
    ))
}

fn gets_its_own(second: Option<&Gpu>) -> io::Result<Check> {
    let check = "a process bound to the second GPU gets that one".to_owned();
    let Some(gpu) = second else {
        return Ok(Check {
            check,
            passed: None,
            seen: "only one GPU is idle".to_owned(),
        });
    };
    let probe = client_of(gpu)?;
    let passed =
        probe.admission == Admission::Admitted && probe.opened.as_ref() == Some(&gpu.id.uuid);
    Ok(Check {
        check,
        passed: Some(passed).filter(|_| probe.admission != Admission::NoCuda),
        seen: format!("{} on {}", probe.admission, or_dash(probe.opened.as_ref())),
    })
}

fn with_daemon(gpus: &[&Gpu]) -> io::Result<[Check; 2]> {
    let _daemon = MpsDaemon::start(gpus)?;
    Ok([two_share(gpus[0])?, gets_its_own(gpus.get(1).copied())?])
}

/// Takes the first two of the `idle` GPUs, of which there is at least one.
pub fn exercise(admin: &str, idle: &[(Gpu, &GpuStatus)]) -> Result<Vec<Check>, Box<dyn Error>> {
    program::check_installed()?;
    let idle = &idle[..idle.len().min(2)];
    let gpus: Vec<&Gpu> = idle.iter().map(|(gpu, _)| gpu).collect();
    // prologd holds one GPU for each connection, until that ends.
    let mut connections = Vec::new();
    for gpu in &gpus {
        let mut prologd = Control::open()?;
        have_done(
            &mut prologd,
            &Request::Trial(Trial {
                admin: admin.to_owned(),
                gpu: gpu.id.uuid.clone(),
                mode: JobMode::Mps,
                sees: None,
            }),
        )?;
        connections.push(prologd);
    }
    // Without this, two processes that share the GPU would show nothing.
    let mut checks = vec![Check::of_mode(gpus[0], JobMode::Exclusive)];
    match with_daemon(&gpus) {
        Ok(more) => checks.extend(more),
        Err(error) => checks.push(Check {
            check: "the MPS daemon serves".to_owned(),
            passed: Some(false),
            seen: error.to_string(),
        }),
    }
    have_done(
        &mut connections[0],
        &Request::Restore {
            job_id: NO_JOB,
            admin: Some(admin.to_owned()),
        },
    )?;
    for (gpu, row) in idle {
        checks.push(read_back(
            format!("restore {}", gpu.id.minor.gpu_name()),
            gpu,
            row.mode,
        ));
    }
    Ok(checks)
}
