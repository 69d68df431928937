//! Do the names in the rules exist? A rule with a wrong one silently never applies.

use std::collections::BTreeSet;
use std::io;

use gpu_mode_core::config::CONFIG_PATH;
use gpu_mode_core::policy::{Fact, Policy};
use gpu_mode_core::util::join;
use gpu_mode_slurm::controller::accounts::{self, Parents};
use gpu_mode_slurm::controller::commands::Commands;
use gpu_mode_slurm::controller::queries;
use gpu_mode_slurm::slurmd::conf::Conf;
use nix::unistd::{Group, User};

use super::Diagnosis;

const CHECK: &str = "rules";
const CHILDREN_SHOWN: usize = 3;

/// Each name that a rule has for this fact, with the rule's number.
fn names_in(policy: &Policy, fact: Fact) -> Vec<(u32, &str)> {
    let mut found = Vec::new();
    for (number, rule) in (1..).zip(&policy.rules) {
        found.extend(
            rule.names
                .get(&fact)
                .into_iter()
                .flatten()
                .map(|name| (number, name.as_str())),
        );
    }
    found
}

fn check_names(policy: &Policy, fact: Fact, exists: &dyn Fn(&str) -> bool, report: &mut Diagnosis) {
    for (number, name) in names_in(policy, fact) {
        if !exists(name) {
            let message = format!(
                "rule {number} names the {} '{name}', which does not exist",
                fact.key()
            );
            report.warning(CHECK, message, format!("correct the name in {CONFIG_PATH}"));
        }
    }
}

fn not_checked(fact: Fact, error: &io::Error, report: &mut Diagnosis) {
    let message = format!("the names under `{}` were not checked: {error}", fact.key());
    report.warning(
        CHECK,
        message,
        "run `gpu-mode doctor` again when the controller answers",
    );
}

fn check_listed(
    policy: &Policy,
    fact: Fact,
    list: &dyn Fn() -> io::Result<BTreeSet<String>>,
    report: &mut Diagnosis,
) {
    if !policy.has_condition(fact) {
        return;
    }
    match list() {
        Ok(all) => check_names(policy, fact, &|name| all.contains(name), report),
        Err(error) => not_checked(fact, &error, report),
    }
}

fn check_children(policy: &Policy, parents: &Parents, report: &mut Diagnosis) {
    for (number, name) in names_in(policy, Fact::Account) {
        let listed = &policy.rules[number as usize - 1].names[&Fact::Account];
        let is_left_out =
            |(child, parent): &(&String, &String)| *parent == name && !listed.contains(child);
        let children: Vec<&String> = parents
            .iter()
            .filter(is_left_out)
            .map(|(child, _)| child)
            .take(CHILDREN_SHOWN)
            .collect();
        if !children.is_empty() {
            let message = format!(
                "rule {number} names the account '{name}', and does not apply to those below it, \
                 such as {}",
                join(children, ", ")
            );
            report.warning(
                CHECK,
                message,
                "write `account_tree` for `account` if it should, or else list them too",
            );
        }
    }
}

fn check_accounts(policy: &Policy, slurm: &dyn Commands, report: &mut Diagnosis) {
    if !policy.has_condition(Fact::Account) && !policy.has_condition(Fact::AccountTree) {
        return;
    }
    let parents = match accounts::all(slurm) {
        Ok(parents) => parents,
        Err(error) => return not_checked(Fact::Account, &error, report),
    };
    if parents.is_empty() && policy.has_condition(Fact::AccountTree) {
        let message = "the controller has no accounts, so jobs that a rule with `account_tree` \
                       may apply to are refused or miss their default";
        return report.error(
            CHECK,
            message,
            "set up slurmdbd, or use `account` or `group`",
        );
    }
    if parents.is_empty() {
        return report.note(
            CHECK,
            "the controller has no accounts, so a user can name any",
        );
    }
    for fact in [Fact::Account, Fact::AccountTree] {
        check_names(policy, fact, &|name| parents.contains_key(name), report);
    }
    check_children(policy, &parents, report);
}

fn is_number(name: &str) -> bool {
    name.parse::<u32>().is_ok()
}

/// The controller is asked only for a name that slurm.conf lacks, since `scontrol` can add one.
fn partitions(policy: &Policy, conf: &Conf, slurm: &dyn Commands) -> io::Result<BTreeSet<String>> {
    let in_conf = BTreeSet::from_iter(conf.all("PartitionName").into_iter().map(str::to_owned));
    let named = names_in(policy, Fact::Partition);
    if named.iter().all(|(_, name)| in_conf.contains(*name)) {
        return Ok(in_conf);
    }
    queries::partitions(slurm)
}

pub fn check(policy: &Policy, conf: &Conf, slurm: Option<&dyn Commands>, report: &mut Diagnosis) {
    let before = report.findings.len();
    check_names(
        policy,
        Fact::User,
        &|name| is_number(name) || matches!(User::from_name(name), Ok(Some(_))),
        report,
    );
    check_names(
        policy,
        Fact::Group,
        &|name| is_number(name) || matches!(Group::from_name(name), Ok(Some(_))),
        report,
    );
    // Without Slurm's commands there is an error already.
    let Some(slurm) = slurm else { return };
    check_listed(
        policy,
        Fact::Partition,
        &|| partitions(policy, conf, slurm),
        report,
    );
    check_listed(policy, Fact::Qos, &|| accounts::all_qos(slurm), report);
    check_accounts(policy, slurm, report);
    let has_names = policy.rules.iter().any(|rule| !rule.names.is_empty());
    if has_names && report.findings.len() == before {
        report.ok(CHECK, "every name in them exists");
    }
}
