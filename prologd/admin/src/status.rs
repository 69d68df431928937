//! `gpu-mode status`.

use gpu_mode_core::cause::Cause;
use gpu_mode_core::client;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::GpuStatus;

use crate::table::{self, Style, or_dash};
use crate::{CommandResult, Output, is_gpu_node, print_json, say};

fn mode_name(gpu: &GpuStatus) -> String {
    match gpu.job_mode {
        Some(given) if gpu.mode == Some(given.compute_mode()) => given.to_string(),
        _ => or_dash(gpu.mode),
    }
}

fn row(gpu: &GpuStatus) -> (Style, [String; 7]) {
    let mark = if gpu.yours { " (yours)" } else { "" };
    let owner = match (gpu.job_id, &gpu.user) {
        (Some(job_id), Some(user)) => format!("job {job_id}, {user}{mark}"),
        (None, Some(admin)) => format!("admin {admin}"),
        _ if gpu.in_use => "in use".to_owned(),
        _ => "-".to_owned(),
    };
    let (style, mode) = match (&gpu.error, gpu.mig) {
        (Some(_), _) => (Style::Red, "unknown".to_owned()),
        (None, Some(true)) => (Style::Plain, "MIG".to_owned()),
        _ => (
            if gpu.yours {
                Style::Green
            } else {
                Style::Plain
            },
            mode_name(gpu),
        ),
    };
    let device = or_dash(gpu.minor.map(|minor| format!("/dev/nvidia{minor}")));
    let (model, uuid) = (or_dash(gpu.model.as_ref()), or_dash(gpu.uuid.as_ref()));
    (
        style,
        [
            or_dash(gpu.index),
            device,
            mode,
            owner,
            or_dash(gpu.returns_to),
            model,
            uuid,
        ],
    )
}

/// On a login node, no daemon is missing.
fn explain(problem: Problem) -> Problem {
    if problem.cause != Cause::Daemon || is_gpu_node() {
        return problem;
    }
    Problem::new(
        Cause::Daemon,
        "this is not a GPU node, so no prologd belongs here",
    )
    .advise("run `gpu-mode status` on a GPU node, for example through srun or ssh")
}

pub fn run(output: Output) -> CommandResult {
    let status = client::status().map_err(explain)?;
    if output.json {
        print_json(&status)?;
    } else if let Some(error) = &status.error {
        say(&format!("{}: prologd is up, but {error}", status.node))?;
    } else {
        let rows: Vec<_> = status.gpus.iter().map(row).collect();
        table::print(
            [
                "INDEX",
                "DEVICE",
                "MODE",
                "OWNER",
                "RETURNS TO",
                "MODEL",
                "UUID",
            ],
            &rows,
        )?;
        for gpu in &status.gpus {
            gpu.fault().iter().try_for_each(|fault| say(fault))?;
        }
    }
    Ok(true)
}
