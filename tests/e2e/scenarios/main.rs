//! End-to-end tests: real Slurm and the installed programs, with NVIDIA's NVML on a simulated
//! kernel module. Each test has a cluster to itself.

use std::process::ExitCode;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use e2e::Release;
use e2e::machine::{self, Outcome};
use e2e::skips::{self, Skip};
use libtest_mimic::{Arguments, Completion, Failed, Trial};

/// The clusters mostly wait for Slurm's scheduler, which runs once a second. So more of them run at
/// once than there are cores.
const CLUSTERS_PER_CORE: usize = 6;
const MOST_CLUSTERS: usize = 32;
const SLOWEST_SHOWN: usize = 5;

/// The release of `make test`, and of the scenarios that run on only one.
const USUAL_RELEASE: Release = "24.11";

pub struct Scenario {
    name: &'static str,
    body: fn(Release),
    releases: &'static [Release],
}

/// Lists a file's scenarios. Those to which Slurm's release makes no difference go under
/// `one_release`. A scenario that is left out is dead code, which the lints refuse.
macro_rules! scenarios {
    ($(each_release: [$($each:ident,)*],)? $(one_release: [$($one:ident,)*],)?) => {
        pub const ALL: &[crate::Scenario] = &[
            $($(crate::Scenario { name: stringify!($each), body: $each, releases: &e2e::RELEASES },)*)?
            $($(crate::Scenario { name: stringify!($one), body: $one, releases: &[crate::USUAL_RELEASE] },)*)?
        ];
    };
}

mod accounting;
mod bound_tasks;
mod building;
mod cgroup_v2;
mod commands;
mod conformance;
mod containers;
mod controller_load;
mod crashes;
mod damage;
mod defaults;
mod defence;
mod doctor;
mod fleet;
mod gpu_parts;
mod hardware;
mod harmless;
mod hiding;
mod hook_scripts;
mod job_submit;
mod jobs;
mod lua_policy;
mod mps;
mod mps_harm;
mod mps_reach;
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
mod trust;
mod unit;
mod upgrades;
mod waiting;
mod which_gpus;
mod workflows;

/// Gives the name and the scenarios of each of these files.
macro_rules! files {
    ($($file:ident),*) => { &[$((stringify!($file), $file::ALL)),*] };
}

/// The promises. On the usual release these are the "core" tests, which `make test` runs. The slow
/// files come first, so that no core is idle at the end.
const PROMISES: &[(&str, &[Scenario])] = files![
    stopping,
    waiting,
    mps_harm,
    crashes,
    races,
    damage,
    real_driver,
    hiding,
    controller_load,
    jobs,
    option,
    refusals,
    which_gpus,
    gpu_parts,
    hook_scripts,
    policy,
    defaults,
    trust,
    accounting,
    stages,
    mps,
    mps_reach,
    bound_tasks,
    commands,
    doctor,
    harmless,
    sites,
    slurms_files,
    defence,
    selftest,
    fleet
];

/// Packages, other programs, the simulator itself and cgroup v2. Together with the promises on the
/// other releases these are the "extra" tests, which `make test-all` adds.
const SURROUNDINGS: &[(&str, &[Scenario])] = files![
    cgroup_v2,
    building,
    upgrades,
    packages,
    unit,
    removal,
    plugin_folder,
    workflows,
    containers,
    neighbours,
    job_submit,
    lua_policy,
    hardware,
    conformance
];

static SKIPS: Mutex<Vec<Skip>> = Mutex::new(Vec::new());
static TIMES: Mutex<Vec<(Duration, String)>> = Mutex::new(Vec::new());

/// One scenario on one release.
struct Test {
    name: String,
    kind: &'static str,
    body: fn(Release),
    release: Release,
}

fn tests_of(files: &[(&str, &[Scenario])], kind_on: fn(Release) -> &'static str) -> Vec<Test> {
    let mut tests = Vec::new();
    for (file, scenarios) in files {
        for scenario in *scenarios {
            tests.extend(scenario.releases.iter().map(|&release| Test {
                name: format!("{file}::{}::{release}", scenario.name),
                kind: kind_on(release),
                body: scenario.body,
                release,
            }));
        }
    }
    tests
}

fn all_tests() -> Vec<Test> {
    let mut tests = tests_of(SURROUNDINGS, |_| "extra");
    tests.extend(tests_of(PROMISES, |release| match release {
        USUAL_RELEASE => "core",
        _ => "extra",
    }));
    tests
}

fn run(test: Test) -> Result<Completion, Failed> {
    let start = Instant::now();
    let outcome = machine::run_where_it_can(&test.name, test.release, test.body)?;
    TIMES
        .lock()
        .unwrap()
        .push((start.elapsed(), test.name.clone()));
    match outcome {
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

fn print_slowest() {
    let mut times = TIMES.lock().unwrap();
    times.sort();
    println!("Slowest:");
    for (time, name) in times.iter().rev().take(SLOWEST_SHOWN) {
        println!("    {name}: {} s", time.as_secs());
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

    let trial = |test: Test| {
        let (name, kind) = (test.name.clone(), test.kind);
        Trial::ignorable_test(name, move || run(test)).with_kind(kind)
    };
    let trials: Vec<Trial> = all_tests().into_iter().map(trial).collect();
    let mut arguments = Arguments::from_args();
    if trials.iter().all(|trial| arguments.is_filtered_out(trial)) {
        eprintln!("No test has that in its name.");
        return ExitCode::FAILURE;
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    arguments
        .test_threads
        .get_or_insert((cores * CLUSTERS_PER_CORE).min(MOST_CLUSTERS));
    let conclusion = libtest_mimic::run(&arguments, trials);
    if !arguments.list {
        print_slowest();
        print!("{}", skips::report(&SKIPS.lock().unwrap()));
    }
    conclusion.exit_code()
}
