//! Learns what the site's rules need to know of a job. The controller is asked only for what
//! decides this job's case.

use std::collections::BTreeSet;
use std::io;

use gpu_mode_core::client;
use gpu_mode_core::policy::Fact;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::{Apply, Greeting, MoreFacts, Reply, Request};
use gpu_mode_job::verdict::Verdict;
use gpu_mode_slurm::controller::commands::{TimeLimits, persist};
use gpu_mode_slurm::controller::{accounts, queries};

use crate::surroundings::Surroundings;

/// Adds the facts to a request. What cannot be learned is left for the daemon to judge.
pub fn add(on: &dyn Surroundings, greeting: &Greeting, verdict: &Verdict, apply: &mut Apply) {
    // The daemon may have loaded a rule for a group since its greeting. Groups that were not looked
    // up must not pass for none.
    apply.more.has_more_groups = true;
    if greeting.needs_groups {
        add_groups(on, verdict, apply);
    }
    if !greeting.may_need_controller {
        return;
    }
    add_from_environment(on, verdict, apply);
    let learned = match missing(on, apply) {
        Ok(facts) => {
            ask_controller(on, verdict, &facts, &mut apply.more).map_err(|error| error.to_string())
        }
        Err(problem) => Err(problem.what_happened),
    };
    if let Err(why) = learned {
        apply.more.failure = Some(why);
    }
}

fn add_groups(on: &dyn Surroundings, verdict: &Verdict, apply: &mut Apply) {
    let groups = on.groups_of(verdict.facts());
    apply.groups = groups.known;
    apply.more.has_more_groups = !groups.are_all;
    if !groups.are_all {
        apply.more.failure =
            Some("the node's name service does not tell the user's groups".to_owned());
    }
}

/// A prolog is told the QOS from Slurm 26.05. A step's helper is told nothing.
fn add_from_environment(on: &dyn Surroundings, verdict: &Verdict, apply: &mut Apply) {
    apply.more.qos = on.variable("SLURM_JOB_QOS");
    // Without `PrologFlags=Alloc` the list may be a step's.
    let job = verdict.facts();
    let nodes = on
        .variable("SLURM_JOB_NODELIST")
        .filter(|_| !verdict.gpus().without_alloc && job.het_leader.is_none());
    if nodes.as_ref() == Some(&job.node) {
        apply.more.job_gpus = Some(apply.allocation.positions.len() as u32);
    }
}

fn missing(on: &dyn Surroundings, apply: &Apply) -> Result<BTreeSet<Fact>, Problem> {
    match on.ask_daemon(&Request::MissingFacts(apply.clone()))? {
        Reply::MissingFacts(facts) => Ok(facts),
        _ => Err(client::unexpected()),
    }
}

fn ask_controller(
    on: &dyn Surroundings,
    verdict: &Verdict,
    facts: &BTreeSet<Fact>,
    more: &mut MoreFacts,
) -> io::Result<()> {
    if facts.is_empty() {
        return Ok(());
    }
    let (slurm, job) = (
        on.slurm(None, TimeLimits::THROUGH_A_RESTART)?,
        verdict.facts(),
    );
    let slurm = &*slurm;
    for fact in facts {
        match fact {
            Fact::Qos => {
                more.qos = Some(persist(slurm, &|| queries::listed(slurm, job.job_id))?.qos)
            }
            Fact::AccountTree => {
                more.parent_accounts =
                    Some(persist(slurm, &|| accounts::above(slurm, &job.account))?)
            }
            Fact::JobGpus => {
                more.job_gpus = Some(persist(slurm, &|| queries::job_gpus(slurm, job))?)
            }
            Fact::Partition | Fact::Account | Fact::User | Fact::Group | Fact::Gpus => {}
        }
    }
    Ok(())
}
