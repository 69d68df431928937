//! Does the driver answer, and does each of Slurm's positions lead to one GPU?

use std::io;

use gpu_mode_core::cause::Cause;
use gpu_mode_core::gpu::{Minor, NvmlIndex, Position, Uuid};
use gpu_mode_core::node::Node;
use gpu_mode_core::protocol::{GpuStatus, NodeStatus};
use gpu_mode_core::util::join;
use serde::Serialize;

use super::Diagnosis;
use crate::say;
use crate::table::{self, Style, or_dash};

/// What a job with only this position would have changed.
#[derive(Serialize)]
pub struct MapRow {
    position: Position,
    files: Vec<String>,
    minor: Option<Minor>,
    index: Option<NvmlIndex>,
    uuid: Option<Uuid>,
}

pub fn print_map(map: &[MapRow]) -> io::Result<()> {
    if map.is_empty() {
        return Ok(());
    }
    let cells = |row: &MapRow| {
        [
            row.position.to_string(),
            row.files.join(","),
            or_dash(row.minor),
            or_dash(row.index),
            or_dash(row.uuid.as_ref()),
        ]
    };
    let rows: Vec<_> = map.iter().map(|row| (Style::Plain, cells(row))).collect();
    say("")?;
    table::print(
        [
            "POSITION",
            "FILE IN GRES.CONF",
            "MINOR",
            "NVML INDEX",
            "UUID",
        ],
        &rows,
    )
}

fn check_map(node: &Node, status: &NodeStatus, report: &mut Diagnosis) {
    let (inventory, mut problems) = (status.inventory(), Vec::new());
    for (position, files) in (0..).map(Position).zip(&node.gres.files) {
        let gpu = node
            .layout
            .gpu_at(position, &inventory)
            .map_err(|problem| problems.push(problem))
            .ok();
        let (minor, index, uuid) = (
            gpu.map(|it| it.id.minor),
            gpu.map(|it| it.index),
            gpu.map(|it| it.id.uuid.clone()),
        );
        report.map.push(MapRow {
            position,
            files: files.clone(),
            minor,
            index,
            uuid,
        });
    }
    problems.retain(|problem| problem.cause != Cause::NotNvidia);
    problems.dedup();
    for problem in &problems {
        let what = &problem.what_happened;
        let fix = problem.what_to_do.as_deref().unwrap_or("check gres.conf");
        report.error("map", format!("some jobs are refused: {what}"), fix);
    }
    if problems.is_empty() {
        let reading = if node.layout.confined {
            "the device cgroup admits"
        } else {
            "CUDA opens (no device cgroup)"
        };
        report.ok(
            "map",
            format!("each position leads to the GPU that {reading}"),
        );
    }
}

pub fn check(node: &Node, status: &NodeStatus, report: &mut Diagnosis) {
    if let Some(error) = &status.error {
        return report.error("driver", error, "get `nvidia-smi` to work on this node");
    }
    report.ok(
        "driver",
        format!(
            "{}, GPUs: {}",
            or_dash(status.driver.as_ref()),
            status.gpus.len()
        ),
    );
    // A change that hangs ends at its deadline, and is reported from then on.
    for gpu in status.gpus.iter().filter(|gpu| !gpu.being_changed) {
        if let Some(fault) = gpu.fault() {
            report.error("driver", fault, "see `dmesg | grep Xid`");
        }
    }
    if let Some(failure) = &status.hiding_failure {
        report.warning(
            "hiding",
            format!("NVML now sees all GPUs for each job, because with some hidden {failure}"),
            "run `gpu-mode selftest`, which goes back to hiding them if that works; if it fails, \
             set nvml_sees = \"all\" in /etc/gpu-mode/prologd.toml",
        );
    }
    check_map(node, status, report);

    let files = |test: &dyn Fn(&GpuStatus) -> bool| {
        let minors = status
            .gpus
            .iter()
            .filter(|gpu| test(gpu))
            .filter_map(|gpu| gpu.minor);
        Some(join(
            minors.map(|minor| format!("/dev/nvidia{minor}")),
            ", ",
        ))
        .filter(|list| !list.is_empty())
    };
    // Slurm's device cgroup denies only the files that gres.conf lists.
    let mut listed: Vec<Minor> = node
        .layout
        .devices
        .iter()
        .filter_map(|device| device.minor())
        .collect();
    listed.extend(&node.other_gres);
    if let Some(files) = files(&|gpu| gpu.minor.is_some_and(|minor| !listed.contains(&minor))) {
        let message = format!(
            "Slurm does not manage {files}, so every job can see them and may open them by mistake"
        );
        report.warning(
            "unmanaged",
            message,
            "add them to gres.conf, unless they are left out on purpose",
        );
    }
    if let Some(files) = files(&|gpu| gpu.persistence == Some(false)) {
        let message = format!(
            "persistence mode is off on {files}: jobs start slowly, and the driver may forget a \
             mode"
        );
        report.warning(
            "persistence",
            message,
            "systemctl enable --now nvidia-persistenced",
        );
    }
    if let Some(files) = files(&|gpu| gpu.mig == Some(true)) {
        report.note(
            "mig",
            format!("MIG is on for {files}, so jobs there can name only the mode in force"),
        );
    }
    if node.gres.has_sharing {
        let positions = join(&node.layout.shareable, ",");
        report.note(
            "shards",
            format!("jobs with a share of positions {positions} can name only the mode in force"),
        );
    }
}
