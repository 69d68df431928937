//! `gpu-mode doctor`: checks a login or compute node, and gives the fix for each finding. It changes nothing.

mod daemon;
mod gpus;
mod plugin;
mod scripts;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use gpu_mode_common::text::printable;
use gpu_mode_common::verdict::variable;
use serde::Serialize;

use super::table::Style;
use super::{Outcome, Output, print_json, say};
use crate::config::Config;
use crate::slurm::conf::Conf;
use crate::slurm::node::Node;
use crate::slurm::plugstack::{self, Entry};
use crate::slurm::slurmd::Slurmd;

/// Where Slurm keeps its configuration unless told otherwise. The last is a configless node's.
const USUAL_CONFS: [&str; 3] = ["/etc/slurm/slurm.conf", "/usr/local/etc/slurm.conf", "/run/slurm/conf/slurm.conf"];

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Level {
    Ok,
    Note,
    Warning,
    Error,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    check: &'static str,
    message: String,
    fix: Option<String>,
}

#[derive(Default, Serialize)]
struct Report {
    findings: Vec<Finding>,
    map: Vec<gpus::MapRow>,
}

impl Report {
    fn add(&mut self, level: Level, check: &'static str, message: impl ToString, fix: Option<String>) {
        self.findings.push(Finding { level, check, message: message.to_string(), fix });
    }

    fn ok(&mut self, check: &'static str, message: impl ToString) {
        self.add(Level::Ok, check, message, None);
    }

    fn note(&mut self, check: &'static str, message: impl ToString) {
        self.add(Level::Note, check, message, None);
    }

    fn warning(&mut self, check: &'static str, message: impl ToString, fix: impl Into<String>) {
        self.add(Level::Warning, check, message, Some(fix.into()));
    }

    fn error(&mut self, check: &'static str, message: impl ToString, fix: impl Into<String>) {
        self.add(Level::Error, check, message, Some(fix.into()));
    }

    fn count(&self, level: Level) -> usize {
        self.findings.iter().filter(|finding| finding.level == level).count()
    }

    fn print(&self) -> io::Result<()> {
        for Finding { level, check, message, fix } in &self.findings {
            let label = match level {
                Level::Ok => Style::Green.paint("ok     "),
                Level::Note => Style::Plain.paint("note   "),
                Level::Warning => Style::Yellow.paint("warning"),
                Level::Error => Style::Red.paint("error  "),
            };
            writeln!(io::stdout(), "{label}  {check:<12} {}", printable(message))?;
            fix.iter().try_for_each(|fix| say(&format!("{:>21} {fix}", "fix:")))?;
        }
        gpus::print_map(&self.map)?;
        say("")?;
        say(&format!("errors: {}, warnings: {}", self.count(Level::Error), self.count(Level::Warning)))
    }
}

/// What the checks look at.
struct Site {
    slurm_conf: PathBuf,
    conf: Conf,
    plugins: Vec<Entry>,
    /// As captured when slurmd started.
    node: Option<Node>,
    slurmd: Option<(u32, Slurmd)>,
}

/// This host's slurmd. Those of containers show in /proc too, under other host names.
fn running_slurmd() -> Option<(u32, Slurmd)> {
    let host = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/uts")).ok();
    let pids =
        Path::new("/proc").read_dir().ok()?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid: &u32| host(&pid.to_string()) == host("self")).find_map(|pid| Some((pid, Slurmd::at(pid)?)))
}

/// A path below the prefix that this program is installed under.
fn installed(path: &str) -> PathBuf {
    let program = std::env::current_exe().unwrap_or_default();
    program.ancestors().nth(2).unwrap_or(Path::new("/usr")).join(path)
}

impl Site {
    /// How to name a file of Slurm's in a fix. A configless node has only a copy, which its next start overwrites.
    fn to_edit(file: &Path) -> String {
        let is_copy = file.starts_with("/run/slurm/conf") || file.iter().any(|folder| folder == "conf-cache");
        match file.file_name().filter(|_| is_copy) {
            Some(name) => format!("the controller's {}", name.to_string_lossy()),
            None => file.display().to_string(),
        }
    }

    fn find() -> io::Result<Site> {
        let (node, slurmd) = (Node::stored(), running_slurmd());
        let prefix = Config::load().ok().and_then(|config| config.slurm_prefix);
        let known = node.as_ref().map(|node| node.slurm_conf.clone()).or(variable("SLURM_CONF").map(PathBuf::from));
        let mut guesses = prefix.map(|it| it.join("etc/slurm.conf")).into_iter().chain(USUAL_CONFS.map(PathBuf::from));
        let slurm_conf = known.or_else(|| guesses.find(|path| path.exists()));
        let slurm_conf = slurm_conf.ok_or_else(|| io::Error::other("slurm.conf is in none of the usual places"))?;
        let conf = Conf::read(&slurm_conf)?;
        let plugins = plugstack::read(&plugstack::path(&slurm_conf, &conf));
        Ok(Site { slurm_conf, conf, plugins, node, slurmd })
    }
}

fn examine(report: &mut Report) {
    let site = match Site::find() {
        Ok(site) => site,
        Err(error) => return report.error("slurm", error, "run `SLURM_CONF=/path/to/slurm.conf gpu-mode doctor`"),
    };
    plugin::check(&site, report);
    scripts::check(&site, report);
    let config = daemon::check_config(report);
    if !nix::unistd::geteuid().is_root() {
        return report.note("node", "slurmd, the daemon and the GPUs were not checked; that needs root");
    }
    if site.slurmd.is_none() && site.node.is_none() {
        return report.note("node", "no slurmd runs here, so this was checked as a login node");
    }
    let Some(node) = plugin::check_slurmd(&site, report) else { return };
    if node.layout.devices.iter().all(|device| device.minor().is_none()) {
        return report.note("gpus", "Slurm has no NVIDIA GPU on this node, so it needs no daemon");
    }
    daemon::check_audit_log(&config, &node, report);
    daemon::check_ledger(report);
    if let Some(status) = daemon::check_running(report) {
        gpus::check(&node, &status, report);
    }
}

pub fn run(output: Output) -> Outcome {
    let mut report = Report::default();
    examine(&mut report);
    if output.json {
        print_json(&report)?;
    } else {
        report.print()?;
    }
    Ok(report.count(Level::Error) == 0)
}
