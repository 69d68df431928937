//! Finds the running slurmd, and reads what /proc shows of it.
//!
//! Root runs slurmd's program with slurmd's environment, so nothing that a user can choose may make a
//! process count as slurmd. A user can start a set-uid program under any first word, and from a link
//! of any name.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use gpu_mode_job::files;
use serde::{Deserialize, Serialize};

use crate::slurmd::conf::read_text;
use crate::slurmd::options::Options;

/// The unit of start times in /proc, which is the same on every Linux.
const TICKS_PER_SECOND: f64 = 100.0;
const SET_UID: u32 = 0o4000;

/// How slurmd was started. This is stored, in a file that everyone can read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slurmd {
    pub program: PathBuf,
    /// Its command line. The first word counts too: under another name, Debian's slurmd skips
    /// autodetection.
    pub words: Vec<String>,
    /// Its `LD_LIBRARY_PATH`, without which the commands of a Slurm under a prefix may not start.
    #[serde(default)]
    pub library_path: Option<String>,
}

impl Slurmd {
    /// For a process that slurmstepd has started.
    pub fn beside_parent() -> Slurmd {
        let parent = program_of_root(std::os::unix::process::parent_id());
        let slurmstepd = parent.filter(|path| path.ends_with("slurmstepd"));
        let program = slurmstepd.map(|path| path.with_file_name("slurmd"));
        Slurmd {
            program: program.unwrap_or("/usr/sbin/slurmd".into()),
            ..Slurmd::default()
        }
    }

    pub fn options(&self) -> Options {
        Options::parse(&self.words)
    }
}

/// Tells one process from a later one with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pid: u32,
    /// In ticks since the boot.
    started: u64,
}

impl ProcessId {
    fn of(pid: u32) -> Option<ProcessId> {
        let started = stat_field(pid, 22)?;
        Some(ProcessId { pid, started })
    }
}

/// A slurmd that is running.
pub struct Process {
    pub id: ProcessId,
    pub slurmd: Slurmd,
    pub environment: Vec<(OsString, OsString)>,
}

/// A field of /proc/PID/stat, counted as proc(5) does.
fn stat_field(pid: u32, field: usize) -> Option<u64> {
    let stat = read_text(Path::new(&format!("/proc/{pid}/stat"))).ok()?;
    stat.rsplit_once(')')?
        .1
        .split_whitespace()
        .nth(field - 3)?
        .parse()
        .ok()
}

fn parent_of(pid: &u32) -> Option<u32> {
    stat_field(*pid, 4)
        .map(|parent| parent as u32)
        .filter(|parent| *parent != 0)
}

/// The file that a process runs, if root has started it.
fn program_of_root(pid: u32) -> Option<PathBuf> {
    let link = format!("/proc/{pid}/exe");
    let status = read_text(Path::new(&format!("/proc/{pid}/status"))).ok()?;
    let is_set_uid = fs::metadata(&link).ok()?.mode() & SET_UID != 0;
    if !status.contains("\nUid:\t0\t0\t") || is_set_uid {
        return None;
    }
    let program = fs::read_link(link).ok()?;
    Some(program.to_str()?.trim_end_matches(" (deleted)").into())
}

/// `slurmd` may be a link to a file such as `slurmd-wlm` or `slurmd.24.11`.
fn is_named_slurmd(program: &Path) -> bool {
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    name.split(['-', '.', '_']).next() == Some("slurmd")
}

fn environment_of(pid: u32) -> Option<Vec<(OsString, OsString)>> {
    let mut variables = Vec::new();
    for entry in fs::read(format!("/proc/{pid}/environ"))
        .ok()?
        .split(|byte| *byte == 0)
    {
        let Some(sign) = entry.iter().position(|byte| *byte == b'=') else {
            continue;
        };
        let (name, value) = (&entry[..sign], &entry[sign + 1..]);
        variables.push((
            OsStr::from_bytes(name).to_owned(),
            OsStr::from_bytes(value).to_owned(),
        ));
    }
    Some(variables)
}

