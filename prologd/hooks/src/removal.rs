//! What the packages' removal scripts ask: would a removal hurt a job, or stop Slurm? It is here
//! because a login node has only the plugin's package, and so no other program of ours.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use gpu_mode_core::ledger::Ledger;
use gpu_mode_core::node::{Node, Release};
use gpu_mode_job::text::printable;
use gpu_mode_job::{RUN_DIR, variable};
use gpu_mode_slurm::slurmd::conf::{Conf, LATEST, USUAL_CONFS};
use gpu_mode_slurm::slurmd::plugstack::{PluginLine, Stack};

/// This release looks for an included file in another place than later ones, so both are tried.
const OLDEST: Release = Release(22, 5);

/// The reasons against a removal. Each says what the admin can do about it.
#[derive(Default)]
pub struct Objections(pub BTreeSet<String>);

impl Objections {
    /// What cannot be read may hide anything, so it is an objection until the admin says otherwise.
    fn doubt(&mut self, why: impl Display) {
        if variable("GPU_MODE_REMOVE_ANYWAY").as_deref() != Some("yes") {
            self.0.insert(format!(
                "cannot tell whether Slurm still needs this package: {why}. Put that right, or check \
                 by hand and repeat with GPU_MODE_REMOVE_ANYWAY=yes in the environment."
            ));
        }
    }

    /// A file that is absent needs nothing of ours, but only if a package's script would have seen it.
    pub fn doubt_if_hidden(&mut self, file: &Path) {
        if file.is_relative() {
            self.doubt(format!("{} is not an absolute path", file.display()));
        } else if !file.exists() && (file.starts_with("/home") || file.starts_with("/tmp")) {
            self.doubt(format!(
                "{} is absent, or RPM hides it from this script",
                file.display()
            ));
        }
    }

    /// Reads each slurm.conf that this machine may be using, or that of the Slurm under `prefix`.
    pub fn read_confs(&mut self, prefix: Option<&Path>) -> Vec<Conf> {
        let mut paths = BTreeSet::from_iter(variable("SLURM_CONF").map(PathBuf::from));
        match prefix
            .map(|prefix| prefix.join("etc/slurm.conf"))
            .filter(|path| path.is_file())
        {
            Some(own) => paths.extend([own]),
            None => paths.extend(
                USUAL_CONFS
                    .map(PathBuf::from)
                    .into_iter()
                    .chain(Node::stored().map(|node| node.slurm_conf)),
            ),
        }
        let read = |path: &PathBuf| {
            Conf::read(path, LATEST).or_else(|error| Conf::read(path, OLDEST).or(Err(error)))
        };
        let confs = paths.iter().filter(|path| path.is_file()).map(read);
        confs
            .flat_map(|conf| conf.map_err(|error| self.doubt(error)))
            .collect()
    }

    /// `needs_package` says whether a line that requires the plugin stands in the way.
    pub fn check_plugstack(&mut self, conf: &Conf, needs_package: fn(&PluginLine) -> bool) {
        let stack = match Stack::read(conf) {
            Ok(stack) => stack,
            Err(error) => return self.doubt(error),
        };
        stack
            .unmatched
            .iter()
            .chain([&stack.path])
            .for_each(|file| self.doubt_if_hidden(file));
        if stack
            .entries
            .iter()
            .any(|line| line.is_ours() && line.required && needs_package(line))
        {
            self.0.insert(format!(
                "Slurm still requires the plugin. Take its line, or its include, out of {} and restart slurmd.",
                stack.path.display()
            ));
        }
    }

    pub fn check_ledger(&mut self) {
        match Ledger::load(Path::new(RUN_DIR)) {
            Ok(ledger) if ledger.holdings.is_empty() => {}
            Ok(_) => drop(self.0.insert("a job holds GPUs that must be put back. Wait for it, or run: gpu-mode restore --all --force".to_owned())),
            Err(error) => self.doubt(error),
        }
    }

    pub fn print(&self) -> ExitCode {
        self.0
            .iter()
            .for_each(|line| eprintln!("gpu-mode: {}", printable(line)));
        u8::from(!self.0.is_empty()).into()
    }
}

/// `prefix` is that of a Slurm which no package owns.
pub fn check_plugin(prefix: Option<&Path>) -> ExitCode {
    // A Slurm that is gone needs no plugin. Its folder is still there, unless RPM hides it from us.
    let is_gone = |prefix: &Path| {
        prefix.is_dir()
            && !prefix.join("bin/sbatch").exists()
            && !prefix.join("sbin/slurmd").exists()
    };
    let mut objections = Objections::default();
    if !prefix.is_some_and(is_gone) {
        objections.check_ledger();
        for conf in objections.read_confs(prefix) {
            objections.check_plugstack(&conf, |_| true);
        }
    }
    if let Some(prefix) = prefix.filter(|_| !objections.0.is_empty()) {
        objections.0.insert(format!(
            "if the Slurm in {} is no longer used, remove that instead.",
            prefix.display()
        ));
    }
    objections.print()
}
