//! The table.

use std::collections::BTreeSet;
use std::{fs, io};

use gpu_mode_admin::table::{self, Style};
use gpu_mode_core::util::join;
use gpu_mode_job::text::printable;

use crate::nvml::Machine;

/// What became of one assumption, and what was seen.
pub enum Outcome {
    Confirmed(String),
    Refuted(String),
    NotTried(String),
}

impl Outcome {
    pub fn of(holds: bool, seen: impl Into<String>) -> Outcome {
        if holds {
            Outcome::Confirmed(seen.into())
        } else {
            Outcome::Refuted(seen.into())
        }
    }

    pub fn not_tried(why: impl Into<String>) -> Outcome {
        Outcome::NotTried(why.into())
    }
}

#[derive(Default)]
pub struct Report(Vec<(String, Outcome)>);

fn is_simulated() -> bool {
    fs::read_to_string("/proc/self/maps").is_ok_and(|maps| maps.contains("libmodule_sim"))
}

fn print_heading(machine: &Machine) {
    // The rest of a kernel's release can be a name that its builder has chosen.
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let kernel = release
        .split(['-', '+', '_', '\n'])
        .next()
        .unwrap_or_default();
    let models = BTreeSet::from_iter(machine.gpus.iter().map(|gpu| &gpu.model));
    let heading = format!(
        "gpu-mode {}, Linux {kernel} {}, NVIDIA driver {}, GPUs: {} ({})",
        env!("CARGO_PKG_VERSION"),
        std::env::consts::ARCH,
        machine.driver,
        machine.gpus.len(),
        join(models, ", ")
    );
    println!("{}", printable(&heading));
    if is_simulated() {
        println!(
            "SIMULATED: the kernel module and CUDA are models, so this says nothing of a real GPU."
        );
    }
    println!();
}

impl Report {
    pub fn add(&mut self, assumption: impl Into<String>, outcome: Outcome) {
        self.0.push((assumption.into(), outcome));
    }

    pub fn has_refuted(&self) -> bool {
        self.0
            .iter()
            .any(|(_, it)| matches!(it, Outcome::Refuted(_)))
    }

    pub fn print(&self, machine: &Machine) -> io::Result<()> {
        print_heading(machine);
        let row = |(assumption, outcome): &(String, Outcome)| {
            let (style, result, seen) = match outcome {
                Outcome::Confirmed(seen) => (Style::Plain, "confirmed", seen),
                Outcome::Refuted(seen) => (Style::Red, "REFUTED", seen),
                Outcome::NotTried(why) => (Style::Yellow, "not tried", why),
            };
            (style, [result.to_owned(), assumption.clone(), seen.clone()])
        };
        let rows = Vec::from_iter(self.0.iter().map(row));
        table::print(["RESULT", "ASSUMPTION", "SEEN"], &rows)
    }
}
