//! `gpu-mode-helper`, which is installed beside the plugin and does the hooks' work.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use gpu_mode_hooks::{HelperCommand, removal};
use gpu_mode_job::variable;
use gpu_mode_slurm::slurmd::conf::{Conf, LATEST, USUAL_CONFS};

/// Does the work of gpu_mode.so's hooks. Only that plugin and its package run this
#[derive(Parser)]
#[command(name = "gpu-mode-helper", version)]
enum HelperCli {
    #[command(flatten)]
    Hook(HelperCommand),
    #[command(hide = true)]
    CheckRemoval { slurm_prefix: Option<PathBuf> },
    /// For `srun`: succeeds if this machine's Slurm files have `ConstrainDevices=yes` in force.
    #[command(hide = true)]
    ConstrainsDevices,
}

fn constrains_devices() -> Option<bool> {
    let mut usual = USUAL_CONFS.into_iter().map(PathBuf::from);
    let named = variable("SLURM_CONF").map(PathBuf::from);
    let slurm_conf = named.or_else(|| usual.find(|path| path.exists()))?;
    let conf = Conf::read(&slurm_conf, LATEST).ok()?;
    let is_on = conf.beside("cgroup.conf").ok()?.is_on("ConstrainDevices");
    Some(conf.has_task_cgroup() && is_on.ok()?)
}

fn main() -> ExitCode {
    match HelperCli::parse() {
        HelperCli::Hook(command) => command.run(),
        HelperCli::CheckRemoval { slurm_prefix } => removal::check_plugin(slurm_prefix.as_deref()),
        HelperCli::ConstrainsDevices => match constrains_devices() {
            Some(true) => ExitCode::SUCCESS,
            Some(false) | None => ExitCode::FAILURE,
        },
    }
}
