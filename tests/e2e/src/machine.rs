//! Moves a test that needs other cgroups than the host's into a virtual machine. The test program
//! itself runs there, so a test reads the same in both places.

use std::cell::Cell;
use std::panic::{catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Condvar, Mutex};

use crate::{Release, Skipped, cache, repository, target_dir};

/// An emulated machine keeps a core busy, and each takes a gigabyte.
const MOST_MACHINES: usize = 6;
const PASSED: &str = "guest: passed";
const SKIPPED: &str = "guest: skipped: ";

thread_local! {
    /// Only a test can be moved. The benchmarks and the soak cannot.
    static IS_TEST: Cell<bool> = const { Cell::new(false) };
}

/// What the machine is to have. Also the panic payload of a test that is to be moved.
#[derive(Clone, Copy)]
pub(crate) enum Cgroups {
    /// The devices and freezer hierarchies, for the usual sandbox.
    V1,
    /// Only the unified hierarchy, under systemd.
    V2,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Passed,
    Skipped(String),
}

/// The name of the test to run, if this process is inside a virtual machine.
pub fn test_of_this_guest() -> Option<String> {
    std::env::var("GPU_MODE_TEST_IN_MACHINE").ok()
}

pub(crate) fn is_guest() -> bool {
    test_of_this_guest().is_some()
}

/// Abandons the running test, which then starts again in a virtual machine.
pub(crate) fn move_test(cgroups: Cgroups) -> ! {
    assert!(
        IS_TEST.get(),
        "this needs a host with the devices and freezer hierarchies of cgroup v1"
    );
    resume_unwind(Box::new(cgroups))
}

/// Starts the running test again in a machine with cgroup v1, unless it is in one already.
pub fn move_to_v1_machine() {
    if !is_guest() {
        move_test(Cgroups::V1);
    }
}

/// A failure on the host is a panic, and one in a virtual machine is an error with that machine's
/// console.
pub fn run_where_it_can(
    name: &str,
    release: Release,
    body: fn(Release),
) -> Result<Outcome, String> {
    IS_TEST.set(true);
    let Err(panic) = catch_unwind(|| body(release)) else {
        return Ok(Outcome::Passed);
    };
    if let Some(Skipped(why)) = panic.downcast_ref() {
        return Ok(Outcome::Skipped(why.clone()));
    }
    match panic.downcast_ref() {
        Some(cgroups) => run_in_machine(name, release, *cgroups),
        None => resume_unwind(panic),
    }
}

/// Runs the test inside the machine, and prints the line that the host looks for.
pub fn run_as_guest(release: Release, body: fn(Release)) {
    let Err(panic) = catch_unwind(|| body(release)) else {
        return println!("\n{PASSED}");
    };
    if let Some(Skipped(why)) = panic.downcast_ref() {
        println!("\n{SKIPPED}{why}");
    }
}

fn outcome_on(console: &str) -> Option<Outcome> {
    console.lines().map(str::trim).find_map(|line| match line {
        PASSED => Some(Outcome::Passed),
        _ => line
            .strip_prefix(SKIPPED)
            .map(|why| Outcome::Skipped(why.to_owned())),
    })
}

/// The files from which a machine is made.
struct Parts {
    arch: String,
    cache: PathBuf,
    stage: PathBuf,
    program: PathBuf,
}

impl Parts {
    /// `make test-aarch64` names another architecture, and has put its files in folders of that
    /// name.
    fn find() -> Parts {
        let Ok(arch) = std::env::var("GPU_MODE_TEST_ARCH") else {
            let (arch, program) = (
                std::env::consts::ARCH.to_owned(),
                std::env::current_exe().unwrap(),
            );
            return Parts {
                arch,
                cache: cache(),
                stage: target_dir().join("stage"),
                program,
            };
        };
        let built = target_dir().join(&arch);
        Parts {
            cache: cache().join(&arch),
            stage: built.join("stage"),
            program: built.join("scenarios"),
            arch,
        }
    }
}

fn run_in_machine(name: &str, release: Release, cgroups: Cgroups) -> Result<Outcome, String> {
    let version = match cgroups {
        Cgroups::V1 => "v1",
        Cgroups::V2 => "v2",
    };
    let _claim = Turn::wait();
    let parts = Parts::find();
    let scratch = tempfile::Builder::new()
        .prefix("gpu-mode-machine-")
        .tempdir()
        .unwrap();
    let mut machine = Command::new(repository().join("tests/cluster/machine.sh"));
    machine
        .arg(parts.arch)
        .args([parts.cache, parts.stage, parts.program])
        .arg(scratch.path());
    let output = machine.args([release, version, name]).output().unwrap();
    let console =
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).replace('\r', "");
    outcome_on(&console)
        .ok_or_else(|| format!("in a virtual machine with cgroup {version}:\n{console}"))
}

static RUNNING: Mutex<usize> = Mutex::new(0);
static ONE_ENDED: Condvar = Condvar::new();

/// The right to run one machine.
struct Turn;

impl Turn {
    fn wait() -> Turn {
        let limit = std::thread::available_parallelism()
            .map_or(1, usize::from)
            .min(MOST_MACHINES);
        let mut running = ONE_ENDED
            .wait_while(RUNNING.lock().unwrap(), |running| *running >= limit)
            .unwrap();
        *running += 1;
        Turn
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *RUNNING.lock().unwrap() -= 1;
        ONE_ENDED.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_guests_own_word_is_an_outcome() {
        assert_eq!(
            outcome_on("booting\n\nguest: passed\nreboot"),
            Some(Outcome::Passed)
        );
        assert_eq!(
            outcome_on("guest: skipped: no scrontab\n"),
            Some(Outcome::Skipped("no scrontab".into()))
        );
        assert_eq!(
            outcome_on("thread 'main' panicked: no `guest: passed`"),
            None
        );
        assert_eq!(outcome_on(""), None);
    }
}
