//! The decisions: what a request comes to, and what will then be held. These are pure functions.

use std::collections::BTreeSet;

use gpu_mode_core::allocation::Part;
use gpu_mode_core::cause::Cause;
use gpu_mode_core::gpu::Uuid;
use gpu_mode_core::ledger::{HeldGpu, Holding, Ledger};
use gpu_mode_core::owner::Owner;
use gpu_mode_core::policy::{Decision, Fact, Grant, Policy, Source};
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::Apply;
use gpu_mode_core::util::join;
use gpu_mode_job::mode::{ComputeMode, JobMode};

use crate::nvml::Reading;

/// What the daemon knows of a job without asking the driver.
#[derive(Clone, Copy, Debug, Default)]
pub struct Situation {
    /// What the ledger says that this run has.
    pub has: Option<Grant>,
    /// What its verdict says. After a failed step, the ledger only says what should be.
    pub in_force: Option<JobMode>,
    /// The mode that its verdict says the job or a step has named.
    pub named: Option<JobMode>,
    /// One of its GPUs is still in the ledger under an earlier owner.
    pub has_leftovers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    /// The job has no mode, and its GPUs are as they should be.
    Nothing,
    /// The job has no mode, and must not get an earlier job's.
    ReclaimOnly,
    /// A step names the default that is in force, which only makes it the job's own. That takes no
    /// NVML session.
    AdoptDefault(Grant),
    Set(Grant),
}

impl Plan {
    pub fn grant(&self) -> Option<Grant> {
        match self {
            Plan::Nothing | Plan::ReclaimOnly => None,
            Plan::AdoptDefault(grant) | Plan::Set(grant) => Some(*grant),
        }
    }
}

fn rule_unknown(facts: &BTreeSet<Fact>, request: &Apply) -> Problem {
    let facts = join(facts.iter().map(|fact| fact.in_words()), " and ");
    let why = request
        .failure
        .as_ref()
        .map(|why| format!(" ({why})"))
        .unwrap_or_default();
    Problem::new(
        Cause::RuleUnknown,
        format!("the site's rules depend on this job's {facts}, which could not be learned{why}"),
    )
    .advise("try again, or tell your admin")
}

/// Fails unless a job that the rules allow `mps` can have it.
fn check_mps(request: &Apply, grant: Grant) -> Result<(), Problem> {
    if grant.source == Source::Step {
        return Err(Problem::new(
            Cause::StepConflict,
            "mps lasts for a whole job, so a step cannot be the first to ask for it",
        )
        .advise("give --gpu-mode=mps to sbatch or salloc"));
    }
    if let Some(part) = request.allocation.part {
        let cause = if part == Part::Mig {
            Cause::Mig
        } else {
            Cause::SharedGpu
        };
        return Err(
            Problem::new(cause, "mps needs whole GPUs, and this job has part of one")
                .advise("drop --gpu-mode or ask for a whole GPU"),
        );
    }
    let not_looked = || {
        Problem::new(Cause::Mps, "the helper has not checked this node for mps").advise("try again")
    };
    request.mps.clone().unwrap_or_else(|| Err(not_looked()))
}

/// The mode that the job is to have, if any.
fn grant_for(
    policy: &Policy,
    request: &Apply,
    situation: Situation,
) -> Result<Option<Grant>, Problem> {
    // A step's mode binds later steps only for as long as the verdict names it. An MPS daemon stays
    // for the whole job, even if it is only a default.
    let is_binding = |has: Grant| match has.source {
        _ if has.mode == JobMode::Mps => true,
        Source::Step => situation.named.is_some(),
        source => source.is_named(),
    };
    match (situation.has, request.asked) {
        (Some(has), Some(asked)) if is_binding(has) && has.mode != asked.mode => {
            Err(Problem::step_conflict(has.mode, asked.mode))
        }
        (Some(has), asked) if is_binding(has) || asked.is_none() => Ok(Some(has)),
        _ => match request.decision(policy) {
            Decision::Give(Some(grant)) if grant.mode == JobMode::Mps => {
                check_mps(request, grant).map(|()| Some(grant))
            }
            Decision::Give(grant) => Ok(grant),
            Decision::Refuse(problem) => Err(problem),
            Decision::DependsOn(facts) => Err(rule_unknown(&facts, request)),
        },
    }
}

