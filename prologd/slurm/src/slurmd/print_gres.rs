//! Runs `slurmd -G`, which prints the node's GRES list, so that it changes nothing for the running
//! slurmd.
//!
//! Left to itself, it goes through most of slurmd's start first. It replaces the socket of
//! `auth/slurm` (23.11 to 25.05), resets the limits of slurmd's cgroup (v2), rewrites a file in the
//! spool folder, calls each running step and writes to slurmd's log. So it gets a copy of the
//! configuration folder that leads all of these elsewhere, and, as a guard against what a later
//! release may add, a [`read_only`] view of the node.

use std::ffi::OsStr;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Component, Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use gpu_mode_core::gpu::Minor;
use gpu_mode_core::node::{GresList, Release};
use gpu_mode_job::files;

use crate::program;
use crate::slurmd::options::Options;
use crate::slurmd::process::RunningSlurmd;
use crate::slurmd::{gres_list, read_only};

/// It repeats GPU autodetection, which takes seconds for each GPU without persistence mode.
const LIMIT: Duration = Duration::from_secs(40);
/// Earlier releases have no `CgroupPlugin=disabled`, and their v1 plugin does nothing until a step
/// starts.
const CGROUPS_CAN_BE_DISABLED: Release = Release(24, 5);
/// slurmd's variables that tie it to systemd, or to the slurmd that it took over from.
const NOT_PASSED_ON: [&str; 6] = [
    "INVOCATION_ID",
    "LISTEN_",
    "NOTIFY_SOCKET",
    "RUNTIME_DIRECTORY",
    "SLURMD_RECONF",
    "WATCHDOG_",
];
/// slurmd's long options that bear on the list, or without which it may not get that far.
const LONG_OPTIONS: [&str; 4] = ["authinfo", "ca-cert-file", "conf", "parameters"];
const MAIN_FILE: &str = "gpu-mode-slurm.conf";

/// What `slurmd -G` is to read.
pub struct Setup<'a> {
    pub process: &'a RunningSlurmd,
    pub release: Release,
    pub slurm_conf: &'a Path,
    /// slurm.conf, gres.conf and all that they include.
    pub files: &'a [PathBuf],
    /// The node's name, if it is known. Otherwise slurmd works it out as it did when it started.
    pub name: Option<&'a str>,
}

/// What `slurmd -G` said.
#[derive(Default)]
pub struct Printed {
    pub name: String,
    pub gres: GresList,
    pub other_gres: Vec<Minor>,
    /// Says why it could have written to the node, if it could.
    pub unprotected: Option<String>,
}

