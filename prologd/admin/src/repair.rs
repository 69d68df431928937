//! `gpu-mode restore` and `gpu-mode reconcile`. They ask the controller, which the daemon cannot.

use std::io;
use std::path::Path;

use gpu_mode_common::RUN_DIR;
use gpu_mode_common::jobs::Jobs;

use crate::audit::Printer;
use crate::{Outcome, Output, admin_name, say, warn};
use gpu_mode_shared::allocation::Allocation;
use gpu_mode_shared::audit::{self, Record};
use gpu_mode_shared::client::Control;
use gpu_mode_shared::ledger::{Ledger, Phase, RunId};
use gpu_mode_shared::problem::Cause;
use gpu_mode_shared::protocol::{Reconcile, Request};
use gpu_mode_slurm::capture;
use gpu_mode_slurm::controller::Controller;
use gpu_mode_slurm::job_gres::JobGres;
use gpu_mode_slurm::node::Node;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub struct Restore {
    /// The job whose GPUs go back
    #[arg(long, value_name = "ID", group = "which")]
    job: Option<u32>,
    /// Every job in the ledger
    #[arg(long, group = "which")]
    all: bool,
    /// Even if the job still runs, or the controller cannot say
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    output: Output,
}

fn stored_node() -> io::Result<Node> {
    Node::stored().ok_or_else(|| {
        io::Error::other("slurmd has not started with the plugin; run `gpu-mode doctor`")
    })
}

/// Finishes the capture of a `slurmd -F` before its first job, so that no later edit of Slurm's files is in the way.
fn complete_capture() {
    let Some(stored) = Node::stored().filter(|node| node.known_name().is_none()) else {
        return;
    };
    if let Err(problem) = capture::for_admin(&stored) {
        warn(&problem.text);
    }
}

/// The jobs that the controller has on this node.
pub fn jobs_here() -> io::Result<Vec<u32>> {
    let node = capture::completed(&stored_node()?).map_err(io::Error::other)?;
    Controller::of(&node)?.jobs_on(&node.name)
}

/// The whole GPUs that no job has, even in part.
pub fn idle_here() -> io::Result<Allocation> {
    let node = capture::for_admin(&stored_node()?).map_err(io::Error::other)?;
    let controller = Controller::of(&node)?;
    // A node's GresUsed would be one call, but for GPUs with no type it gives a count and no positions.
    let jobs = controller.jobs_on(&node.name)?;
    if node.no_consume && !jobs.is_empty() {
        return Ok(Allocation::default());
    }
    let mut taken = Vec::new();
    for job_id in jobs {
        taken.extend(
            match Jobs::default()
                .read(job_id)
                .filter(|verdict| verdict.exact || node.is_ordinary())
            {
                Some(verdict) => {
                    node.allocation_of(&verdict)
                        .map_err(io::Error::other)?
                        .positions
                }
                None => match controller.job_gres(job_id, &node.name) {
                    Ok(JobGres {
                        gpus, part: None, ..
                    }) => gpus,
                    // The job has a share, is just starting or ending, or its text hides its GPUs. It may be on any.
                    _ => return Ok(Allocation::default()),
                },
            },
        );
    }
    let mut positions = node.layout.whole_positions();
    positions.retain(|position| !taken.contains(position));
    Ok(Allocation {
        layout: node.layout,
        positions,
        ..Allocation::default()
    })
}

fn report(records: &[Record], output: Output, or_else: &str) -> Outcome {
    let mut printer = Printer::new(output);
    records
        .iter()
        .try_for_each(|record| printer.print(record, &record.to_json()))?;
    if !printer.finish()? && !output.json {
        say(or_else)?;
    }
    Ok(records
        .iter()
        .all(|record| record.result == audit::Outcome::Ok))
}

pub fn restore(restore: &Restore) -> Outcome {
    let admin = admin_name()?;
    let mut holdings = Ledger::load(Path::new(RUN_DIR))?.holdings;
    holdings.retain(|holding| restore.all || restore.job == Some(holding.job.id.job_id));
    holdings.sort_by_key(|holding| (holding.job.id.job_id, holding.phase != Phase::Held));
    holdings.dedup_by_key(|holding| holding.job.id.job_id);
    let running = if restore.force || holdings.is_empty() {
        Ok(Vec::new())
    } else {
        jobs_here()
    };

    let (mut records, mut all_done) = (Vec::new(), true);
    for holding in holdings {
        let job_id = holding.job.id.job_id;
        let is_over =
            holding.phase == Phase::Stuck || Jobs::default().is_over(job_id, holding.job.id.run);
        match &running {
            Ok(running) if !is_over && running.contains(&job_id) => {
                warn(&format!(
                    "job {job_id} is still running; cancel it, or add --force to change its GPUs under it"
                ));
            }
            Err(error) if !is_over => warn(&format!(
                "job {job_id} may still be running ({error}); add --force if not"
            )),
            _ => {
                records.extend(Control::open()?.have_done(&Request::Restore {
                    job_id,
                    admin: Some(admin.clone()),
                })?);
                continue;
            }
        }
        all_done = false;
    }
    Ok(report(&records, restore.output, "nothing was restored")? && all_done)
}

pub fn reconcile(output: Output) -> Outcome {
    let admin = admin_name()?;
    complete_capture();
    // Listed before the controller is asked, so that a job that starts meanwhile cannot be taken for one that is over.
    let mut over: Vec<RunId> = Jobs::default().live().iter().map(RunId::of).collect();
    over.extend(
        Ledger::load(Path::new(RUN_DIR))?
            .holdings
            .iter()
            .map(|holding| holding.job.id),
    );
    over.retain(|id| !id.is_admin());
    let has_baseline = Control::open()?.greeting()?.has_baseline;

    let mut reached = true;
    let mut unreached = |what: &str, error: io::Error| {
        warn(&format!(
            "{what}, since the controller cannot be asked: {error}"
        ));
        reached = false;
    };
    if !over.is_empty() {
        match jobs_here() {
            Ok(running) => over.retain(|id| !running.contains(&id.job_id)),
            Err(error) => {
                over.clear();
                unreached("no job is taken to be over", error);
            }
        }
    }
    let idle = if has_baseline {
        idle_here()
    } else {
        Ok(Allocation::default())
    };
    let mut idle = idle
        .map_err(|error| unreached("no GPU is taken to be idle", error))
        .unwrap_or_default();
    idle.positions
        .retain(|position| !idle.layout.shareable.contains(position));

    let records =
        Control::open()?.have_done(&Request::Reconcile(Reconcile { admin, over, idle }))?;
    // A failed restore always drains, and these had no epilog to fail.
    if let Some(failed) = records
        .iter()
        .find(|record| record.cause == Some(Cause::RestoreFailed))
    {
        let reason = failed.reason.as_deref().unwrap_or_default();
        if let Err(error) =
            stored_node().and_then(|node| Controller::of(&node)?.drain(&node.name, reason))
        {
            warn(&format!("cannot drain this node: {error}"));
        }
    }
    Ok(report(&records, output, "nothing to do")? && reached)
}