pub fn for_request(
    policy: &Policy,
    request: &Apply,
    situation: Situation,
) -> Result<Plan, Problem> {
    let Some(grant) = grant_for(policy, request, situation)? else {
        return Ok(if situation.has_leftovers {
            Plan::ReclaimOnly
        } else {
            Plan::Nothing
        });
    };
    let has_it_by_default = situation
        .has
        .is_some_and(|has| has.mode == grant.mode && has != grant);
    if has_it_by_default && situation.in_force == Some(grant.mode) {
        return Ok(Plan::AdoptDefault(grant));
    }
    Ok(Plan::Set(grant))
}

/// Whether the driver shows that a default does not apply after all.
pub fn skips_default(grant: Grant, readings: &[Reading]) -> bool {
    !grant.source.is_named() && readings.iter().any(|reading| reading.mig)
}

/// A mode that is to be set, once the policy has allowed it.
#[derive(Clone)]
pub struct SetRequest {
    pub owner: Owner,
    pub grant: Grant,
    pub part: Option<Part>,
    /// Slurm may have put shards or `gres/mps` jobs on these GPUs too.
    pub shareable: Vec<Uuid>,
    pub baseline: Option<ComputeMode>,
}

impl SetRequest {
    /// For GPUs that go back to what is found, or to what the ledger already says.
    pub fn whole_gpus(owner: Owner, grant: Grant) -> SetRequest {
        SetRequest {
            owner,
            grant,
            part: None,
            shareable: Vec::new(),
            baseline: None,
        }
    }
}

/// Fails unless this GPU may have the mode.
fn check(ledger: &Ledger, wanted: &SetRequest, reading: &Reading) -> Result<(), Problem> {
    let (gpu, mode, id) = (&reading.gpu, wanted.grant.mode, wanted.owner.id());
    let ask_for_whole = "drop --gpu-mode or ask for a whole GPU";
    let mut others = ledger.on(&gpu.uuid).filter(|other| other.owner.id() != id);
    let changes = reading.mode != mode.compute_mode();

    if changes && (reading.mig || wanted.part == Some(Part::Mig)) {
        let what_happened = format!("{gpu} is split with MIG and has no compute mode to set");
        return Err(Problem::new(Cause::Mig, what_happened).advise(ask_for_whole));
    }
    if let Some(part) = wanted.part {
        let will_change_it = |other: &Holding| {
            other
                .gpu(&gpu.uuid)
                .is_some_and(|held| held.restore_to != mode.compute_mode())
        };
        if changes || others.any(will_change_it) {
            let kind = if part == Part::Mps {
                "gres/mps"
            } else {
                "shards"
            };
            let what_happened = format!("{gpu} is shared as {kind} and cannot be made {mode}");
            return Err(Problem::new(Cause::SharedGpu, what_happened).advise(ask_for_whole));
        }
        return Ok(());
    }
    let is_first_change = changes && ledger.get(id).is_none();
    let has_processes = reading
        .processes
        .as_ref()
        .is_some_and(|all| !all.is_empty());
    let is_shared_now = is_first_change && has_processes && wanted.shareable.contains(&gpu.uuid);
    if is_shared_now || others.any(|other| !other.is_share || changes) {
        return Err(Problem::new(
            Cause::SharedGpu,
            format!("{gpu} is also in use by another job"),
        )
        .advise("try again later"));
    }
    Ok(())
}

