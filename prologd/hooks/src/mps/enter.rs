//! `gpu-mode mps-enter`: a process that joins the job's extern step, gives up root, and then
//! becomes the MPS daemon or asks it.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use std::time::Duration;

use gpu_mode_job::verdict::Facts;
use gpu_mode_job::{files, mps};
use nix::sched::{self, CloneFlags, CpuSet};
use nix::unistd::{self, Gid, Pid, Uid};

use super::extern_step::ExternStep;
use super::folder;
use super::program::{self, MpsAnswer};

const COMPLAINT_LIMIT: u64 = 400;
/// NVIDIA's program exits with 0 or 1.
const EXIT_TOO_LATE: u8 = 124;
const OWN_WORK_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Errand {
    Start,
    Ask,
}

#[derive(clap::Args)]
pub struct Enter {
    action: Errand,
    job_id: u32,
    uid: u32,
    gid: u32,
    user: String,
    gpus: String,
    cgroups: Vec<PathBuf>,
    #[arg(long)]
    namespace: Option<PathBuf>,
}

/// The daemon keeps what it inherits, and slurmstepd has files open that are not for the user.
fn close_other_descriptors() -> io::Result<()> {
    let names = fs::read_dir("/proc/self/fd")?
        .flatten()
        .map(|entry| entry.file_name());
    let open: Vec<RawFd> = names
        .filter_map(|name| name.to_str()?.parse().ok())
        .collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2) {
        // The one for the listing itself is closed already.
        let _ = unistd::close(descriptor);
    }
    Ok(())
}

/// slurmstepd is spared by the out-of-memory killer, and may be bound to some of the job's CPUs.
fn drop_what_slurmstepd_had() -> io::Result<()> {
    fs::write("/proc/self/oom_score_adj", "0")?;
    let mut all = CpuSet::new();
    (0..CpuSet::count()).try_for_each(|cpu| all.set(cpu))?;
    Ok(sched::sched_setaffinity(Pid::from_raw(0), &all)?)
}

fn join_cgroup(cgroup: &Path) -> io::Result<()> {
    fs::write(cgroup.join("cgroup.procs"), std::process::id().to_string())
        .map_err(files::at(cgroup))
}

impl Enter {
    pub(super) fn new(job: &Facts, step: &ExternStep, action: Errand, gpus: String) -> Enter {
        Enter {
            action,
            job_id: job.job_id,
            uid: job.uid,
            gid: job.gid,
            user: job.user.clone(),
            gpus,
            cgroups: step.cgroups.clone(),
            namespace: step.namespace.clone(),
        }
    }

    /// An error is ours, and an answer is that of NVIDIA's program.
    pub(super) fn run_as_child(&self) -> io::Result<MpsAnswer> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("gpu-mode").arg("mps-enter");
        if let Some(namespace) = &self.namespace {
            command.arg("--namespace").arg(namespace);
        }
        let action = match self.action {
            Errand::Start => "start",
            Errand::Ask => "ask",
        };
        command
            .args(["--", action])
            .args([self.job_id, self.uid, self.gid].map(|number| number.to_string()));
        command.args([&self.user, &self.gpus]).args(&self.cgroups);
        command
            .env_clear()
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut child = command.stdin(Stdio::null()).spawn()?;
        let answer = match program::wait_for(&mut child, program::ANSWER_LIMIT + OWN_WORK_LIMIT)? {
            Some(status) if status.success() => MpsAnswer::Yes,
            Some(status) if status.code() != Some(EXIT_TOO_LATE.into()) => MpsAnswer::No,
            Some(_) | None => MpsAnswer::TooLate,
        };
        let mut complaint = String::new();
        if let (MpsAnswer::No, Some(output)) = (answer, child.stdout.take()) {
            output
                .take(COMPLAINT_LIMIT)
                .read_to_string(&mut complaint)?;
        }
        match complaint.trim() {
            "" => Ok(answer),
            text => Err(io::Error::other(text.to_owned())),
        }
    }

    fn become_user(&self) -> io::Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        unistd::initgroups(&CString::new(self.user.as_str())?, gid)?;
        unistd::setgid(gid)?;
        Ok(unistd::setuid(uid)?)
    }

    /// An error is printed for the parent.
    pub fn run(&self) -> ExitCode {
        match self.enter().and_then(|()| self.act()) {
            Ok(MpsAnswer::Yes) => ExitCode::SUCCESS,
            Ok(MpsAnswer::No) => ExitCode::FAILURE,
            Ok(MpsAnswer::TooLate) => EXIT_TOO_LATE.into(),
            Err(error) => {
                let _ = writeln!(io::stdout(), "{error}");
                ExitCode::FAILURE
            }
        }
    }

    fn enter(&self) -> io::Result<()> {
        close_other_descriptors()?;
        self.cgroups
            .iter()
            .try_for_each(|cgroup| join_cgroup(cgroup))?;
        drop_what_slurmstepd_had()?;
        if let Some(namespace) = &self.namespace {
            let file = File::open(namespace).map_err(files::at(namespace))?;
            sched::setns(file, CloneFlags::CLONE_NEWNS)?;
        }
        if self.action == Errand::Start {
            folder::mount(self.job_id, self.uid, self.gid)?;
        }
        self.become_user()
    }

    fn act(&self) -> io::Result<MpsAnswer> {
        if self.action == Errand::Ask {
            return program::ask(&self.job_id, program::ANSWER_LIMIT);
        }
        for (_, path) in mps::variables(&self.job_id) {
            fs::create_dir_all(&path).map_err(files::at(Path::new(&path)))?;
        }
        // With -d it returns once the daemon listens.
        Err(program::command(&self.job_id)
            .arg("-d")
            .env(mps::DEVICES_VARIABLE, &self.gpus)
            .exec())
    }
}
