//! Finds the running slurmd, and runs that same program with the same identity.

use std::fs;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::command;
use super::gres_list::GresList;

/// `slurmd -G` repeats GPU autodetection, which takes seconds for each GPU without persistence mode.
const GRES_LIMIT: Duration = Duration::from_secs(40);
const QUICK_LIMIT: Duration = Duration::from_secs(5);
/// The unit of start times in /proc, which is the same on every Linux.
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slurmd {
    pub program: PathBuf,
    /// Its command line. The first word counts too: under another name, Debian's slurmd skips autodetection.
    pub words: Vec<String>,
}

/// A field of /proc/PID/stat, counted as proc(5) does.
fn stat_field(pid: u32, field: usize) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(')')?.1.split_whitespace().nth(field - 3)?.parse().ok()
}

pub fn start_time(pid: u32) -> Option<SystemTime> {
    let uptime: f64 = fs::read_to_string("/proc/uptime").ok()?.split(' ').next()?.parse().ok()?;
    let age = uptime - stat_field(pid, 22)? as f64 / TICKS_PER_SECOND;
    SystemTime::now().checked_sub(Duration::try_from_secs_f64(age.max(0.0)).ok()?)
}

/// The release, such as (24, 11), in the output of a Slurm program's `-V`.
pub fn release_of(program: &Path, slurm_conf: &Path) -> io::Result<(u32, u32)> {
    let mut command = command::new(program, Some(slurm_conf));
    command.arg("-V");
    let output = command::output(command, QUICK_LIMIT)?;
    let release = output.split_whitespace().find_map(|word| {
        let mut numbers = word.split('.').map(|number| number.parse().ok());
        Some((numbers.next()??, numbers.next()??))
    });
    release.ok_or_else(|| io::Error::other(format!("{} -V is not understood", program.display())))
}

impl Slurmd {
    /// The process, if it is root's slurmd.
    pub fn at(pid: u32) -> Option<Slurmd> {
        let program = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
        let program = PathBuf::from(program.to_str()?.trim_end_matches(" (deleted)"));
        let name = program.file_name()?.to_str()?;
        let status =
            (name == "slurmd" || name == "slurmd-wlm").then(|| fs::read_to_string(format!("/proc/{pid}/status")))?;
        status.ok()?.contains("\nUid:\t0\t0\t").then_some(())?;
        let line = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/cmdline")).ok()?).into_owned();
        Some(Slurmd { program, words: line.split_terminator('\0').map(str::to_owned).collect() })
    }

    /// The slurmd that started this process, with its id. A process of a job has none: slurmstepd detaches.
    pub fn ancestor() -> Option<(u32, Slurmd)> {
        let parent = |pid: &u32| stat_field(*pid, 4).map(|parent| parent as u32).filter(|parent| *parent != 0);
        std::iter::successors(parent(&std::process::id()), parent).find_map(|pid| Some((pid, Slurmd::at(pid)?)))
    }

    /// The value of an option, in any way that getopt takes it.
    fn option(&self, short: Option<char>, long: &str) -> Option<String> {
        let mut words = self.words.iter().skip(1);
        while let Some(word) = words.next() {
            let attached = match (word.strip_prefix(long), word.strip_prefix('-')) {
                (Some(rest), _) if rest.is_empty() || rest.starts_with('=') => rest.trim_start_matches('='),
                (_, Some(letters)) => match letters.trim_start_matches(|c| "bcDMsvZ".contains(c)).split_at_checked(1) {
                    Some((letter, rest)) if letter.chars().next() == short => rest,
                    _ => continue,
                },
                _ => continue,
            };
            return if attached.is_empty() { words.next().cloned() } else { Some(attached.to_owned()) };
        }
        None
    }

    /// The name given with `-N`.
    pub fn node_name(&self) -> Option<String> {
        self.option(Some('N'), "--name").filter(|name| !name.contains('%'))
    }

    /// The GRES list that a slurmd started now would have.
    pub fn gres_list(&self, slurm_conf: &Path) -> Result<GresList, String> {
        let mut command = command::new(&self.program, Some(slurm_conf));
        command.arg0(self.words.first().map_or("slurmd", String::as_str)).arg("-G").arg("-f").arg(slurm_conf);
        command.args(self.option(Some('N'), "--name").map(|name| format!("-N{name}")));
        // A dynamic node has its GRES on the command line.
        command.args(self.option(None, "--conf").iter().flat_map(|conf| ["-Z", "--conf", conf]));
        command.envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
        GresList::parse(&command::output(command, GRES_LIMIT).map_err(|error| error.to_string())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_are_found_however_they_are_written() {
        let slurmd = |line: &str| Slurmd { words: line.split(' ').map(Into::into).collect(), ..Slurmd::default() };
        for line in ["slurmd -N n1", "slurmd -D -Nn1", "slurmd -DvN n1", "slurmd --conf-server cN -f /Nx -N n1"] {
            assert_eq!(slurmd(line).node_name().as_deref(), Some("n1"), "{line}");
            assert_eq!(slurmd(line).option(None, "--conf"), None, "{line}");
        }
        assert_eq!(slurmd("slurmd -Z --conf Gres=gpu:2").option(None, "--conf").as_deref(), Some("Gres=gpu:2"));
    }
}
