//! End-to-end tests: real Slurm and the installed programs, with NVIDIA's NVML on a simulated
//! kernel module. Each test has a cluster to itself.

use std::process::ExitCode;
use std::sync::Mutex;

use e2e::machine::{self, Outcome};
use e2e::skips::{self, Skip};
use e2e::{RELEASES, Release};
use libtest_mimic::{Arguments, Completion, Failed, Trial};

/// The clusters mostly wait, so more of them run at once than there are cores.
const CLUSTERS_PER_CORE: usize = 4;

/// The release for the tests that run on only one.
const USUAL_RELEASE: &[Release] = &["24.11"];

pub struct Scenario {
    name: &'static str,
    body: fn(Release),
    releases: &'static [Release],
}

/// Lists a file's tests, either plainly or as `each_release: [..], one_release: [..]`. The second
/// list is for those to which Slurm's release makes no difference. A test that is left out is dead
/// code, which the lints refuse.
macro_rules! scenarios {
    (each_release: [$($each:ident),* $(,)?], one_release: [$($one:ident),* $(,)?] $(,)?) => {
        pub const ALL: &[crate::Scenario] = &[
            $(crate::Scenario { name: stringify!($each), body: $each, releases: &e2e::RELEASES },)*
            $(crate::Scenario { name: stringify!($one), body: $one, releases: crate::USUAL_RELEASE },)*
        ];
    };
    ($($name:ident),* $(,)?) => {
        scenarios![each_release: [$($name),*], one_release: []];
    };
}

mod accounting;
mod building;
mod cgroup_v2;
mod commands;
mod conformance;
mod crashes;
mod damage;
mod defence;
mod doctor;
mod fleet;
mod gpu_parts;
mod harmless;
mod hook_scripts;
mod job_submit;
mod jobs;
mod lua_policy;
mod mps;
mod mps_harm;
mod neighbours;
mod option;
mod packaged;
mod packages;
mod plugin_folder;
mod policy;
mod races;
mod real_driver;
mod refusals;
mod removal;
mod selftest;
mod sites;
mod slurms_files;
mod stages;
mod stopping;
mod unit;
mod upgrades;
mod which_gpus;
mod workflows;

/// Tests that run on every release, unless their file says otherwise.
const EACH_RELEASE: &[(&str, &[Scenario])] = &[
    ("neighbours", neighbours::ALL),
    ("jobs", jobs::ALL),
    ("option", option::ALL),
    ("refusals", refusals::ALL),
    ("stopping", stopping::ALL),
    ("races", races::ALL),
    ("real_driver", real_driver::ALL),
    ("which_gpus", which_gpus::ALL),
    ("gpu_parts", gpu_parts::ALL),
    ("hook_scripts", hook_scripts::ALL),
    ("crashes", crashes::ALL),
    ("damage", damage::ALL),
    ("policy", policy::ALL),
    ("accounting", accounting::ALL),
    ("job_submit", job_submit::ALL),
    ("stages", stages::ALL),
    ("mps", mps::ALL),
    ("mps_harm", mps_harm::ALL),
    ("commands", commands::ALL),
    ("doctor", doctor::ALL),
    ("harmless", harmless::ALL),
    ("sites", sites::ALL),
    ("slurms_files", slurms_files::ALL),
    ("defence", defence::ALL),
];

/// Tests that build packages, which takes minutes, or to which Slurm's release makes no difference.
const ONE_RELEASE: &[(&str, &[Scenario])] = &[
    ("building", building::ALL),
    ("upgrades", upgrades::ALL),
    ("packages", packages::ALL),
    ("unit", unit::ALL),
    ("removal", removal::ALL),
    ("plugin_folder", plugin_folder::ALL),
    ("selftest", selftest::ALL),
    ("workflows", workflows::ALL),
    ("fleet", fleet::ALL),
    ("lua_policy", lua_policy::ALL),
    ("conformance", conformance::ALL),
];

/// These come last, so that no other test waits behind those that wait for a virtual machine.
const IN_MACHINES: &[(&str, &[Scenario])] = &[("cgroup_v2", cgroup_v2::ALL)];

static SKIPS: Mutex<Vec<Skip>> = Mutex::new(Vec::new());

/// One scenario on one release.
struct Test {
    name: String,
    body: fn(Release),
    release: Release,
}

fn all_tests() -> Vec<Test> {
    let mut tests = Vec::new();
    for (files, releases) in [
        (ONE_RELEASE, USUAL_RELEASE),
        (EACH_RELEASE, &RELEASES),
        (IN_MACHINES, &RELEASES),
    ] {
        for (file, scenarios) in files {
            for scenario in *scenarios {
                for release in releases
                    .iter()
                    .filter(|release| scenario.releases.contains(release))
                {
                    let name = format!("{file}::{}::{release}", scenario.name);
                    tests.push(Test {
                        name,
                        body: scenario.body,
                        release,
                    });
                }
            }
        }
    }
    tests
}

fn run(test: Test) -> Result<Completion, Failed> {
    match machine::run_where_it_can(&test.name, test.release, test.body)? {
        Outcome::Passed => Ok(Completion::Completed),
        Outcome::Skipped(why) => {
            let skip = Skip {
                test: test.name,
                why,
            };
            SKIPS.lock().unwrap().push(skip.clone());
            skips::Policy::from_environment().judge(&skip)?;
            Ok(Completion::ignored_with(format!("skipped: {}", skip.why)))
        }
    }
}

fn main() -> ExitCode {
    if let Some(name) = machine::test_of_this_guest() {
        let test = all_tests()
            .into_iter()
            .find(|test| test.name == name)
            .expect("the guest was given an unknown test");
        machine::run_as_guest(test.release, test.body);
        return ExitCode::SUCCESS;
    }

    let trial = |test: Test| Trial::ignorable_test(test.name.clone(), move || run(test));
    let mut arguments = Arguments::from_args();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    arguments
        .test_threads
        .get_or_insert((cores * CLUSTERS_PER_CORE).min(24));
    let conclusion = libtest_mimic::run(&arguments, all_tests().into_iter().map(trial).collect());
    if !arguments.list {
        print!("{}", skips::report(&SKIPS.lock().unwrap()));
    }
    conclusion.exit_code()
}
