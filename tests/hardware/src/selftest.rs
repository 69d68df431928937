//! Runs the `gpu-mode selftest` that is beside this program, and takes its checks into the table.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, io};

use gpu_mode_core::client::Control;
use gpu_mode_core::ledger::Ledger;
use gpu_mode_core::util::exits_within;
use gpu_mode_job::{RUN_DIR, mps, wait};
use gpu_mode_slurm::program;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Deserialize;

use crate::interrupt;
use crate::report::{Outcome, Report};

const SELFTESTS: [&str; 2] = ["selftest", "selftest --mps"];
const DAEMON_LIMIT: Duration = Duration::from_secs(10);
const RESTORE_LIMIT: Duration = Duration::from_secs(60);
const SELFTEST_LIMIT: Duration = Duration::from_secs(600);

#[derive(Deserialize)]
struct Check {
    check: String,
    passed: Option<bool>,
    seen: String,
}

#[derive(Deserialize)]
struct Checks {
    checks: Vec<Check>,
}

fn beside_this_program(name: &str) -> io::Result<Command> {
    Ok(Command::new(std::env::current_exe()?.with_file_name(name)))
}

/// A prologd for a machine that has none running.
struct OwnDaemon {
    process: Child,
    /// The folders in `/run` that were not there before.
    new_folders: Vec<&'static str>,
}

impl OwnDaemon {
    fn start() -> io::Result<OwnDaemon> {
        let mut new_folders = vec![RUN_DIR, mps::RECORDS];
        new_folders.retain(|folder| !Path::new(folder).exists());
        let mut command = beside_this_program("prologd")?;
        // In a group of its own, it gets no interrupt from the terminal while a mode is set.
        command.process_group(0);
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let daemon = OwnDaemon {
            process: command.spawn()?,
            new_folders,
        };
        if !wait::until(DAEMON_LIMIT, wait::SHORT_PAUSE, || Control::open().is_ok()) {
            return Err(io::Error::other("run ./prologd to see why"));
        }
        Ok(daemon)
    }
}

impl Drop for OwnDaemon {
    fn drop(&mut self) {
        // It is still putting a mode back if the selftest was interrupted.
        let holds_nothing =
            || Ledger::load(Path::new(RUN_DIR)).is_ok_and(|it| it.holdings.is_empty());
        let is_done = wait::until(RESTORE_LIMIT, wait::SHORT_PAUSE, holds_nothing);
        let _ = kill(Pid::from_raw(self.process.id() as i32), Signal::SIGTERM);
        exits_within(&mut self.process, DAEMON_LIMIT);
        // Otherwise the ledger says what the next daemon has to put back.
        if is_done {
            for folder in &self.new_folders {
                let _ = fs::remove_dir_all(folder);
            }
        }
    }
}

fn checks_of(selftest: &str) -> Result<Vec<Check>, String> {
    interrupt::check()?;
    // An error's own text has this folder's path in it, and so perhaps a user's name.
    let cannot_run = |error: io::Error| format!("gpu-mode cannot be run ({})", error.kind());
    let mut command = beside_this_program("gpu-mode").map_err(cannot_run)?;
    command.args(selftest.split(' ')).arg("--json");
    let output = program::run(command, SELFTEST_LIMIT)
        .map_err(cannot_run)?
        .output;
    let json = output.find("{\n").map_or("", |start| &output[start..]);
    match serde_json::from_str::<Checks>(json) {
        Ok(report) => Ok(report.checks),
        Err(_) => {
            // Slurm's words may have this node's name in them, so they stay out of the table.
            eprint!("{output}");
            Err("it could not start, as is said above".to_owned())
        }
    }
}

/// Whether it could be run.
fn add_checks(selftest: &str, report: &mut Report) -> bool {
    let checks = match checks_of(selftest) {
        Ok(checks) => checks,
        Err(why) => {
            report.add(selftest, Outcome::NotTried(why));
            return false;
        }
    };
    for Check {
        check,
        passed,
        seen,
    } in checks
    {
        let outcome = match passed {
            Some(holds) => Outcome::of(holds, seen),
            None => Outcome::NotTried(seen),
        };
        report.add(format!("{selftest}: {check}"), outcome);
    }
    true
}

/// Whether the modes could be tried.
pub fn run(report: &mut Report) -> bool {
    // The machine's own daemon knows which GPUs its jobs have.
    let _daemon = match Control::open().is_err().then(OwnDaemon::start).transpose() {
        Ok(daemon) => daemon,
        Err(error) => {
            let why = format!("prologd does not start: {error}");
            report.add(SELFTESTS[0], Outcome::NotTried(why));
            return false;
        }
    };
    let [of_modes, _] = SELFTESTS.map(|selftest| add_checks(selftest, report));
    of_modes
}

pub fn leave_out(report: &mut Report) {
    for selftest in SELFTESTS {
        report.add(
            selftest,
            Outcome::not_tried("it needs --set-modes, as root"),
        );
    }
}
