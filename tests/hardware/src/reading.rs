//! What one plain start of NVML shows.

use std::collections::BTreeSet;
use std::path::Path;

use gpu_mode_core::util::join;
use gpu_mode_job::device_check::device_file;

use crate::nvml::{Gpu, Machine};
use crate::report::{Outcome, Report};

pub const NEEDS_TWO: &str = "it needs two GPUs";

const NEED_A_FAULT: [&str; 4] = [
    "A lost GPU gives EIO on opening, or 15 or 999 to calls",
    "A lost GPU may shift CUDA's numbers for those after it",
    "A call can hang beyond SIGKILL",
    "A GPU that hangs does not hold up the opening of the others",
];
const NEED_A_SETTING: [&str; 4] = [
    "A set needs CAP_SYS_ADMIN, and evicts no process",
    "A GPU with MIG refuses every set",
    "Without persistence mode, a mode may go with the last client",
    "An open NVML handle blocks a GPU reset",
];

fn numbering(gpus: &[Gpu]) -> Outcome {
    let has_file = |gpu: &Gpu| Path::new(&device_file(gpu.minor.0)).exists();
    let minors = join(gpus.iter().map(|gpu| gpu.minor), ",");
    Outcome::of(
        gpus.is_sorted_by_key(|gpu| gpu.pci.to_ascii_uppercase()) && gpus.iter().all(has_file),
        format!("minor numbers {minors}"),
    )
}

fn opening(machine: &Machine) -> Outcome {
    if machine.open_files.is_empty() {
        return Outcome::not_tried("its open files cannot be seen");
    }
    let is_open = |gpu: &&Gpu| machine.open_files.contains(&device_file(gpu.minor.0));
    let (open, all) = (
        machine.gpus.iter().filter(is_open).count(),
        machine.gpus.len(),
    );
    Outcome::of(open == all, format!("{open} of {all} were open"))
}

fn state_of(gpu: &Gpu) -> Result<String, String> {
    let switch =
        |state: &Result<bool, String>| state.clone().map(|on| if on { "on" } else { "off" });
    let (persistence, mig) = (switch(&gpu.is_persistent)?, switch(&gpu.has_mig)?);
    Ok(format!(
        "{}, persistence {persistence}, MIG {mig}",
        gpu.mode.clone()?
    ))
}

fn states(gpus: &[Gpu]) -> Outcome {
    match gpus
        .iter()
        .map(state_of)
        .collect::<Result<BTreeSet<_>, _>>()
    {
        Ok(states) => Outcome::Confirmed(join(states, "; ")),
        Err(error) => Outcome::Refuted(error),
    }
}

pub fn check(machine: &Machine, report: &mut Report) {
    report.add(
        "NVML numbers GPUs by PCI address, and names their device files",
        numbering(&machine.gpus),
    );
    report.add("NVML opens every GPU as it starts", opening(machine));
    report.add(
        "NVML reports the compute, persistence and MIG modes",
        states(&machine.gpus),
    );
    let peers = match machine.peer_status.clone() {
        None => Outcome::not_tried(NEEDS_TWO),
        Some(status) => status.map_or_else(Outcome::Refuted, Outcome::Confirmed),
    };
    report.add("NVML reports whether two GPUs have a peer path", peers);
}

pub fn list_what_needs_a_fault(report: &mut Report) {
    for assumption in NEED_A_SETTING {
        report.add(
            assumption,
            Outcome::not_tried("neither reading nor selftest shows it"),
        );
    }
    for assumption in NEED_A_FAULT {
        report.add(assumption, Outcome::not_tried("it needs a faulty GPU"));
    }
}
