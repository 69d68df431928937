//! Whether a job may be due a change, for when the daemon cannot say. Such a job does not start.
//! Any other depends on nothing of ours.

use gpu_mode_core::allocation::Allocation;
use gpu_mode_core::gpu::Inventory;
use gpu_mode_core::ledger::Ledger;
use gpu_mode_core::policy::{Count, Decision, Fact, JobFacts};
use gpu_mode_job::verdict::{Known, Verdict};

use crate::find_gpus;
use crate::surroundings::Surroundings;

/// `found` are the job's GPUs, if the caller has found them.
pub fn may_be_due_change(
    on: &dyn Surroundings,
    verdict: &Verdict,
    found: Option<&Allocation>,
) -> bool {
    if verdict.status().is_due_mode() {
        return true;
    }
    if verdict.gpus().positions.is_empty() {
        return false;
    }
    let allocation = found.cloned().or_else(|| as_captured(on, verdict));
    let allocation = allocation.as_ref();
    let has_no_gpu = allocation.is_some_and(|it| it.minors().is_empty());
    !has_no_gpu
        && (may_have_default(on, verdict, allocation)
            || may_meet_leftovers(on, verdict, allocation))
}

/// The job's GPUs, on a node where the prolog's environment can be believed.
fn as_captured(on: &dyn Surroundings, verdict: &Verdict) -> Option<Allocation> {
    let node = on.stored_node()?;
    let gpus = find_gpus::as_told(&node, verdict);
    let is_sure = node.known_name().is_some() && !node.in_doubt && gpus.known == Known::Exactly;
    node.allocation_of(&gpus).ok().filter(|_| is_sure)
}

/// Whether any job may have a default. A configuration that cannot be read may give one.
pub fn site_has_default(on: &dyn Surroundings) -> bool {
    on.policy().is_none_or(|policy| policy.has_default())
}

/// By the configuration on disk, which is what the next daemon will load. With no `allocation`, the
/// answer is the same on all of the job's nodes.
pub fn may_have_default(
    on: &dyn Surroundings,
    verdict: &Verdict,
    allocation: Option<&Allocation>,
) -> bool {
    if allocation.is_some_and(|it| it.part.is_some()) {
        return false;
    }
    let Some(policy) = on.policy() else {
        return true;
    };
    let job = verdict.facts();
    let mut facts = JobFacts::default();
    facts.add_all(Fact::Partition, &[&job.partition]);
    facts.add_all(Fact::User, &[&job.user, &job.uid.to_string()]);
    facts.add_account(&job.account);
    facts.gpus = allocation.map_or(Count::at_least(1), |it| {
        Count::exactly(it.minors().len() as u32)
    });
    facts.job_gpus = Count::at_least(facts.gpus.min);
    if policy.has_default() && policy.has_condition(Fact::Group) {
        facts.add_groups(&on.groups_of(job));
    }
    policy.decide(&facts, None) != Decision::Give(None)
}

/// Whether one of the job's GPUs may still be in an earlier owner's mode. If they are not known, any
/// other owner's may be among them, because a job whose epilog never ran looks like one that runs.
pub fn may_meet_leftovers(
    on: &dyn Surroundings,
    verdict: &Verdict,
    allocation: Option<&Allocation>,
) -> bool {
    let is_whole = Ledger::check_none_is_set_aside(on.run_dir()).is_ok();
    let Some(ledger) = on.ledger().ok().filter(|_| is_whole) else {
        return true;
    };
    let job = verdict.facts().into();
    let Some(allocation) = allocation else {
        let mut holdings = ledger.holdings.iter();
        return holdings.any(|holding| holding.is_displaced_by(job, None));
    };
    let minors = allocation.likely_minors(Inventory::load(on.run_dir()).as_ref());
    ledger.has_leftovers_for(job, allocation.part, &minors, &on.jobs())
}
