//! Learns what the site's rules need to know of a job. The controller is asked only for what
//! decides this job's case.

use std::io;

use gpu_mode_core::groups;
use gpu_mode_core::policy::{Count, Decision, Fact, Policy, RuleFacts};
use gpu_mode_core::protocol::Apply;
use gpu_mode_job::verdict::{Facts, Verdict};
use gpu_mode_slurm::controller::commands::{Commands, TimeLimits, persist};
use gpu_mode_slurm::controller::{accounts, queries};

use crate::system::System;

/// What the verdict and the name service say. `gpu_count` is for this node.
pub fn known_on_node(policy: &Policy, job: &Facts, gpu_count: Option<u32>) -> RuleFacts {
    let mut facts = RuleFacts::default();
    facts.add_all(Fact::Partition, &[&job.partition]);
    facts.add_all(Fact::User, &[&job.user, &job.uid.to_string()]);
    facts.add_account(&job.account);
    if policy.has_condition(Fact::Group) {
        facts.add_groups(&groups::of(&job.user, job.gid));
    }
    facts.gpus = gpu_count.map_or(Count::at_least(1), Count::exactly);
    facts.job_gpus = Count::at_least(facts.gpus.min);
    facts
}

/// A prolog is told the QOS from Slurm 26.05. A step's helper is told nothing.
fn add_from_environment(system: &dyn System, verdict: &Verdict, facts: &mut RuleFacts) {
    if let Some(qos) = system.variable("SLURM_JOB_QOS") {
        facts.add_all(Fact::Qos, &[qos]);
    }
    // Without `PrologFlags=Alloc` the list may be a step's.
    let job = verdict.facts();
    let is_whole_job = !verdict.gpus().without_alloc && job.het_leader.is_none();
    if is_whole_job && system.variable("SLURM_JOB_NODELIST").as_ref() == Some(&job.node) {
        facts.job_gpus = facts.gpus;
    }
}

fn add_from_controller(
    slurm: &dyn Commands,
    job: &Facts,
    fact: Fact,
    facts: &mut RuleFacts,
) -> io::Result<()> {
    match fact {
        Fact::Qos => facts.add_all(fact, &[queries::qos(slurm, job.job_id)?]),
        Fact::AccountTree => facts.add_all(fact, &accounts::above(slurm, &job.account)?),
        // The controller's count leaves out shares of a GPU.
        Fact::JobGpus => {
            facts.job_gpus = Count::exactly(queries::job_gpus(slurm, job)?.max(facts.gpus.min))
        }
        Fact::Partition | Fact::Account | Fact::User | Fact::Group | Fact::Gpus => {}
    }
    Ok(())
}

/// Adds what the rules still depend on. An error says why something could not be learned, which is
/// left for the daemon to judge.
pub fn complete(
    system: &dyn System,
    policy: &Policy,
    verdict: &Verdict,
    apply: &mut Apply,
) -> Result<(), String> {
    add_from_environment(system, verdict, &mut apply.facts);
    let Decision::DependsOn(missing) = apply.decision(policy) else {
        return Ok(());
    };
    let slurm = system
        .slurm(None, TimeLimits::THROUGH_A_RESTART)
        .map_err(|error| error.to_string())?;
    for fact in &missing {
        let add = || add_from_controller(&*slurm, verdict.facts(), *fact, &mut apply.facts);
        persist(&*slurm, add).map_err(|error| error.to_string())?;
    }
    if missing.contains(&Fact::Group) {
        return Err("the node's name service does not tell the user's groups".to_owned());
    }
    Ok(())
}
