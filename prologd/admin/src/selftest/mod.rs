//! `gpu-mode selftest`: proves on idle GPUs that this node's driver does what gpu-mode relies
//! on.

mod check;
pub mod mps;

use std::error::Error;
use std::io;
use std::path::Path;
use std::time::Instant;

use gpu_mode_core::client::{self, Control};
use gpu_mode_core::config::{Config, Sees};
use gpu_mode_core::gpu::{Gpu, Minor};
use gpu_mode_core::ledger::Ledger;
use gpu_mode_core::node::Node;
use gpu_mode_core::owner::NO_JOB;
use gpu_mode_core::protocol::{GpuStatus, NodeStatus, Request, Trial};
use gpu_mode_hooks::RealSystem;
use gpu_mode_job::RUN_DIR;
use gpu_mode_job::mode::{ComputeMode, JobMode};
use serde::Serialize;
use serde_json::json;

use crate::table::{self, Style, or_dash};
use crate::{CommandResult, Output, admin_name, jobs_here, names_gpu, print_json, say};
use check::{Check, have_done, read_back};

const NONE_IDLE: &str = "no whole GPU is idle; drain the node and wait for its jobs to end";

#[derive(clap::Args)]
pub struct Selftest {
    /// The GPU to use, by minor number, PCI bus id or UUID [default: the first idle one]
    #[arg(long, value_name = "GPU")]
    gpu: Option<String>,
    /// Try every idle GPU, and fail if any GPU cannot be read
    #[arg(long, conflicts_with = "gpu")]
    all: bool,
    /// Prove MPS instead, on two idle GPUs
    #[arg(long, conflicts_with_all = ["gpu", "all"])]
    mps: bool,
    #[command(flatten)]
    output: Output,
}

/// The GPUs that neither Slurm, the ledger nor any process has.
fn idle_gpus(status: &NodeStatus) -> Result<Vec<(Gpu, &GpuStatus)>, Box<dyn Error>> {
    let inventory = status.inventory();
    let by_slurm = Node::stored()
        .map(|_| jobs_here::gpus_free_to_test(&RealSystem::default()))
        .transpose();
    let by_slurm =
        by_slurm.map_err(|error| format!("Slurm cannot say which GPUs are idle: {error}"))?;
    let slurm_spares = |gpu: &Gpu| {
        by_slurm.as_ref().is_none_or(|idle| {
            idle.positions
                .iter()
                .any(|at| idle.layout.gpu_at(*at, &inventory) == Ok(gpu))
        })
    };
    let is_idle =
        |row: &&GpuStatus| !row.in_use && row.mig == Some(false) && row.processes.unwrap_or(0) == 0;
    let idle = status.gpus.iter().filter(is_idle);
    Ok(idle
        .filter_map(|row| Some((row.gpu().filter(slurm_spares)?, row)))
        .collect())
}

/// Tries one of the values of `nvml_sees`. That the one which the site has not `chosen` fails is
/// only told.
fn time_a_set(daemon: &mut Control, trial: &Request, sees: Sees, chosen: Sees) -> Check {
    let check = match sees {
        Sees::Own => "set with NVML seeing only this GPU",
        Sees::All => "set with NVML seeing all GPUs",
    };
    let began = Instant::now();
    let (passed, seen) = match have_done(daemon, trial) {
        Ok(_) => (Some(true), format!("{} ms", began.elapsed().as_millis())),
        Err(problem) if sees == chosen => (Some(false), problem.to_string()),
        Err(problem) => (None, format!("not in use here, and fails: {problem}")),
    };
    Check {
        check: check.to_owned(),
        passed,
        seen,
    }
}

fn exercise(
    admin: &str,
    gpu: &Gpu,
    found: Option<ComputeMode>,
) -> Result<Vec<Check>, Box<dyn Error>> {
    let (mut daemon, mut checks) = (Control::open()?, Vec::new());
    let trial = |mode, sees| {
        Request::Trial(Trial {
            admin: admin.to_owned(),
            gpu: gpu.id.uuid.clone(),
            mode,
            sees,
        })
    };
    // The mode that was found comes last, so that every step is a real change.
    let mut modes = [JobMode::P2p, JobMode::Exclusive, JobMode::Prohibited];
    modes.sort_by_key(|mode| Some(mode.compute_mode()) == found);
    for mode in modes {
        let check = format!("set {mode}");
        match have_done(&mut daemon, &trial(mode, None)) {
            Ok(_) => checks.extend([
                read_back(check, gpu, Some(mode.compute_mode())),
                Check::of_mode(gpu, mode),
            ]),
            Err(problem) => {
                checks.push(Check {
                    check,
                    passed: Some(false),
                    seen: problem.to_string(),
                });
                break;
            }
        }
    }
    if checks.iter().all(|check| check.passed != Some(false)) {
        let chosen = Config::load()?.nvml_sees;
        // Whether or not the first succeeds, the second is a change too.
        for (sees, mode) in [(Sees::Own, modes[0]), (Sees::All, modes[1])] {
            checks.push(time_a_set(
                &mut daemon,
                &trial(mode, Some(sees)),
                sees,
                chosen,
            ));
        }
    }
    // Hanging up would restore too, but this way there is an answer to wait for.
    have_done(
        &mut daemon,
        &Request::Restore {
            job_id: NO_JOB,
            admin: Some(admin.to_owned()),
        },
    )?;
    checks.push(read_back(format!("restore {}", or_dash(found)), gpu, found));
    Ok(checks)
}

