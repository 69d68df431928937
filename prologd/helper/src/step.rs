//! `gpu-mode step`: the task hook runs this when the verdict does not settle whether a task may start.
//!
//! It runs inside the job, where the user can stop or starve it, so nothing here ever drains a node.

use gpu_mode_common::jobs::Jobs;
use gpu_mode_common::verdict::{Outcome, Verdict, new_run};
use nix::unistd::{Uid, User};

use crate::grant::{self, Attempt};
use crate::{Ending, aftermath};
use gpu_mode_common::mode::Mode;
use gpu_mode_shared::policy::{Grant, Source};
use gpu_mode_shared::problem::{Cause, Problem};
use gpu_mode_shared::util::short_hostname;
use gpu_mode_slurm::node::Node;

/// The ids are Slurm's. The modes come from the task's environment, and so from the user; empty is none.
#[derive(clap::Args)]
pub struct Step {
    job_id: u32,
    step_id: u32,
    uid: u32,
    job_mode: String,
    step_mode: String,
}

/// Refuses a job whose prolog did not run, or did not finish.
fn refuse_job(step: &Step, unfinished: Option<Verdict>) -> Ending {
    let node = Node::stored();
    let problem = Cause::PrologSkipped.says(match (&unfinished, &node) {
        (Some(_), _) => "the prolog was cut short before this job had its mode; submit it again",
        (None, Some(node)) if node.run_in_job => {
            "PrologFlags=RunInJob skips gpu-mode's prolog; an admin must add its Prolog= and Epilog= lines"
        }
        (None, _) => "gpu-mode's prolog did not run for this job; an admin must run `gpu-mode doctor` on this node",
    });
    let job_mode = step.job_mode.parse().ok();
    let mut verdict = unfinished.unwrap_or_else(|| Verdict {
        job_id: step.job_id,
        run: new_run(),
        uid: step.uid,
        user: User::from_uid(Uid::from_raw(step.uid))
            .ok()
            .flatten()
            .map(|user| user.name)
            .unwrap_or_default(),
        slurm_conf: node
            .as_ref()
            .map(|node| node.slurm_conf.to_string_lossy().into_owned())
            .unwrap_or_default(),
        node: node
            .as_ref()
            .and_then(Node::known_name)
            .map_or_else(short_hostname, str::to_owned),
        named: job_mode,
        ..Verdict::default()
    });
    // If only a step asked, the job's other steps go on.
    let is_jobs = verdict.named.is_some();
    verdict.outcome = Outcome::Refused(problem.text.clone());
    let stored = if is_jobs {
        Jobs::default().write(&verdict)
    } else {
        Jobs::default().prepare()
    };
    let has_verdict = stored.is_ok();
    // What keeps a verdict from being written now is most likely why the prolog left none.
    let problem = stored.map_or_else(Problem::from, |()| problem);
    grant::put_on_record(
        &verdict,
        verdict.named.map(|mode| Grant {
            mode,
            source: Source::Option,
        }),
        &problem,
    );
    if is_jobs {
        aftermath::end_job_soon(&verdict, &problem, has_verdict);
    }
    Ending::Trouble(problem)
}

fn give_mode(verdict: &mut Verdict, value: &str) -> Result<Mode, Problem> {
    let mode = value.parse::<Mode>();
    let asked = mode.clone().ok().map(|mode| Grant {
        mode,
        source: Source::Step,
    });
    let problem = match (mode, verdict.named) {
        (Err(bad), _) => Cause::BadValue.says(bad.to_string()),
        (Ok(mode), Some(has)) if has != mode => Problem::step_conflict(has, mode),
        (Ok(mode), _) => return Attempt { verdict, asked }.run().map(|()| mode),
    };
    grant::put_on_record(verdict, asked, &problem);
    Err(problem)
}

pub fn run(step: &Step) -> Ending {
    let jobs = Jobs::default();
    let mut verdict = match jobs.read(step.job_id) {
        Some(verdict) if verdict.outcome != Outcome::Pending || verdict.named.is_none() => verdict,
        unfinished => return refuse_job(step, unfinished),
    };
    let told = std::mem::take(&mut verdict.notices);
    match give_mode(&mut verdict, &step.step_mode) {
        Ok(mode) => {
            (verdict.named, verdict.outcome) = (Some(mode), Outcome::Run);
            // The prolog's notices were about another mode, or none. One that still holds is not shown twice.
            if !jobs.first_to_tell(step.job_id) {
                verdict.notices.retain(|notice| !told.contains(notice));
            }
            jobs.retell(step.job_id);
        }
        Err(problem) => {
            // After these, it is not known whether a default is still in force.
            if problem.cause.is_node_fault(true) || problem.cause == Cause::Internal {
                (verdict.in_force, verdict.device_check) = (None, None);
            }
            (verdict.notices, verdict.refused_step) = (told, Some((step.step_id, problem.text)));
        }
    }
    jobs.write(&verdict)
        .map_or_else(|error| Ending::Trouble(error.into()), |()| Ending::Done)
}
