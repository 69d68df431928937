//! Drives the real plugin hooks, helper, repair commands and engine against a model of Slurm and of
//! the driver.
//!
//! Whenever one of them calls out, it may be killed, or any other action may run to its end in
//! between. The promises are checked at each such point. `SEEDS=1000..9000` runs other seeds than
//! the usual ones.

#![allow(clippy::unwrap_used, clippy::panic)]

mod actions;
mod checks;
mod controller;
mod driver;
mod job_life;
mod processes;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use world::World;

const ACTIONS: usize = 120;

/// Each of these must have happened, or the test has stopped reaching what it is for.
const REACHED: [&str; 24] = [
    "a daemon was killed",
    "a helper was killed",
    "a plugin was killed",
    "actions overlapped",
    "a request came late",
    "a job with a mode started on several nodes",
    "a share was granted",
    "a task was given MPS",
    "Refuse Refused Mps",
    "a step was given its mode",
    "a step began another stage",
    "a job was requeued",
    "a job was cancelled",
    "a node was drained",
    "reconcile stopped a job",
    "a job with a default started on several nodes",
    "a held job started on several nodes",
    "a script asked its nodes",
    "Refuse Refused Mig",
    "Apply Failed ReadBack",
    "Restore Failed RestoreFailed",
    "Reclaim Failed RestoreFailed",
    "Reclaim Ok",
    "Drift Ok",
];

/// How often each event has happened.
type Counts = BTreeMap<String, usize>;

fn run_seed(seed: u64) -> Counts {
    let world = World::new(seed);
    let result = catch_unwind(AssertUnwindSafe(|| {
        for _ in 0..ACTIONS {
            actions::act_from_rest(&world);
        }
        actions::wind_up(&world);
        checks::nothing_is_left(&world);
    }));
    world.stop_daemons();
    let state = world.state();
    assert!(
        result.is_ok(),
        "seed {seed} failed, after:\n{}",
        state.story.join("\n")
    );
    state.counts.clone()
}

/// Each seed has a world of its own, so the cores share the seeds out.
fn run_seeds(seeds: Range<u64>) -> Vec<Counts> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        let share_of = |core| seeds.clone().skip(core).step_by(cores);
        let threads: Vec<_> = (0..cores)
            .map(share_of)
            .map(|share| scope.spawn(|| share.map(run_seed).collect::<Vec<_>>()))
            .collect();
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect()
    })
}

#[test]
fn the_promises_hold_through_random_jobs_faults_and_crashes() {
    let seeds = std::env::var("SEEDS").unwrap_or_else(|_| "0..600".into());
    let (first, end) = seeds.split_once("..").unwrap();
    let mut counts = Counts::new();
    for (event, count) in run_seeds(first.parse().unwrap()..end.parse().unwrap())
        .into_iter()
        .flatten()
    {
        *counts.entry(event).or_default() += count;
    }
    println!("{counts:#?}");
    for event in REACHED {
        assert!(counts.contains_key(event), "never reached: {event}");
    }
}
