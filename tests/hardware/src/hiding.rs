//! Hiding GPUs from NVML, with prologd's own code.

use std::collections::BTreeSet;
use std::time::Duration;

use gpu_mode_core::devices;

use crate::nvml::{self, CANNOT_MOUNT, Gpu, Machine, Setup};
use crate::reading::NEEDS_TWO;
use crate::report::{Outcome, Report};

const ASSUMPTIONS: [&str; 4] = [
    "NVML leaves out a hidden GPU",
    "With the others hidden, NVML reads a GPU as before",
    "The module does not attach a hidden GPU",
    "Without persistence mode, GPUs are attached one after another",
];

/// A start that is quicker than this has found the GPUs attached already.
const SLOW_START: Duration = Duration::from_millis(200);

/// NVML's starts in a mount namespace. Those that hide GPUs may have failed.
struct Starts {
    with_all: Machine,
    with_none: Result<Machine, String>,
    /// With the last GPU alone, whose index that changes.
    with_one: Result<Machine, String>,
}

fn start_seeing(shown: &[Gpu]) -> Result<Machine, String> {
    let mut hidden = BTreeSet::from_iter(devices::present());
    hidden.retain(|minor| shown.iter().all(|gpu| gpu.minor != *minor));
    nvml::look(&Setup::Hiding(hidden))
}

fn start_each_way(machine: &Machine) -> Result<Starts, String> {
    let with_none = start_seeing(&[]);
    if let Some(why) = with_none
        .as_ref()
        .err()
        .filter(|it| it.starts_with(CANNOT_MOUNT))
    {
        return Err(why.clone());
    }
    // What fails in the namespace with nothing hidden says nothing of hiding.
    let with_all = nvml::look(&Setup::Hiding(BTreeSet::new()))
        .ok()
        .filter(|seen| seen.gpus.len() == machine.gpus.len())
        .ok_or("NVML does not work in this user's namespace; try as root")?;
    Ok(Starts {
        with_all,
        with_none,
        with_one: start_seeing(&machine.gpus[machine.gpus.len() - 1..]),
    })
}

fn left_out(starts: &Starts) -> Outcome {
    match &starts.with_none {
        Ok(seen) => Outcome::of(
            seen.gpus.is_empty(),
            format!("with all hidden it lists {}", seen.gpus.len()),
        ),
        Err(error) => Outcome::not_tried(format!("with all hidden it does not start: {error}")),
    }
}

fn read_as_before(starts: &Starts) -> Outcome {
    let [_, .., last] = &starts.with_all.gpus[..] else {
        return Outcome::not_tried(NEEDS_TWO);
    };
    match starts.with_one.as_ref().map(|seen| &seen.gpus[..]) {
        Ok([only])
            if (&only.uuid, only.minor, &only.mode) == (&last.uuid, last.minor, &last.mode) =>
        {
            Outcome::Confirmed(format!("GPU {} alone, in the same mode", last.minor))
        }
        Ok([_]) => Outcome::Refuted("it names another GPU or mode, or cannot read it".to_owned()),
        Ok(gpus) => Outcome::Refuted(format!("it lists {} GPUs", gpus.len())),
        Err(error) => Outcome::Refuted(error.clone()),
    }
}

/// Whether NVML starts clearly sooner with `fewer` GPUs, where attaching one takes time.
fn saves_time(starts: &Starts, fewer: &Result<Machine, String>) -> Outcome {
    let (Ok(fewer), all) = (fewer, &starts.with_all) else {
        return Outcome::not_tried("NVML did not start");
    };
    let timing = |seen: &Machine| {
        format!(
            "{} ms for {}",
            seen.time_to_start.as_millis(),
            seen.gpus.len()
        )
    };
    let seen = format!("a start takes {} and {}", timing(fewer), timing(all));
    let is_detached = |gpu: &Gpu| gpu.is_persistent == Ok(false) && gpu.is_idle();
    if !all.gpus.iter().all(is_detached) || all.time_to_start < SLOW_START {
        return Outcome::not_tried(format!("the GPUs stay attached; {seen}"));
    }
    Outcome::of(fewer.time_to_start < all.time_to_start * 3 / 4, seen)
}

pub fn check(machine: &Machine, report: &mut Report) {
    let outcomes = match start_each_way(machine) {
        Err(why) => ASSUMPTIONS.map(|_| Outcome::not_tried(&why)),
        Ok(starts) => [
            left_out(&starts),
            read_as_before(&starts),
            saves_time(&starts, &starts.with_none),
            match machine.gpus.len() {
                1 => Outcome::not_tried(NEEDS_TWO),
                _ => saves_time(&starts, &starts.with_one),
            },
        ],
    };
    for (assumption, outcome) in ASSUMPTIONS.into_iter().zip(outcomes) {
        report.add(assumption, outcome);
    }
}
