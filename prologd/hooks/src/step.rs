//! `step`: slurmstepd runs this when the verdict alone does not let a step start. [`admit`] has the
//! checks in their order. Nothing here drains a node.

use std::fs::File;
use std::io::ErrorKind;
use std::time::Duration;

use gpu_mode_core::allocation::uncertain;
use gpu_mode_core::cause::Cause;
use gpu_mode_core::consequence::Caller;
use gpu_mode_core::groups;
use gpu_mode_core::node::node_name;
use gpu_mode_core::policy::{Grant, Source};
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::Request;
use gpu_mode_job::device_check::unset_gpu_cause;
use gpu_mode_job::exit::Exit;
use gpu_mode_job::lock;
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::plugin_args::OnNodeFault;
use gpu_mode_job::step::Step;
use gpu_mode_job::text::message;
use gpu_mode_job::verdict::{Facts, Known, Verdict, new_run};

use crate::grant::{Denial, ModeRequest};
use crate::system::System;
use crate::{due, other_nodes, refusal, start_mps};

/// `srun` returns when its tasks have ended, which is a moment before slurmstepd is done with them.
const STAGE_GRACE: Duration = Duration::from_secs(3);
const MODE_LOCK_LIMIT: Duration = Duration::from_secs(30);
const LOCK_PAUSE: Duration = Duration::from_millis(5);

pub fn run(system: &dyn System, step: &Step) -> Exit {
    match system.jobs().read(step.job_id) {
        Some(verdict) => admit(system, step, verdict).unwrap_or_else(|exit| exit),
        None => without_verdict(system, step),
    }
}

/// An error is how the helper ends if the step may not start now.
fn admit(system: &dyn System, step: &Step, verdict: Verdict) -> Result<Exit, Exit> {
    let mut verdict = refusal::settle_without_prolog(system, verdict, caller(step));
    check_not_refused(system, step, &verdict)?;
    if step.has_unmet_mode(&verdict) {
        let _lock = mode_lock(system, step)
            .map_err(|problem| refuse_step(system, &verdict, None, problem.into()))?;
        verdict = read_again(system, step, &verdict)?;
        if let Some(value) = step.unmet_job_mode(&verdict) {
            verdict = give_mode(system, verdict, value, Lasting::WholeJob)?;
        }
        if let Some(value) = step.unmet_step_mode(&verdict) {
            check_stage_lock(system, step, &verdict, value)?;
            verdict = give_mode(system, verdict, value, Lasting::Stage)?;
        }
    }
    check_prolog_knew_gpus(system, step, &verdict)?;
    check_devices(system, step, &verdict)?;
    // This comes first, since a script that is let go takes the count of requeues off its job.
    let end = serve_mps(system, step, &verdict)?;
    if let Some(question) = step.question(&verdict) {
        other_nodes::check(system, step, &verdict, question)?;
        read_again(system, step, &verdict)?;
    }
    Ok(end)
}

fn serve_mps(system: &dyn System, step: &Step, verdict: &Verdict) -> Result<Exit, Exit> {
    if verdict.status().in_force != Some(JobMode::Mps) {
        return Ok(Exit::Done);
    }
    start_mps::serve(system, verdict)
        .map(Exit::Tell)
        .map_err(|problem| refuse_for_mps(system, step, verdict, problem))
}

/// A job whose script has not started yet can still move to another node.
fn refuse_for_mps(system: &dyn System, step: &Step, verdict: &Verdict, problem: Problem) -> Exit {
    if !step.is_script() {
        let grant = refusal::grant_of(system, verdict);
        return refuse_step(system, verdict, grant, problem.into());
    }
    let line = message(&verdict.facts().node, &problem.to_string());
    let refused = refuse_job(system, step, verdict, problem);
    let _ = refusal::tell_slurm(system, &refused, caller(step));
    Exit::StepRefused(line)
}

fn caller(step: &Step) -> Caller {
    if step.is_script() {
        Caller::BatchStep
    } else {
        Caller::Step
    }
}

/// Puts the refusal of just this step on record. The job goes on.
fn refuse_step(
    system: &dyn System,
    verdict: &Verdict,
    asked: Option<Grant>,
    denial: Denial,
) -> Exit {
    let problem = refusal::put_on_record(system, verdict.facts(), asked, &denial);
    Exit::StepRefused(message(&verdict.facts().node, &problem.to_string()))
}

