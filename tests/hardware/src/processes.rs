//! What real CUDA processes meet on the GPUs as they are, with no MPS daemon.

use std::collections::BTreeSet;
use std::fs;

use gpu_mode_core::gpu::Uuid;
use gpu_mode_job::mode::ComputeMode;

use crate::clients::Folder;
use crate::cuda::Failure;
use crate::mps;
use crate::nvml::{self, Gpu, Machine, Setup};
use crate::reading::NEEDS_TWO;
use crate::report::{Outcome, Report};

/// Each mode, with how many of two processes it lets in.
const ADMISSIONS: [(ComputeMode, usize, &str); 3] = [
    (ComputeMode::Default, 2, "Default mode admits two processes"),
    (
        ComputeMode::ExclusiveProcess,
        1,
        "Exclusive mode admits one process",
    ),
    (
        ComputeMode::Prohibited,
        0,
        "Prohibited mode admits no process",
    ),
];
/// The kernel's name for the namespace of its own processes.
const FIRST_PID_NAMESPACE: &str = "pid:[4026531836]";

fn numbering(gpus: &[Gpu], folder: &Folder) -> Outcome {
    let models = BTreeSet::from_iter(gpus.iter().map(|gpu| &gpu.model));
    if gpus.len() == 1 {
        return Outcome::not_tried(NEEDS_TWO);
    }
    if models.len() > 1 || gpus.iter().any(|gpu| gpu.has_mig != Ok(false)) {
        return Outcome::not_tried("the GPUs differ in model, or have MIG");
    }
    match folder.gpus_in_cudas_order() {
        Ok(uuids) => Outcome::of(
            uuids.iter().eq(gpus.iter().map(|gpu| &gpu.uuid)),
            format!("CUDA lists {} of {}", uuids.len(), gpus.len()),
        ),
        Err(failure) => Outcome::not_tried(failure.to_string()),
    }
}

fn admission(gpu: &Gpu, expected: usize, folder: &Folder) -> Outcome {
    let both = [(); 2].map(|()| folder.client(&gpu.uuid.0));
    let failures = Vec::from_iter(both.iter().filter_map(|it| it.as_ref().err()));
    if let Some(other) = failures.iter().find(|failure| !failure.is_refusal()) {
        return Outcome::not_tried(other.to_string());
    }
    let admitted = both.len() - failures.len();
    let why = failures
        .first()
        .map(|it| format!("; {it}"))
        .unwrap_or_default();
    Outcome::of(admitted == expected, format!("{admitted} of 2{why}"))
}

fn listing(gpu: &Gpu, folder: &Folder) -> Result<Outcome, Failure> {
    let _client = folder.client(&gpu.uuid.0)?;
    let gpus = nvml::look(&Setup::Plain)?.gpus;
    let now = gpus.into_iter().find(|now| now.uuid == gpu.uuid);
    let count = now.ok_or("the GPU is gone".to_owned())?.process_count?;
    let namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    if count == 0 && namespace.as_os_str() != FIRST_PID_NAMESPACE {
        return Ok(Outcome::not_tried("it lists none in this container"));
    }
    Ok(Outcome::of(
        count > 0,
        format!("with one started, it lists {count}"),
    ))
}

fn without_daemon(gpu: &Gpu, folder: &Folder) -> Result<Outcome, Failure> {
    let opened = folder.client(&gpu.uuid.0)?.opened;
    Ok(Outcome::of(
        opened.has_mps != Some(true),
        "a process started",
    ))
}

/// The idle GPUs that the user may use, or why there is none.
fn free_gpus<'a>(machine: &'a Machine, folder: &Folder) -> Result<Vec<&'a Gpu>, String> {
    let allowed: Vec<Uuid> = folder.gpus_of_user().map_err(|it| it.to_string())?;
    let is_free = |gpu: &&Gpu| gpu.is_idle() && allowed.contains(&gpu.uuid);
    Some(Vec::from_iter(machine.gpus.iter().filter(is_free)))
        .filter(|free| !free.is_empty())
        .ok_or("no whole GPU is idle".to_owned())
}

/// The last two on which a process can run. Where there are more, a daemon's numbers for them are not
/// the machine's.
fn usable_gpus<'a>(mut free: Vec<&'a Gpu>, folder: &Folder) -> Result<Vec<&'a Gpu>, String> {
    free.retain(|gpu| gpu.mode != Ok(ComputeMode::Prohibited));
    let last_two = free.split_off(free.len().saturating_sub(2));
    if last_two.is_empty() {
        return Err("the idle GPUs are prohibited".to_owned());
    }
    // What fails here is no fault of MPS's, or of anything that we assume.
    for gpu in &last_two {
        folder.client(&gpu.uuid.0).map_err(|it| it.to_string())?;
    }
    Ok(last_two)
}

pub fn check(machine: &Machine, folder: &Folder, report: &mut Report) {
    report.add(
        "CUDA numbers GPUs of one model as NVML does",
        numbering(&machine.gpus, folder),
    );
    let free = free_gpus(machine, folder);
    for (mode, expected, assumption) in ADMISSIONS {
        let outcome = match free
            .as_ref()
            .map(|it| it.iter().find(|gpu| gpu.mode == Ok(mode)))
        {
            Ok(Some(gpu)) => admission(gpu, expected, folder),
            Ok(None) => Outcome::not_tried("no idle GPU is in that mode"),
            Err(why) => Outcome::not_tried(why),
        };
        report.add(assumption, outcome);
    }

    let usable = free.and_then(|free| usable_gpus(free, folder));
    let on_a_gpu = |check: fn(&Gpu, &Folder) -> Result<Outcome, Failure>| match &usable {
        Ok(gpus) => check(gpus[0], folder).unwrap_or_else(|it| Outcome::Refuted(it.to_string())),
        Err(why) => Outcome::not_tried(why),
    };
    report.add("NVML lists a GPU's processes", on_a_gpu(listing));
    report.add(
        "With no daemon, CUDA runs without MPS",
        on_a_gpu(without_daemon),
    );
    mps::check(&usable, folder, report);
}