/// Fails unless an owner that has GPUs already may ask for these.
fn check_earlier(earlier: &Holding, readings: &[Reading]) -> Result<(), Problem> {
    if !earlier.is_held() {
        return Err(Problem::overtaken());
    }
    let are_the_same = earlier.gpus.len() == readings.len()
        && readings
            .iter()
            .all(|now| earlier.gpu(&now.gpu.uuid).is_some());
    if !are_the_same {
        return Err(Problem::new(
            Cause::Uncertain,
            "this job's GPUs are not those that it started with",
        )
        .advise("submit it again"));
    }
    Ok(())
}

fn first_hold(wanted: &SetRequest, reading: &Reading) -> HeldGpu {
    let is_shared =
        wanted.part.is_some() || reading.mig || wanted.shareable.contains(&reading.gpu.uuid);
    let restore_to = match wanted.baseline {
        Some(baseline) if !is_shared => baseline,
        _ => reading.mode,
    };
    HeldGpu {
        id: reading.gpu.clone(),
        found: reading.mode,
        restore_to,
    }
}

/// What to write in the ledger before any mode is set.
pub fn holding(
    ledger: &Ledger,
    wanted: &SetRequest,
    readings: &[Reading],
) -> Result<Holding, Problem> {
    let earlier = ledger.get(wanted.owner.id());
    if let Some(earlier) = earlier {
        check_earlier(earlier, readings)?;
    }
    let mut gpus = Vec::new();
    for reading in readings {
        check(ledger, wanted, reading)?;
        let held = earlier.and_then(|earlier| earlier.gpu(&reading.gpu.uuid));
        gpus.push(held.cloned().unwrap_or_else(|| first_hold(wanted, reading)));
    }
    Ok(Holding::applying(
        wanted.owner.clone(),
        wanted.grant,
        earlier.map(Holding::grant),
        wanted.part,
        gpus,
    ))
}

#[cfg(test)]
mod tests {
    use gpu_mode_core::allocation::Allocation;
    use gpu_mode_core::examples::inventory;
    use gpu_mode_core::owner::{Job, RunId};
    use gpu_mode_job::mode::JobMode::{Exclusive, P2p};

    use super::*;

    fn run(job_id: u32) -> RunId {
        RunId { job_id, run: 1 }
    }

    fn wanted(job_id: u32, mode: JobMode, part: Option<Part>) -> SetRequest {
        let owner = Owner::Job(Job {
            id: run(job_id),
            ..Job::default()
        });
        SetRequest {
            part,
            ..SetRequest::whole_gpus(
                owner,
                Grant {
                    mode,
                    source: Source::Option,
                },
            )
        }
    }

    fn gpu(mode: JobMode) -> [Reading; 1] {
        let gpu = inventory(&[0]).0.remove(0).unwrap().id;
        [Reading {
            gpu,
            mode: mode.compute_mode(),
            mig: false,
            persistent: true,
            processes: None,
            no_peer_path: Vec::new(),
        }]
    }

    fn ledger_with(wanted: &SetRequest, readings: &[Reading]) -> Ledger {
        let mut ledger = Ledger::default();
        let mut held = holding(&ledger, wanted, readings).unwrap();
        held.finish_apply();
        ledger.put(held);
        ledger
    }