fn refuse_job(system: &dyn System, step: &Step, verdict: &Verdict, problem: Problem) -> Verdict {
    refusal::refuse_job(
        system,
        verdict,
        &problem.into(),
        caller(step),
        OnNodeFault::default(),
    )
}

/// Whoever refused the job may not have reached the controller, so it is told again.
fn check_not_refused(system: &dyn System, step: &Step, verdict: &Verdict) -> Result<(), Exit> {
    let Some(refused) = verdict.status().refusal() else {
        return Ok(());
    };
    let _ = refusal::tell_slurm(system, verdict, caller(step));
    Err(Exit::StepRefused(message(
        &verdict.facts().node,
        &refused.text,
    )))
}

/// The job may have been refused, or have ended, while this step waited.
fn read_again(system: &dyn System, step: &Step, before: &Verdict) -> Result<Verdict, Exit> {
    let verdict = system.jobs().read_run(step.job_id, before.facts().run);
    let verdict =
        verdict.ok_or_else(|| refuse_step(system, before, None, Problem::overtaken().into()))?;
    check_not_refused(system, step, &verdict)?;
    Ok(verdict)
}

/// Refuses the job, or only this step if it alone has named a mode. A verdict is stored so that
/// later steps and `reconcile` find that out.
fn without_verdict(system: &dyn System, step: &Step) -> Exit {
    let has_holding = system
        .ledger()
        .is_ok_and(|ledger| ledger.has_job(step.job_id));
    let is_marked = system.jobs().is_marked(step.job_id);
    // Only a script is sure to be the start of its job, and so to be due the site's default.
    let may_have_default =
        step.is_script() && due::site_has_default(system) && !system.present_gpus().is_empty();
    let names_mode = step.job_mode.is_some() || (step.step_mode.is_some() && !step.is_script());
    if !has_holding && !names_mode && !may_have_default {
        return Exit::Done;
    }
    let slurm_conf = system
        .stored_node()
        .map(|node| node.slurm_conf)
        .unwrap_or_default();
    let facts = Facts {
        job_id: step.job_id,
        run: new_run(),
        uid: step.uid,
        user: groups::user_name(step.uid).unwrap_or_default(),
        slurm_conf: slurm_conf.to_string_lossy().into_owned(),
        node: node_name(system.run_dir()),
        ..Facts::default()
    };
    let named = step.job_mode.as_ref().and_then(|value| value.parse().ok());
    let mut verdict = Verdict::without_prolog(facts, named);
    if has_holding && !is_marked {
        // No verdict is stored, since the daemon would take that of a new run for the end of this one.
        let problem = Problem::new(
            Cause::Internal,
            "this node has lost its record of the job's mode",
        );
        return refuse_step(
            system,
            &verdict,
            None,
            problem.advise("submit it again").into(),
        );
    }
    // The verdict may have been taken away, and a mark left in its place.
    if is_marked {
        verdict.inherit_holding();
    }
    // What keeps a verdict from being written now is most likely why the prolog left none.
    let problem = match system.jobs().create(&verdict) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => error.into(),
        Ok(()) | Err(_) => refusal::prolog_skipped(system),
    };
    if !step.is_script() && named.is_none() {
        return refuse_step(system, &verdict, None, problem.into());
    }
    let refused = refuse_job(system, step, &verdict, problem);
    check_not_refused(system, step, &refused)
        .err()
        .unwrap_or(Exit::Done)
}

/// Steps that start side by side change the mode one at a time, or each request would overtake the
/// one before it.
fn mode_lock(system: &dyn System, step: &Step) -> Result<File, Problem> {
    let mut taken = Err(lock::BUSY.into());
    let has_answer = system.wait_until(MODE_LOCK_LIMIT, LOCK_PAUSE, &mut || {
        taken = system.jobs().mode_lock(step.job_id);
        !taken
            .as_ref()
            .is_err_and(|error| error.kind() == lock::BUSY)
    });
    if !has_answer {
        return Err(Problem::new(
            Cause::Internal,
            "another step of this job is still waiting for its mode",
        )
        .advise("try again"));
    }
    Ok(taken?)
}

/// Without its lock, another step could take the mode away under this one.
fn check_stage_lock(
    system: &dyn System,
    step: &Step,
    verdict: &Verdict,
    value: &str,
) -> Result<(), Exit> {
    if step.holds_stage_lock || value.parse::<JobMode>().is_err() {
        return Ok(());
    }
    let problem = Problem::new(
        Cause::Internal,
        "this step cannot be kept in its mode, since it has no lock on it",
    );
    Err(refuse_step(
        system,
        verdict,
        None,
        problem.advise("try again, or tell your admin").into(),
    ))
}