/// A folder that is removed when this is dropped.
struct Scratch(PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// How many folders above slurm.conf's a relative include can climb.
fn climb(files: &[PathBuf]) -> usize {
    let steps_up = |file: &PathBuf| {
        file.components()
            .filter(|part| *part == Component::ParentDir)
            .count()
    };
    files.iter().map(steps_up).max().unwrap_or(0)
}

/// Makes the folder `copy`, with a link to each entry of `folder` but one.
fn link_entries(folder: &Path, copy: &Path, left_out: &OsStr) -> io::Result<()> {
    fs::create_dir(copy)?;
    for entry in fs::read_dir(folder).map_err(files::at(folder))? {
        let name = entry?.file_name();
        if name != left_out {
            symlink(folder.join(&name), copy.join(&name))?;
        }
    }
    Ok(())
}

/// Copies the configuration folder as links, without cgroup.conf, and as many folders above it as
/// includes reach.
fn link_configuration(setup: &Setup<'_>, top: PathBuf) -> io::Result<PathBuf> {
    let folder = setup
        .slurm_conf
        .parent()
        .unwrap_or(Path::new("/"))
        .canonicalize()?;
    let downwards: Vec<&Path> = folder.ancestors().take(climb(setup.files) + 1).collect();
    let mut copy = top;
    for pair in downwards.windows(2).rev() {
        let (child, parent) = (pair[0].file_name().unwrap_or_default(), pair[1]);
        link_entries(parent, &copy, child)?;
        copy.push(child);
    }
    link_entries(&folder, &copy, OsStr::new("cgroup.conf"))?;
    Ok(copy)
}

/// Returns the file to give slurmd: the real slurm.conf, followed by the settings that lead
/// elsewhere.
fn write_configuration(setup: &Setup<'_>, scratch: &Path) -> io::Result<PathBuf> {
    let folder = link_configuration(setup, scratch.join("conf"))?;
    let cgroup_plugin = if setup.release < CGROUPS_CAN_BE_DISABLED {
        "cgroup/v1"
    } else {
        "disabled"
    };
    fs::write(
        folder.join("cgroup.conf"),
        format!("CgroupPlugin={cgroup_plugin}\n"),
    )?;
    fs::create_dir(scratch.join("log"))?;
    fs::create_dir(scratch.join("spool"))?;
    let real = setup
        .slurm_conf
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    let text = format!(
        "include {real}\nSlurmdLogFile={0}/log/%n\nSlurmdSpoolDir={0}/spool\n",
        scratch.display()
    );
    let main_file = folder.join(MAIN_FILE);
    // Written through a link, the text would land in the real folder.
    let _ = fs::remove_file(&main_file);
    fs::write(&main_file, text)?;
    Ok(main_file)
}

/// The running slurmd's own program, name, environment and identity. Never its `-F`, which
/// registers the node.
fn command_for(setup: &Setup<'_>, main_file: &Path) -> Command {
    let slurmd = &setup.process.slurmd;
    let options = Options::of(slurmd);
    let mut command = Command::new(&slurmd.program);
    command.arg0(slurmd.words.first().map_or("slurmd", String::as_str));
    command.arg("-G").arg("-f").arg(main_file);
    if let Some(name) = setup.name.or(options.get("N")) {
        command.arg("-N").arg(name);
    }
    if options.has("Z") {
        command.arg("-Z");
    }
    for option in LONG_OPTIONS {
        command.args(
            options
                .get(option)
                .map(|value| format!("--{option}={value}")),
        );
    }

    command.env_clear();
    for (name, value) in &setup.process.environment {
        if !NOT_PASSED_ON
            .iter()
            .any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
        {
            command.env(name, value);
        }
    }
    // With this, auth/slurm leaves its socket alone. From 25.11.3, `slurmd -G` sets it by itself.
    command
        .env("SLURM_CONFIG_FETCH", "1")
        .env("SLURM_CONF", main_file);
    command
}

/// slurmd says its node's name nowhere but in the name of its log.
fn name_of_log(scratch: &Path) -> io::Result<String> {
    let log = fs::read_dir(scratch.join("log"))?.next().transpose()?;
    let log = log.ok_or_else(|| io::Error::other("`slurmd -G` did not tell the node's name"))?;
    Ok(log.file_name().to_string_lossy().into_owned())
}

fn run_in(temporary: &Path, setup: &Setup<'_>) -> io::Result<Printed> {
    let made = nix::unistd::mkdtemp(&temporary.join("gpu-mode-XXXXXX"));
    let scratch = Scratch(made.map_err(|errno| files::at(temporary)(errno.into()))?);
    let main_file = write_configuration(setup, &scratch.0)?;
    let output = program::output(command_for(setup, &main_file), LIMIT)?;
    let gres = gres_list::parse(&output).map_err(io::Error::other)?;
    let other_gres = gres_list::minors_of_other_gres(&output).map_err(io::Error::other)?;
    let name = match setup.name {
        Some(name) => name.to_owned(),
        None => name_of_log(&scratch.0)?,
    };
    Ok(Printed {
        name,
        gres,
        other_gres,
        unprotected: None,
    })
}

/// The name and the GRES list that a slurmd started now would have.
pub fn run(setup: &Setup<'_>) -> io::Result<Printed> {
    let (printed, view) = read_only::with_view(|temporary| run_in(temporary, setup));
    let unprotected = view
        .err()
        .map(|error| format!("`slurmd -G` ran without its read-only view of the node ({error})"));
    Ok(Printed {
        unprotected,
        ..printed?
    })
}