/// How a descriptor names the socket in a row of /proc/net/tcp, if that is in the state LISTEN.
fn listening_socket(row: &str) -> Option<PathBuf> {
    match row.split_whitespace().collect::<Vec<_>>()[..] {
        [_, _, _, "0A", _, _, _, _, _, inode, ..] => Some(format!("socket:[{inode}]").into()),
        _ => None,
    }
}

impl Process {
    /// A process of root's that is known to be slurmd.
    fn at(pid: u32) -> Option<Process> {
        let program = program_of_root(pid)?;
        let line = read_text(Path::new(&format!("/proc/{pid}/cmdline"))).ok()?;
        let words: Vec<String> = line.split_terminator('\0').map(str::to_owned).collect();
        let environment = environment_of(pid)?;
        let library_path = environment
            .iter()
            .find(|(name, _)| name == "LD_LIBRARY_PATH");
        let library_path = library_path.map(|(_, value)| value.to_string_lossy().into_owned());
        Some(Process {
            id: ProcessId::of(pid)?,
            slurmd: Slurmd {
                program,
                words,
                library_path,
            },
            environment,
        })
    }

    /// The process, if its program's file is slurmd's, and it does more than print something.
    fn by_program(pid: u32) -> Option<Process> {
        program_of_root(pid).filter(|program| is_named_slurmd(program))?;
        let process = Process::at(pid)?;
        let options = process.slurmd.options();
        let only_prints = ["C", "G", "V"].iter().any(|letter| options.has(letter));
        (!only_prints).then_some(process)
    }

    /// Only for the helper that the plugin runs as slurmd starts, whatever slurmd's file is called.
    pub fn parent() -> Option<Process> {
        Process::at(std::os::unix::process::parent_id())
    }

    /// The slurmd that started this process. A process of a job has none: slurmstepd detaches.
    pub fn ancestor() -> Option<Process> {
        std::iter::successors(parent_of(&std::process::id()), parent_of)
            .find_map(Process::by_program)
    }

    /// The slurmd that was captured as it loaded the plugin comes before any other, if it still runs.
    pub(crate) fn running(captured: Option<ProcessId>) -> Option<Process> {
        Process::ancestor()
            .or_else(|| Process::with_id(captured?))
            .or_else(Process::any_on_this_host)
    }

    fn with_id(id: ProcessId) -> Option<Process> {
        Process::at(id.pid).filter(|process| process.id == id)
    }

    /// Those of containers show in /proc too, under other host names.
    fn any_on_this_host() -> Option<Process> {
        let host = |process: &str| fs::read_link(format!("/proc/{process}/ns/uts")).ok();
        let own_host = host("self");
        let names = fs::read_dir("/proc")
            .ok()?
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok());
        let mut on_this_host = names
            .filter(|name| host(name) == own_host)
            .filter_map(|name| name.parse().ok());
        on_this_host.find_map(Process::by_program)
    }

    pub fn start_time(&self) -> Option<SystemTime> {
        let uptime: f64 = fs::read_to_string("/proc/uptime")
            .ok()?
            .split(' ')
            .next()?
            .parse()
            .ok()?;
        let age = uptime - self.id.started as f64 / TICKS_PER_SECOND;
        SystemTime::now().checked_sub(Duration::try_from_secs_f64(age.max(0.0)).ok()?)
    }

    /// Whether slurmd has opened its port, which it does after it has started its plugins.
    pub fn is_listening(&self) -> bool {
        let folder = PathBuf::from(format!("/proc/{}", self.id.pid));
        let descriptors = fs::read_dir(folder.join("fd"))
            .into_iter()
            .flatten()
            .flatten();
        let open: Vec<PathBuf> = descriptors
            .filter_map(|entry| fs::read_link(entry.path()).ok())
            .collect();
        let tables =
            ["net/tcp", "net/tcp6"].map(|table| read_text(&folder.join(table)).unwrap_or_default());
        tables
            .iter()
            .flat_map(|table| table.lines())
            .filter_map(listening_socket)
            .any(|socket| open.contains(&socket))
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

/// Whether slurmd has loaded a plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loaded {
    No,
    Yes,
    /// It has, and the file has been replaced since.
    Replaced,
}
