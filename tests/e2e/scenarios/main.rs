//! End-to-end tests: real Slurm and the installed programs, on a simulated driver. Each test has a cluster to itself.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use e2e::{RELEASES, Release, Skipped};
use libtest_mimic::{Arguments, Completion, Trial};

/// The clusters mostly wait, so more of them run at once than there are cores.
const CLUSTERS_PER_CORE: usize = 4;

type Scenario = (&'static str, fn(Release));

/// Lists a file's tests. One that is left out is dead code, which the lints refuse.
macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        pub const ALL: &[crate::Scenario] = &[$((stringify!($name), $name)),*];
    };
}

mod commands;
mod crashes;
mod damage;
mod defence;
mod doctor;
mod harmless;
mod jobs;
mod option;
mod packages;
mod policy;
mod refusals;
mod selftest;
mod sites;
mod slurms_files;
mod which_gpus;

/// Tests that run on every release.
const EACH_RELEASE: &[(&str, &[Scenario])] = &[
    ("jobs", jobs::ALL),
    ("option", option::ALL),
    ("refusals", refusals::ALL),
    ("which_gpus", which_gpus::ALL),
    ("crashes", crashes::ALL),
    ("damage", damage::ALL),
    ("policy", policy::ALL),
    ("commands", commands::ALL),
    ("doctor", doctor::ALL),
    ("harmless", harmless::ALL),
    ("sites", sites::ALL),
    ("slurms_files", slurms_files::ALL),
    ("defence", defence::ALL),
];

/// Tests that build packages, which takes minutes, or to which Slurm's release makes no difference.
const ONE_RELEASE: &[(&str, &[Scenario])] = &[("packages", packages::ALL), ("selftest", selftest::ALL)];

fn trial(file: &str, (name, body): Scenario, release: Release) -> Trial {
    Trial::ignorable_test(format!("{file}::{name}::{release}"), move || {
        match catch_unwind(AssertUnwindSafe(|| body(release))).map_err(|panic| panic.downcast::<Skipped>()) {
            Ok(()) => Ok(Completion::Completed),
            Err(Ok(skipped)) => Ok(Completion::ignored_with(format!("skipped: {}", skipped.0))),
            Err(Err(panic)) => resume_unwind(panic),
        }
    })
}

fn main() {
    let mut trials = Vec::new();
    for (files, releases) in [(ONE_RELEASE, &["24.11"][..]), (EACH_RELEASE, &RELEASES)] {
        for (file, scenarios) in files {
            trials.extend(scenarios.iter().flat_map(|it| releases.iter().map(|release| trial(file, *it, release))));
        }
    }
    let mut arguments = Arguments::from_args();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    arguments.test_threads.get_or_insert((cores * CLUSTERS_PER_CORE).min(24));
    libtest_mimic::run(&arguments, trials).exit();
}