/// How long a mode that a step has brought stays binding.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Lasting {
    WholeJob,
    /// Until all steps that name it have ended on this node.
    Stage,
}

/// Returns the verdict with that mode.
fn give_mode(
    system: &dyn System,
    before: Verdict,
    value: &str,
    lasting: Lasting,
) -> Result<Verdict, Exit> {
    let mode = value
        .parse::<JobMode>()
        .map_err(|junk| refuse_step(system, &before, None, junk.into()))?;
    let asked = Some(Grant {
        mode,
        source: Source::Step,
    });
    let result = make_room_for(system, &before, mode)
        .map_err(Denial::from)
        .and_then(|verdict| {
            let is_stage = lasting == Lasting::Stage;
            let mut request = ModeRequest {
                system,
                verdict,
                asked,
                is_stage,
                allocation: None,
            };
            request.run().map(|()| request.verdict)
        });
    result.map_err(|denial| {
        system.jobs().change_or_assume(&before, &|verdict| {
            if let Denial::ByDaemon {
                gpus_are_unchanged: true,
                ..
            } = denial
            {
                verdict.keep_mode(&before);
            }
            verdict.overtake_requests();
        });
        refuse_step(system, &before, asked, denial)
    })
}

/// Fails unless the job can have this mode now. One that earlier steps have named ends here, if they
/// have all ended.
fn make_room_for(
    system: &dyn System,
    verdict: &Verdict,
    asked: JobMode,
) -> Result<Verdict, Problem> {
    let (jobs, job, status) = (system.jobs(), verdict.facts(), verdict.status());
    // MPS holds for the whole job, even as a default.
    if status.in_force == Some(JobMode::Mps) && asked != JobMode::Mps {
        return Err(Problem::step_conflict(JobMode::Mps, asked));
    }
    let has = match status.named {
        Some(has) if has != asked => has,
        _ if verdict.gpus().known == Known::NotAtAll => {
            return Err(refusal::prolog_skipped(system));
        }
        _ => return Ok(verdict.clone()),
    };
    if !status.is_stage {
        return Err(Problem::step_conflict(has, asked));
    }
    let mut closed = None;
    system.wait_until(STAGE_GRACE, LOCK_PAUSE, &mut || {
        closed = jobs.close_stage(job.job_id, has);
        closed.is_some()
    });
    let _closed = closed.ok_or_else(|| Problem::stage_not_over(has, asked))?;
    Ok(jobs.change(job.job_id, job.run, Verdict::end_stage)?.0)
}

/// If the prolog was told of no GPU, the controller does not know which they are either.
fn check_prolog_knew_gpus(system: &dyn System, step: &Step, verdict: &Verdict) -> Result<(), Exit> {
    let is_in_doubt = step.has_gpus_unknown_to_prolog(verdict)
        && system.stored_node().is_some_and(|node| node.has_nvidia())
        && (verdict.status().is_due_mode() || due::may_have_default(system, verdict, None));
    if !is_in_doubt {
        return Ok(());
    }
    let problem = uncertain(
        "Slurm told the prolog of none, as it can just after a restart of the controller",
    )
    .advise("submit it again");
    if verdict.status().is_stage {
        return Err(refuse_step(system, verdict, None, problem.into()));
    }
    check_not_refused(system, step, &refuse_job(system, step, verdict, problem))
}

/// If the step can open a GPU that was not set, those that were set are not known to be the job's.
/// So they go back at once.
fn check_devices(system: &dyn System, step: &Step, verdict: &Verdict) -> Result<(), Exit> {
    let Some(minor) = verdict.unset_gpu(|minor| system.access_to_gpu(minor)) else {
        return Ok(());
    };
    let problem = Problem::new(Cause::Uncertain, unset_gpu_cause(minor));
    let grant = refusal::grant_of(system, verdict);
    // If this fails, the epilog tries again.
    let release = || system.have_done(&Request::Release(verdict.facts().into()));
    if grant.is_some_and(|grant| grant.source == Source::Step) && !verdict.status().has_default {
        system
            .jobs()
            .change_or_assume(verdict, &Verdict::take_back_steps_mode);
        let exit = refuse_step(system, verdict, grant, problem.into());
        release();
        return Err(exit);
    }
    let refused = refuse_job(system, step, verdict, problem);
    release();
    check_not_refused(system, step, &refused)
}
