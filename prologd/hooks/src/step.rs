//! `gpu-mode step`: the task hook runs this when the verdict does not settle whether a task may
//! start.
//!
//! It runs inside the job, where the user can stop or starve it. It only changes the verdict: the
//! task hook tells the user, and then has Slurm told whatever is owed.

use std::time::Duration;

use gpu_mode_core::node::node_name;
use gpu_mode_core::policy::{Grant, Source};
use gpu_mode_core::problem::Problem;
use gpu_mode_job::cause::Cause;
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::stopping::BATCH_STEP_ID;
use gpu_mode_job::verdict::{Facts, Known, Verdict, new_run};

use crate::due;
use crate::exit::Exit;
use crate::give_mode::{self, Denial, ModeRequest};
use crate::late_refusal;
use crate::surroundings::Surroundings;

/// `srun` returns when its tasks have ended, which is a moment before slurmstepd is done with them.
const STAGE_GRACE: Duration = Duration::from_secs(3);
const STAGE_RETRY: Duration = Duration::from_millis(10);

/// The ids are Slurm's. The modes come from the task's environment, and so from the user; empty is
/// none.
#[derive(clap::Args)]
pub struct Step {
    job_id: u32,
    step_id: u32,
    uid: u32,
    job_mode: String,
    step_mode: String,
}

pub fn run(on: &dyn Surroundings, step: &Step) -> Exit {
    let Some(verdict) = on.jobs().read(step.job_id) else {
        return without_verdict(on, step);
    };
    let verdict = late_refusal::excuse_if_due_nothing(on, verdict);
    if verdict.awaits_mode() {
        let problem = match verdict.gpus().known {
            Known::NotAtAll => prolog_skipped(on),
            Known::FromProlog | Known::Exactly => late_refusal::prolog_cut_short(),
        };
        late_refusal::refuse_for_task(on, &verdict, step.step_id, &problem);
        return Exit::Tell(problem.to_string());
    }
    if step.step_mode.is_empty() {
        return Exit::Done;
    }
    let mode = match step.step_mode.parse::<JobMode>() {
        Ok(mode) => mode,
        Err(junk) => {
            return refuse_step(
                on,
                &verdict,
                step.step_id,
                None,
                &Problem::new(Cause::BadValue, junk.to_string()).into(),
            );
        }
    };
    let asked = Some(Grant {
        mode,
        source: Source::Step,
    });
    let has_mps = verdict.status().in_force == Some(JobMode::Mps);
    let result = match verdict.status().named {
        // MPS holds for the whole job, even as a default. A request that got no answer would leave
        // later tasks without it.
        _ if has_mps && mode != JobMode::Mps => {
            Err(Problem::step_conflict(JobMode::Mps, mode).into())
        }
        Some(has) if has != mode => match end_stage(on, &verdict, has, mode) {
            Ok(ended) => ModeRequest::new(on, ended, asked).run(),
            Err(problem) => Err(problem.into()),
        },
        _ if verdict.gpus().known == Known::NotAtAll => Err(prolog_skipped(on).into()),
        _ => ModeRequest::new(on, verdict.clone(), asked).run(),
    };
    match result {
        Ok(()) => Exit::Done,
        Err(denial) => refuse_step(on, &verdict, step.step_id, asked, &denial),
    }
}

/// Frees the job of the mode that earlier steps have named, once they have all ended here.
fn end_stage(
    on: &dyn Surroundings,
    verdict: &Verdict,
    has: JobMode,
    asked: JobMode,
) -> Result<Verdict, Problem> {
    if !verdict.status().is_stage {
        return Err(Problem::step_conflict(has, asked));
    }
    let (jobs, job) = (on.jobs(), verdict.facts());
    let deadline = on.now() + STAGE_GRACE;
    loop {
        let closed = jobs.close_stage(job.job_id, has);
        if closed.is_some() {
            let (ended, ()) = jobs.change(job.job_id, job.run, Verdict::end_stage)?;
            return Ok(ended);
        }
        if on.now() >= deadline {
            return Err(Problem::stage_not_over(has, asked));
        }
        on.sleep(STAGE_RETRY);
    }
}

fn prolog_skipped(on: &dyn Surroundings) -> Problem {
    let runs_in_job = on.stored_node().is_some_and(|node| node.run_in_job);
    if runs_in_job {
        return Problem::new(
            Cause::PrologSkipped,
            "PrologFlags=RunInJob skips gpu-mode's prolog",
        )
        .advise("an admin must add its Prolog= and Epilog= lines");
    }
    Problem::new(
        Cause::PrologSkipped,
        "gpu-mode's prolog did not run for this job",
    )
    .advise("an admin must run `gpu-mode doctor` on this node")
}

/// Refuses the job, or only this step if it alone has named a mode. A verdict is stored so that the
/// other tasks find that out.
fn without_verdict(on: &dyn Surroundings, step: &Step) -> Exit {
    let is_script = step.step_id == BATCH_STEP_ID;
    let may_have_default = due::site_has_default(on) && !on.present_gpus().is_empty();
    if is_script && step.job_mode.is_empty() && !may_have_default {
        return Exit::Done;
    }
    let slurm_conf = on
        .stored_node()
        .map(|node| node.slurm_conf)
        .unwrap_or_default();
    let facts = Facts {
        job_id: step.job_id,
        run: new_run(),
        uid: step.uid,
        user: on.user_name(step.uid),
        slurm_conf: slurm_conf.to_string_lossy().into_owned(),
        node: node_name(on.run_dir()),
        ..Facts::default()
    };
    let mut verdict = Verdict::without_prolog(facts, step.job_mode.parse().ok());
    // The verdict may have been taken away, and a mark left in its place.
    if on.jobs().is_marked(step.job_id) {
        verdict.inherit_holding();
    }
    // What keeps a verdict from being written now is most likely why the prolog left none.
    let problem = match on.jobs().create(&verdict) {
        Ok(()) => prolog_skipped(on),
        Err(error) => error.into(),
    };
    if !is_script && verdict.status().named.is_none() {
        return refuse_step(on, &verdict, step.step_id, None, &problem.into());
    }
    late_refusal::refuse_for_task(on, &verdict, step.step_id, &problem);
    Exit::Tell(problem.to_string())
}

/// `before` is the verdict as it was before the step's request.
fn refuse_step(
    on: &dyn Surroundings,
    before: &Verdict,
    step_id: u32,
    asked: Option<Grant>,
    denial: &Denial,
) -> Exit {
    let problem = denial.problem();
    if let Denial::Helpers(_) = denial {
        give_mode::put_on_record(on, before, asked, problem);
    }
    on.jobs().change_or_assume(before, &|verdict| {
        if let Denial::Daemons {
            request,
            gpus_are_unchanged: true,
            ..
        } = denial
        {
            verdict.keep_mode(*request, before);
        }
        verdict.refuse_step(step_id, &problem.to_string());
    });
    Exit::Tell(problem.to_string())
}
