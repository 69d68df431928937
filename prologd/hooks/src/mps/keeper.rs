//! The keeper of a job's MPS daemon: a process of root's that is its parent, replaces it if it dies,
//! and ends it and its servers when the epilog says so.
//!
//! The keeper signals only its own children, whose ids no other process can have before it has
//! reaped them.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use gpu_mode_job::{files, wait};
use gpu_mode_slurm::mounts::mounts;
use nix::errno::Errno;
use nix::poll::{self, PollFd, PollFlags};
use nix::sched::{self, CloneFlags, CpuSet};
use nix::sys::prctl;
use nix::sys::signal::{self, SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{self, Pid};

use super::cgroups;
use super::daemon::JobsDaemon;

/// A request is one byte. The answer is the text of an error, or nothing.
pub const SERVE: u8 = b's';
pub const END: u8 = b'e';

/// How often the keeper looks whether the daemon's socket is still there. A death wakes it at once.
const CHECK_PAUSE_MS: u16 = 1000;
/// A site may remove a job's `/dev/shm` just before its epilog, so one failure is no reason to stop it.
const FAILURES_LIMIT: u32 = 3;
const REQUEST_LIMIT: Duration = Duration::from_secs(1);
/// A server that is stuck in the driver never ends.
const KILL_LIMIT: Duration = Duration::from_secs(5);

/// slurmstepd has files open that are not for the user, and the daemon would inherit them.
fn close_other_descriptors() -> io::Result<()> {
    let entries = fs::read_dir("/proc/self/fd")?.flatten();
    let open: Vec<RawFd> = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2) {
        // The one for the listing itself is closed already.
        let _ = unistd::close(descriptor);
    }
    Ok(())
}

/// Under `job_container/tmpfs`, Slurm 22.05 leaves slurmstepd outside the job's mount namespace. The
/// file that holds the namespace is seen only from outside.
fn join_jobs_namespace(job_id: u32) -> io::Result<()> {
    let holder = format!("{job_id}/.ns");
    let mut all = mounts()?.into_iter();
    let Some(mount) = all.find(|it| it.fs_type == "nsfs" && it.mount_point.ends_with(&holder))
    else {
        return Ok(());
    };
    let file = File::open(&mount.mount_point).map_err(files::at(&mount.mount_point))?;
    Ok(sched::setns(file, CloneFlags::CLONE_NEWNS)?)
}

/// Leaves the step that has started the keeper, and stays in its job.
fn move_into_job(job_id: u32) -> io::Result<()> {
    unistd::setsid()?;
    prctl::set_name(c"gpu-mode-mps")?;
    // A server that outlives its daemon then becomes our child.
    prctl::set_child_subreaper(true)?;
    for cgroup in cgroups::for_daemon(job_id)? {
        cgroups::join(&cgroup)?;
    }
    // slurmstepd may be bound to some of the job's CPUs.
    let mut all = CpuSet::new();
    (0..CpuSet::count()).try_for_each(|cpu| all.set(cpu))?;
    sched::sched_setaffinity(Pid::from_raw(0), &all)?;
    join_jobs_namespace(job_id)
}

fn children() -> impl Iterator<Item = Pid> {
    let processes = procfs::process::all_processes().into_iter().flatten();
    let stats = processes.filter_map(|process| process.ok()?.stat().ok());
    let own_id = unistd::getpid().as_raw();
    stats
        .filter(move |stat| stat.ppid == own_id)
        .map(|stat| Pid::from_raw(stat.pid))
}

/// The children of a child that is killed become ours, so this goes on until there are none.
fn kill_descendants() {
    wait::until(KILL_LIMIT, wait::SHORT_PAUSE, || {
        for child in children() {
            let _ = signal::kill(child, Signal::SIGKILL);
        }
        loop {
            match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::StillAlive) => return false,
                Ok(_) => {}
                Err(_) => return true,
            }
        }
    });
}

fn next_request(listener: &UnixListener) -> Option<(u8, UnixStream)> {
    let (mut helper, _) = listener.accept().ok()?;
    let mut request = [0];
    helper.set_read_timeout(Some(REQUEST_LIMIT)).ok()?;
    helper.read_exact(&mut request).ok()?;
    Some((request[0], helper))
}