    #[test]
    fn a_request_comes_to_one_of_four_plans_or_a_refusal() {
        let step = |mode| Grant {
            mode,
            source: Source::Step,
        };
        let default = Grant {
            mode: Exclusive,
            source: Source::Baseline,
        };
        let has = |grant: Grant, in_force| Situation {
            has: Some(grant),
            in_force,
            named: grant.source.is_named().then_some(grant.mode),
            has_leftovers: false,
        };
        let fresh = Situation::default();
        let leftovers = Situation {
            has_leftovers: true,
            ..fresh
        };
        for (baseline, situation, asked, expected) in [
            (None, fresh, None, Ok(Plan::Nothing)),
            (None, leftovers, None, Ok(Plan::ReclaimOnly)),
            (Some(Exclusive), leftovers, None, Ok(Plan::Set(default))),
            (None, fresh, Some(step(P2p)), Ok(Plan::Set(step(P2p)))),
            (
                None,
                fresh,
                Some(step(JobMode::Prohibited)),
                Err(Cause::Policy),
            ),
            (
                None,
                has(default, Some(Exclusive)),
                None,
                Ok(Plan::Set(default)),
            ),
            (
                None,
                has(default, None),
                Some(step(P2p)),
                Ok(Plan::Set(step(P2p))),
            ),
            (
                None,
                has(default, Some(Exclusive)),
                Some(step(Exclusive)),
                Ok(Plan::AdoptDefault(step(Exclusive))),
            ),
            (
                None,
                has(default, None),
                Some(step(Exclusive)),
                Ok(Plan::Set(step(Exclusive))),
            ),
            (
                None,
                has(step(P2p), Some(P2p)),
                Some(step(Exclusive)),
                Err(Cause::StepConflict),
            ),
            (
                None,
                Situation {
                    named: None,
                    ..has(step(P2p), None)
                },
                Some(step(Exclusive)),
                Ok(Plan::Set(step(Exclusive))),
            ),
        ] {
            let policy = Policy {
                baseline,
                rules: Vec::new(),
            };
            let request = Apply {
                job: Job::default(),
                asked,
                allocation: Allocation::default(),
                request: 0,
                facts: Default::default(),
                failure: None,
                mps: None,
            };
            let plan = for_request(&policy, &request, situation).map_err(|problem| problem.cause);
            assert_eq!(plan, expected, "{situation:?} {asked:?}");
        }
    }

    #[test]
    fn two_jobs_want_one_gpu() {
        let (whole, shard) = (None, Some(Part::Shard));
        // The GPU starts exclusive. The first job gets its mode; then the second asks.
        for (first, second, displaced, granted) in [
            ((P2p, whole), (Exclusive, whole), true, false),
            ((P2p, whole), (P2p, shard), false, false),
            ((Exclusive, whole), (Exclusive, shard), false, true),
            ((Exclusive, shard), (Exclusive, shard), false, true),
            ((Exclusive, shard), (P2p, shard), false, false),
            ((Exclusive, shard), (Exclusive, whole), false, true),
            ((Exclusive, shard), (P2p, whole), false, false),
        ] {
            let ledger = ledger_with(&wanted(1, first.0, first.1), &gpu(Exclusive));
            assert_eq!(
                ledger.holdings[0].is_displaced_by(run(2), second.1),
                displaced,
                "{first:?} {second:?}"
            );
            let planned = holding(&ledger, &wanted(2, second.0, second.1), &gpu(first.0));
            assert_eq!(planned.is_ok(), granted, "{first:?} {second:?}");
        }
    }

    #[test]
    fn a_second_request_keeps_what_the_first_found() {
        let ledger = ledger_with(&wanted(1, P2p, None), &gpu(Exclusive));
        let again = SetRequest {
            baseline: Some(ComputeMode::Default),
            ..wanted(1, P2p, None)
        };
        let held = &holding(&ledger, &again, &gpu(P2p)).unwrap().gpus[0];
        assert_eq!(
            [held.found, held.restore_to],
            [ComputeMode::ExclusiveProcess; 2]
        );
    }

    #[test]
    fn a_baseline_is_where_only_whole_gpus_go() {
        for (part, mig, expected) in [
            (None, false, Exclusive),
            (Some(Part::Mps), false, P2p),
            (None, true, P2p),
        ] {
            let readings = gpu(P2p).map(|reading| Reading { mig, ..reading });
            let wanted = SetRequest {
                baseline: Some(ComputeMode::ExclusiveProcess),
                ..wanted(1, P2p, part)
            };
            assert_eq!(
                ledger_with(&wanted, &readings).holdings[0].gpus[0].restore_to,
                expected.compute_mode()
            );
        }
    }
}
