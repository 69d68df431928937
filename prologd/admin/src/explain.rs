//! `gpu-mode explain`: which rule applies to a job, and what it gives. It evaluates the rules as
//! the daemon does.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;

use gpu_mode_core::groups;
use gpu_mode_core::policy::{Candidate, Count, Fact, Grant, Policy, RuleFacts, Source};
use gpu_mode_core::util::join;
use gpu_mode_hooks::{RealSystem, System};
use gpu_mode_slurm::controller::accounts;
use gpu_mode_slurm::controller::commands::TimeLimits;
use nix::unistd::{Uid, User};
use serde_json::json;

use crate::{CommandResult, Output, print_json, rules, say, warn};

#[derive(clap::Args)]
pub struct Explain {
    /// The job's user, by name or number; their groups are looked up
    #[arg(long, short)]
    user: Option<String>,
    /// The partition that the job runs in
    #[arg(long, short)]
    partition: Option<String>,
    /// The job's account; the controller is asked for those above it if a rule needs them
    #[arg(long, short = 'A')]
    account: Option<String>,
    /// The job's QOS
    #[arg(long, short)]
    qos: Option<String>,
    /// The GPUs of the whole job; without --gpus-per-node, they are on one node
    #[arg(long, short = 'G', value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    gpus: Option<u32>,
    /// The job's GPUs on the node in question
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    gpus_per_node: Option<u32>,
    /// The configuration to go by instead of this node's
    file: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

fn add_user(job: &mut RuleFacts, name: &str) {
    let found = match name.parse() {
        Ok(uid) => User::from_uid(Uid::from_raw(uid)),
        Err(_) => User::from_name(name),
    };
    let Ok(Some(user)) = found else {
        warn(&format!(
            "this machine does not know the user {name}, or their groups"
        ));
        return job.add_all(Fact::User, &[name]);
    };
    job.add_all(Fact::User, &[&user.name, &user.uid.to_string()]);
    job.add_groups(&groups::of(&user.name, user.gid.as_raw()));
}

fn add_parent_accounts(job: &mut RuleFacts, account: &str) {
    let node = RealSystem::default();
    let parents = node
        .slurm(None, TimeLimits::NO_WAITING)
        .and_then(|slurm| accounts::above(&*slurm, account));
    match parents {
        Ok(parents) => job.add_all(Fact::AccountTree, &parents),
        Err(error) => warn(&format!(
            "cannot learn which accounts are above {account}: {error}"
        )),
    }
}

fn open_facts(candidates: &[Candidate]) -> BTreeSet<Fact> {
    candidates
        .iter()
        .flat_map(|candidate| candidate.open_facts.clone())
        .collect()
}

impl Explain {
    fn facts(&self, policy: &Policy) -> RuleFacts {
        let mut job = RuleFacts::default();
        for (fact, name) in [(Fact::Partition, &self.partition), (Fact::Qos, &self.qos)] {
            if let Some(name) = name {
                job.add_all(fact, &[name]);
            }
        }
        if let Some(user) = &self.user {
            add_user(&mut job, user);
        }
        job.gpus = self
            .gpus_per_node
            .or(self.gpus)
            .map_or(Count::at_least(1), Count::exactly);
        job.job_gpus = self
            .gpus
            .map_or(Count::at_least(job.gpus.min), Count::exactly);
        if let Some(account) = &self.account {
            job.add_account(account);
            if open_facts(&policy.candidates(&job)).contains(&Fact::AccountTree) {
                add_parent_accounts(&mut job, account);
            }
        }
        job
    }
}

fn what_it_gives(candidate: &Candidate) -> String {
    let default = match candidate.default {
        Some(Grant {
            mode,
            source: Source::Baseline,
        }) => format!("gets {mode}, the baseline"),
        Some(Grant { mode, .. }) => format!("gets {mode}"),
        None => "gets its GPUs as they are".to_owned(),
    };
    format!(
        "  with no option the job {default}; it {}",
        rules::allowed(&candidate.allow)
    )
}

fn print(policy: &Policy, candidates: &[Candidate]) -> io::Result<()> {
    for candidate in candidates {
        let rule = match candidate.number {
            Some(number) => format!(
                "rule {number} ({})",
                rules::conditions(&policy.rules[number as usize - 1])
            ),
            None => "no rule".to_owned(),
        };
        say(&match &candidate.open_facts[..] {
            [] if candidates.len() == 1 => format!("{rule} applies:"),
            [] => format!("otherwise {rule} applies:"),
            open => format!(
                "{rule} may apply, depending on the job's {}:",
                join(open.iter().map(|fact| fact.in_words()), " and ")
            ),
        })?;
        say(&what_it_gives(candidate))?;
        if let Some(message) = &candidate.message {
            say(&format!("  its refusals say: {message}"))?;
        }
    }
    Ok(())
}

fn as_json(candidate: &Candidate) -> serde_json::Value {
    json!({
        "rule": candidate.number,
        "depends_on": candidate.open_facts,
        "default": candidate.default.map(|grant| grant.mode.name()),
        "source": candidate.default.map(|grant| grant.source),
        "allow": rules::mode_names(&candidate.allow),
        "message": candidate.message,
    })
}

pub fn run(explain: &Explain) -> CommandResult {
    if explain.gpus.is_some() && explain.gpus < explain.gpus_per_node {
        return Err("--gpus counts the whole job, so it cannot be below --gpus-per-node".into());
    }
    let file = explain.file.as_deref();
    let policy = rules::parse(&rules::read_file(file)?, file)?.policy;
    rules::check_are_the_nodes(&policy, file)?;
    let candidates = policy.candidates(&explain.facts(&policy));
    if explain.output.json {
        let shown: Vec<_> = candidates.iter().map(as_json).collect();
        print_json(&json!({"certain": candidates.len() == 1, "candidates": shown}))?;
    } else {
        print(&policy, &candidates)?;
    }
    Ok(true)
}