/// The helper may have been killed meanwhile.
fn answer(mut helper: UnixStream, result: &io::Result<()>) {
    if let Err(error) = result {
        let _ = write!(helper, "{error}");
    }
}

struct Keeper<'a> {
    daemon: &'a JobsDaemon,
    listener: UnixListener,
    child_events: SignalFd,
    child: Option<Pid>,
    /// A step has been told that the daemon is there, and the job has not made it quit since.
    is_relied_on: bool,
    starts: u32,
}

impl Keeper<'_> {
    fn wait_for_event(&self) -> io::Result<()> {
        let mut watched = [self.listener.as_fd(), self.child_events.as_fd()]
            .map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN));
        match poll::poll(&mut watched, CHECK_PAUSE_MS) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    fn see_to_children(&mut self) {
        while let Ok(Some(_)) = self.child_events.read_signal() {}
        let flags = WaitPidFlag::WNOHANG | WaitPidFlag::WUNTRACED;
        while let Ok(status) = waitpid(None, Some(flags)) {
            match status {
                WaitStatus::StillAlive => return,
                // CUDA would hang on a daemon that is stopped.
                WaitStatus::Stopped(child, _) => drop(signal::kill(child, Signal::SIGCONT)),
                _ if status.pid() != self.child => {}
                // The daemon exits with 0 on `quit`, after which a script may start its own.
                WaitStatus::Exited(_, 0) => (self.child, self.is_relied_on) = (None, false),
                _ => self.child = None,
            }
        }
    }

    fn ensure_daemon(&mut self) -> io::Result<()> {
        if self.daemon.is_listening() {
            return Ok(());
        }
        if let Some(child) = self.child.take() {
            // It has lost its socket. It has no GPU open, and so ends at once.
            signal::kill(child, Signal::SIGKILL)?;
            waitpid(child, None)?;
        }
        self.starts += 1;
        let started = self.daemon.start();
        self.child = started.as_ref().ok().copied().flatten();
        self.see_to_children();
        started.map(drop)
    }

    /// A server that has outlived its daemon may still work for running tasks, so it is left alone. But
    /// it keeps the new daemon's server off the GPUs.
    fn serve(&mut self) -> io::Result<()> {
        self.ensure_daemon()?;
        self.is_relied_on = true;
        if self.starts > 1 && children().any(|child| Some(child) != self.child) {
            return Err(io::Error::other(
                "the last one's server still has the GPUs; end it with `pkill -f nvidia-cuda-mps-server`",
            ));
        }
        Ok(())
    }

    /// Returns the connection of the helper that has said to end.
    fn keep(&mut self) -> io::Result<UnixStream> {
        let mut failures = 0;
        loop {
            self.wait_for_event()?;
            self.see_to_children();
            match next_request(&self.listener) {
                Some((SERVE, helper)) => answer(helper, &self.serve()),
                Some((_, helper)) => return Ok(helper),
                None if !self.is_relied_on => {}
                None => match self.ensure_daemon() {
                    Ok(()) => failures = 0,
                    Err(_) if failures + 1 < FAILURES_LIMIT => failures += 1,
                    Err(error) => return Err(error),
                },
            }
        }
    }
}

/// `keep-mps`, whose standard input is its listening socket. An error means that the job's processes
/// have lost their daemon for good.
pub fn run(daemon: &JobsDaemon) -> io::Result<()> {
    close_other_descriptors()?;
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    let child_signal = SigSet::from(Signal::SIGCHLD);
    child_signal.thread_block()?;
    let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
    let mut keeper = Keeper {
        daemon,
        listener,
        child_events: SignalFd::with_flags(&child_signal, flags)?,
        child: None,
        is_relied_on: false,
        starts: 0,
    };
    let moved = move_into_job(daemon.job_id);
    if moved.is_err() {
        keeper.wait_for_event()?;
        if let Some((_, helper)) = next_request(&keeper.listener) {
            answer(helper, &moved);
        }
        return Ok(());
    }
    let last_helper = keeper.keep();
    kill_descendants();
    last_helper.map(drop)
}