/// What was found of one GPU.
#[derive(Serialize)]
struct Tested<'a> {
    gpu: &'a GpuStatus,
    checks: Vec<Check>,
}

impl Tested<'_> {
    fn has_passed(&self) -> bool {
        self.checks.iter().all(|check| check.passed != Some(false))
    }

    fn print(&self) -> io::Result<()> {
        let persistence = match self.gpu.persistence {
            Some(true) => "on",
            Some(false) => "off",
            None => "unknown",
        };
        match self.gpu.gpu() {
            Some(gpu) => say(&format!(
                "{}: {}, persistence mode {persistence}",
                gpu.id, gpu.model
            ))?,
            None => say(&or_dash(self.gpu.minor.map(Minor::gpu_name)))?,
        }
        let line = |check: &Check| {
            let (style, result) = match check.passed {
                Some(true) => (Style::Plain, "passed"),
                Some(false) => (Style::Red, "FAILED"),
                None => (Style::Yellow, "skipped"),
            };
            (
                style,
                [check.check.clone(), result.to_owned(), check.seen.clone()],
            )
        };
        table::print(
            ["CHECK", "RESULT", "SEEN"],
            &self.checks.iter().map(line).collect::<Vec<_>>(),
        )
    }
}

fn test_one<'a>(
    admin: &str,
    status: &'a NodeStatus,
    wanted: Option<&str>,
) -> Result<Tested<'a>, Box<dyn Error>> {
    let is_wanted =
        |(gpu, _): &(Gpu, &GpuStatus)| wanted.is_none_or(|name| names_gpu(name, &gpu.id));
    let (gpu, row) = idle_gpus(status)?
        .into_iter()
        .find(is_wanted)
        .ok_or(match wanted {
            Some(name) => format!(
                "'{name}' is not an idle, whole GPU that Slurm manages; see `gpu-mode status`"
            ),
            None => NONE_IDLE.to_owned(),
        })?;
    Ok(Tested {
        gpu: row,
        checks: exercise(admin, &gpu, row.mode)?,
    })
}

/// A job may take a GPU while another is being tested, so each is checked to be idle when its turn
/// comes.
fn test_all<'a>(admin: &str, status: &'a NodeStatus) -> Result<Vec<Tested<'a>>, Box<dyn Error>> {
    let (mut all, mut has_tested_any) = (Vec::new(), false);
    for row in &status.gpus {
        let untested = |passed, seen: &str| {
            vec![Check {
                check: "is idle and answers".to_owned(),
                passed,
                seen: seen.to_owned(),
            }]
        };
        let idle = idle_gpus(status)?
            .into_iter()
            .find(|(_, idle)| *idle == row);
        has_tested_any |= idle.is_some() || row.error.is_some();
        let checks = match (idle, &row.error) {
            (_, Some(error)) => untested(Some(false), error),
            (Some((gpu, _)), None) => exercise(admin, &gpu, row.mode)?,
            (None, None) => untested(None, "it is in use, has MIG, or is not Slurm's"),
        };
        all.push(Tested { gpu: row, checks });
    }
    if has_tested_any {
        Ok(all)
    } else {
        Err(NONE_IDLE.into())
    }
}

pub fn run(selftest: &Selftest) -> CommandResult {
    let admin = admin_name()?;
    let status = client::status()?;
    if let Some(error) = status.error {
        return Err(error.into());
    }
    let holdings = Ledger::load(Path::new(RUN_DIR))?.holdings;
    if holdings.iter().any(|holding| holding.owner.job().is_none()) {
        return Err(
            "another selftest has not finished; wait for it, or run `gpu-mode reconcile`".into(),
        );
    }
    let tested = if selftest.all {
        test_all(&admin, &status)?
    } else if selftest.mps {
        let idle = idle_gpus(&status)?;
        let (_, first) = idle.first().ok_or(NONE_IDLE)?;
        vec![Tested {
            gpu: first,
            checks: mps::exercise(&admin, &idle)?,
        }]
    } else {
        vec![test_one(&admin, &status, selftest.gpu.as_deref())?]
    };
    let passed = tested.iter().all(Tested::has_passed);

    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let (kernel, arch) = (kernel.trim(), std::env::consts::ARCH);
    if selftest.output.json {
        let mut report =
            json!({"passed": passed, "version": status.version, "kernel": kernel, "arch": arch});
        report["driver"] = json!(status.driver);
        match &tested[..] {
            [one] if !selftest.all => {
                report["gpu"] = json!(one.gpu);
                report["checks"] = json!(one.checks);
            }
            all => report["gpus"] = json!(all),
        }
        print_json(&report)?;
        return Ok(passed);
    }
    let driver = or_dash(status.driver.as_ref());
    say(&format!(
        "gpu-mode {}, Linux {kernel} {arch}, NVIDIA driver {driver}",
        status.version
    ))?;
    tested.iter().try_for_each(Tested::print)?;
    Ok(passed)
}
