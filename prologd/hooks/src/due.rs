//! Whether a job may be due a change, for when the daemon cannot say. Such a job does not start.
//! Any other depends on nothing of ours.

use gpu_mode_core::allocation::Allocation;
use gpu_mode_core::gpu::Inventory;
use gpu_mode_core::ledger::Ledger;
use gpu_mode_core::policy::Decision;
use gpu_mode_job::verdict::{Known, Verdict};

use crate::rule_facts;
use crate::system::System;

/// `found` are the job's GPUs, if the caller has found them.
pub fn may_be_due_change(
    system: &dyn System,
    verdict: &Verdict,
    found: Option<&Allocation>,
) -> bool {
    if verdict.status().is_due_mode() {
        return true;
    }
    if verdict.gpus().positions.is_empty() {
        return false;
    }
    let allocation = found
        .cloned()
        .or_else(|| as_prolog_was_told(system, verdict));
    let allocation = allocation.as_ref();
    let has_no_gpu = allocation.is_some_and(|it| it.minors().is_empty());
    !has_no_gpu
        && (may_have_default(system, verdict, allocation)
            || may_meet_leftovers(system, verdict, allocation))
}

/// The job's GPUs, on a node where the prolog's environment can be believed.
fn as_prolog_was_told(system: &dyn System, verdict: &Verdict) -> Option<Allocation> {
    let node = system.stored_node()?;
    let gpus = node.gpus_as_told(verdict);
    let is_sure = node.known_name().is_some() && !node.in_doubt && gpus.known == Known::Exactly;
    node.allocation_of(&gpus).ok().filter(|_| is_sure)
}

/// Whether any job may have a default. A configuration that cannot be read may give one.
pub fn site_has_default(system: &dyn System) -> bool {
    system
        .policy_on_disk()
        .is_none_or(|policy| policy.has_default())
}

/// By the configuration on disk, which is what the next daemon will load. With no `allocation`, the
/// answer is the same on all of the job's nodes.
pub fn may_have_default(
    system: &dyn System,
    verdict: &Verdict,
    allocation: Option<&Allocation>,
) -> bool {
    if allocation.is_some_and(|it| it.part.is_some()) {
        return false;
    }
    let Some(policy) = system.policy_on_disk() else {
        return true;
    };
    if !policy.has_default() {
        return false;
    }
    let gpu_count = allocation.map(|it| it.minors().len() as u32);
    let facts = rule_facts::known_on_node(&policy, verdict.facts(), gpu_count);
    policy.decide(&facts, None) != Decision::Give(None)
}

/// Whether one of the job's GPUs may still be in an earlier owner's mode. If they are not known, any
/// other owner's may be among them, because a job whose epilog never ran looks like one that runs.
pub fn may_meet_leftovers(
    system: &dyn System,
    verdict: &Verdict,
    allocation: Option<&Allocation>,
) -> bool {
    let is_whole = Ledger::check_none_is_set_aside(system.run_dir()).is_ok();
    let Some(ledger) = system.ledger().ok().filter(|_| is_whole) else {
        return true;
    };
    let job = verdict.facts().into();
    let Some(allocation) = allocation else {
        let mut holdings = ledger.holdings.iter();
        return holdings.any(|holding| holding.is_displaced_by(job, None));
    };
    let minors = allocation.likely_minors(Inventory::load(system.run_dir()).as_ref());
    ledger.has_leftovers_for(job, allocation.part, &minors, &system.jobs())
}
