//! Finds the running slurmd, and reads what /proc shows of it.
//!
//! Root runs slurmd's program with slurmd's environment, so nothing that a user can choose may make a
//! process count as slurmd. A user can start a set-uid program under any first word, and from a link
//! of any name.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use gpu_mode_core::node::{Node, ProcessId, Slurmd};
use gpu_mode_job::files;
use nix::unistd::getppid;
use procfs::net::TcpState;
use procfs::process::{FDTarget, Process};
use procfs::{Current, Uptime};

use crate::slurmd::conf::read_text;
use crate::slurmd::options::Options;

const SET_UID: u32 = 0o4000;

pub struct RunningSlurmd {
    pub id: ProcessId,
    pub slurmd: Slurmd,
    pub environment: HashMap<OsString, OsString>,
}

/// Whether slurmd has loaded a plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loaded {
    No,
    Yes,
    /// It has, and the file has been replaced since.
    Replaced,
}

fn parent_of(pid: &i32) -> Option<i32> {
    Some(Process::new(*pid).ok()?.stat().ok()?.ppid)
}

/// The file that a process runs, if root has started it.
fn program_of_root(pid: i32) -> Option<PathBuf> {
    let process = Process::new(pid).ok()?;
    let status = process.status().ok()?;
    let is_set_uid = fs::metadata(format!("/proc/{pid}/exe")).ok()?.mode() & SET_UID != 0;
    if status.ruid != 0 || status.euid != 0 || is_set_uid {
        return None;
    }
    Some(
        process
            .exe()
            .ok()?
            .to_str()?
            .trim_end_matches(" (deleted)")
            .into(),
    )
}

/// `slurmd` may be a link to a file such as `slurmd-wlm` or `slurmd.24.11`.
fn is_named_slurmd(program: &Path) -> bool {
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    name.split(['-', '.', '_']).next() == Some("slurmd")
}

/// Where slurmd is, for a process that slurmstepd has started.
pub fn slurmd_beside_parent() -> Slurmd {
    let slurmstepd =
        program_of_root(getppid().as_raw()).filter(|path| path.ends_with("slurmstepd"));
    let program = slurmstepd.map(|path| path.with_file_name("slurmd"));
    Slurmd {
        program: program.unwrap_or("/usr/sbin/slurmd".into()),
        ..Slurmd::default()
    }
}

impl RunningSlurmd {
    /// A process of root's that is known to be slurmd.
    fn at(pid: i32) -> Option<RunningSlurmd> {
        let (program, process) = (program_of_root(pid)?, Process::new(pid).ok()?);
        // The crate's reader would drop an option's empty value.
        let line = read_text(Path::new(&format!("/proc/{pid}/cmdline"))).ok()?;
        let environment = process.environ().ok()?;
        let library_path = environment.get(OsStr::new("LD_LIBRARY_PATH"));
        Some(RunningSlurmd {
            id: ProcessId {
                pid,
                started: process.stat().ok()?.starttime,
            },
            slurmd: Slurmd {
                program,
                words: line.split_terminator('\0').map(str::to_owned).collect(),
                library_path: library_path.map(|path| path.to_string_lossy().into_owned()),
            },
            environment,
        })
    }

    /// The process, if its program's file is slurmd's, and it does more than print something.
    fn by_program(pid: i32) -> Option<RunningSlurmd> {
        program_of_root(pid).filter(|program| is_named_slurmd(program))?;
        let process = RunningSlurmd::at(pid)?;
        let options = Options::of(&process.slurmd);
        let only_prints = ["C", "G", "V"].iter().any(|letter| options.has(letter));
        (!only_prints).then_some(process)
    }

    /// Only for the helper that the plugin runs as slurmd starts, whatever slurmd's file is called.
    pub fn parent() -> Option<RunningSlurmd> {
        RunningSlurmd::at(getppid().as_raw())
    }

    /// The slurmd that started this process. A process of a job has none: slurmstepd detaches.
    pub fn ancestor() -> Option<RunningSlurmd> {
        std::iter::successors(Some(getppid().as_raw()), parent_of)
            .find_map(RunningSlurmd::by_program)
    }

    /// This host's slurmd. The one that has loaded the plugin comes before any other.
    pub fn find() -> Option<RunningSlurmd> {
        RunningSlurmd::ancestor()
            .or_else(RunningSlurmd::recorded)
            .or_else(RunningSlurmd::any_on_this_host)
    }

    fn recorded() -> Option<RunningSlurmd> {
        let id = Node::stored()?.slurmd_id?;
        RunningSlurmd::at(id.pid).filter(|process| process.id == id)
    }

    /// Those of containers show in /proc too, under other host names.
    fn any_on_this_host() -> Option<RunningSlurmd> {
        let own_host = fs::read_link("/proc/self/ns/uts").ok();
        let pids = procfs::process::all_processes()
            .ok()?
            .flatten()
            .map(|process| process.pid);
        pids.filter(|pid| fs::read_link(format!("/proc/{pid}/ns/uts")).ok() == own_host)
            .find_map(RunningSlurmd::by_program)
    }

    pub fn start_time(&self) -> Option<SystemTime> {
        let started = self.id.started as f64 / procfs::ticks_per_second() as f64;
        let age = Uptime::current().ok()?.uptime - started;
        SystemTime::now().checked_sub(Duration::try_from_secs_f64(age.max(0.0)).ok()?)
    }

    /// Whether slurmd has opened its port, which it does after it has started its plugins.
    pub fn is_listening(&self) -> bool {
        let Ok(process) = Process::new(self.id.pid) else {
            return false;
        };
        let sockets = [process.tcp(), process.tcp6()]
            .into_iter()
            .flatten()
            .flatten();
        let listening: Vec<u64> = sockets
            .filter(|socket| socket.state == TcpState::Listen)
            .map(|socket| socket.inode)
            .collect();
        let mut open = process.fd().into_iter().flatten().flatten();
        open.any(
            |file| matches!(file.target, FDTarget::Socket(inode) if listening.contains(&inode)),
        )
    }

    /// How slurmd has a plugin, by its file name.
    pub fn plugin(&self, file: &str) -> io::Result<Loaded> {
        let path = PathBuf::from(format!("/proc/{}/maps", self.id.pid));
        let maps = read_text(&path)?;
        if maps.is_empty() {
            return Err(files::at(&path)(io::Error::other("slurmd has ended")));
        }
        let name = format!("/{file}");
        Ok(match maps.lines().find(|line| line.contains(&name)) {
            Some(line) if line.ends_with(" (deleted)") => Loaded::Replaced,
            Some(_) => Loaded::Yes,
            None => Loaded::No,
        })
    }
}
