//! What the checks look at: Slurm's files, the running slurmd, and what was recorded of it.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use gpu_mode_core::config::Config;
use gpu_mode_core::node::{Node, Release};
use gpu_mode_job::{variable, wait};
use gpu_mode_slurm::controller::Controller;
use gpu_mode_slurm::program;
use gpu_mode_slurm::slurmd::conf::{Conf, LATEST, USUAL_CONFS};
use gpu_mode_slurm::slurmd::options::Options;
use gpu_mode_slurm::slurmd::plugstack::Stack;
use gpu_mode_slurm::slurmd::process::RunningSlurmd;

const SYSTEMCTL_LIMIT: Duration = Duration::from_secs(10);
/// How long systemd may take to run slurmd, and slurmd to start.
const EXEC_LIMIT: Duration = Duration::from_secs(3);
const START_LIMIT: Duration = Duration::from_secs(90);
const START_PAUSE: Duration = Duration::from_millis(200);

pub struct Site {
    pub slurm_conf: PathBuf,
    pub conf: Conf,
    pub stack: Stack,
    /// As recorded when slurmd started.
    pub node: Option<Node>,
    pub slurmd: Option<RunningSlurmd>,
    /// Slurm's commands, and their release.
    pub commands: io::Result<(Controller, Release)>,
}

pub enum SiteError {
    NoSlurmConf(String),
    NotUnderstood(io::Error),
}

/// A path below the prefix that this program is installed under.
pub fn installed(path: &str) -> PathBuf {
    let program = std::env::current_exe().unwrap_or_default();
    program
        .ancestors()
        .nth(2)
        .unwrap_or(Path::new("/usr"))
        .join(path)
}

/// A configless node has only a copy of Slurm's files, which its next start overwrites.
pub fn is_copy(file: &Path) -> bool {
    file.starts_with("/run/slurm/conf") || file.iter().any(|folder| folder == "conf-cache")
}

/// How to name a file of Slurm's in a fix.
pub fn to_edit(file: &Path) -> String {
    match file.file_name().filter(|_| is_copy(file)) {
        Some(name) => format!("the controller's {}", name.to_string_lossy()),
        None => file.display().to_string(),
    }
}

/// The file that slurmd was told to read, if it was told.
fn given_to(slurmd: &RunningSlurmd) -> Option<PathBuf> {
    let option = Options::of(&slurmd.slurmd).get("f").map(PathBuf::from);
    let variable = slurmd
        .environment
        .get(OsStr::new("SLURM_CONF"))
        .map(PathBuf::from);
    option.or(variable).filter(|path| path.is_absolute())
}

fn find_slurm_conf(
    node: Option<&Node>,
    slurmd: Option<&RunningSlurmd>,
) -> Result<PathBuf, SiteError> {
    let recorded = node.map(|node| node.slurm_conf.clone());
    let known = recorded
        .or(variable("SLURM_CONF").map(PathBuf::from))
        .or(slurmd.and_then(given_to));
    let prefix = Config::load().ok().and_then(|config| config.slurm_prefix);
    let mut guesses = prefix
        .map(|it| it.join("etc/slurm.conf"))
        .into_iter()
        .chain(USUAL_CONFS.map(PathBuf::from));
    let path = known.or_else(|| guesses.find(|path| path.exists()));
    let path = path.ok_or_else(|| {
        SiteError::NoSlurmConf("slurm.conf is in none of the usual places".to_owned())
    })?;
    match path.metadata() {
        Ok(_) => Ok(path),
        Err(error) => Err(SiteError::NoSlurmConf(format!(
            "{}: {error}",
            path.display()
        ))),
    }
}

/// A unit's state, such as `active`. `None` without systemd.
pub fn unit_state(unit: &str) -> Option<String> {
    Path::new("/run/systemd/system").metadata().ok()?;
    let mut systemctl = Command::new("systemctl");
    systemctl.args(["show", "--property=ActiveState", "--value", unit]);
    program::output(systemctl, SYSTEMCTL_LIMIT)
        .ok()
        .map(|state| state.trim().to_owned())
}

/// Whether slurmd is about to run, or runs and has not loaded its plugins and opened its port yet.
fn slurmd_is_starting(waited: Duration) -> bool {
    let Some(slurmd) = RunningSlurmd::find() else {
        return waited < EXEC_LIMIT && unit_state("slurmd.service").as_deref() == Some("active");
    };
    let age = slurmd
        .start_time()
        .and_then(|time| time.elapsed().ok())
        .unwrap_or_default();
    age < START_LIMIT && !slurmd.is_listening()
}

/// With Slurm 22.05's unit, `systemctl restart slurmd` returns before slurmd has done anything.
fn wait_for_slurmd() {
    let began = Instant::now();
    wait::until(START_LIMIT, START_PAUSE, || {
        !slurmd_is_starting(began.elapsed())
    });
}

impl Site {
    pub fn find() -> Result<Site, SiteError> {
        if nix::unistd::geteuid().is_root() {
            wait_for_slurmd();
        }
        let (node, slurmd) = (Node::stored(), RunningSlurmd::find());
        let slurm_conf = find_slurm_conf(node.as_ref(), slurmd.as_ref())?;
        let started_as = slurmd
            .as_ref()
            .map(|process| &process.slurmd)
            .or(node.as_ref().map(|node| &node.slurmd));
        let commands = Controller::beside(started_as, Some(&slurm_conf)).and_then(|commands| {
            let release = program::release_of(commands.command("scontrol"))?;
            Ok((commands, release))
        });
        // Slurm's commands do not tell their release if slurm.conf is broken. It is read all the
        // same, to say where.
        let told = commands.as_ref().ok().map(|(_, release)| *release);
        let release = told
            .or(node.as_ref().map(|node| node.release))
            .unwrap_or(LATEST);
        let conf = Conf::read(&slurm_conf, release).map_err(SiteError::NotUnderstood)?;
        let stack = Stack::read(&conf).map_err(SiteError::NotUnderstood)?;
        Ok(Site {
            slurm_conf,
            conf,
            stack,
            node,
            slurmd,
            commands,
        })
    }
}
