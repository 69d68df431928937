//! Rules as the commands show them, and the file that they are read from.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::Path;

use gpu_mode_core::config::{self, CONFIG_PATH, Config, ConfigError};
use gpu_mode_core::policy::{Count, Fact, Policy, Rule};
use gpu_mode_core::util::join;
use gpu_mode_job::files;
use gpu_mode_job::mode::JobMode;
use serde::Serialize;

use crate::is_gpu_node;

/// The named file, or else the node's, which need not exist.
pub fn read_file(named: Option<&Path>) -> io::Result<Vec<u8>> {
    let path = named.unwrap_or(Path::new(CONFIG_PATH));
    match files::open_regular(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && named.is_none() => Ok(Vec::new()),
        opened => config::file::read(opened?, path),
    }
}

pub fn parse(bytes: &[u8], named: Option<&Path>) -> Result<Config, ConfigError> {
    let path = named.unwrap_or(Path::new(CONFIG_PATH));
    Config::parse(bytes).map_err(|mistakes| ConfigError::Mistakes(path.to_owned(), mistakes))
}

/// Fails if `policy` need not be what jobs will meet: a login node may just lack the GPU nodes' file.
pub fn check_are_the_nodes(policy: &Policy, named: Option<&Path>) -> Result<(), String> {
    if named.is_none() && *policy == Policy::default() && !is_gpu_node() {
        return Err(format!(
            "this is not a GPU node, and it has no rules in {CONFIG_PATH}; run this on a GPU node, \
             for example through srun, or name a copy of that node's file"
        ));
    }
    Ok(())
}

/// A rule in JSON, by the keys of the configuration. A condition that it does not have is null.
#[derive(Serialize)]
pub struct Shown<'a> {
    number: u32,
    #[serde(flatten)]
    names: BTreeMap<Fact, Option<&'a Vec<String>>>,
    min_gpus: Option<u32>,
    max_gpus: Option<u32>,
    min_job_gpus: Option<u32>,
    max_job_gpus: Option<u32>,
    default: Option<&'static str>,
    allow: Vec<&'static str>,
    message: Option<&'a str>,
}

fn lower_limit(count: Count) -> Option<u32> {
    Some(count.min).filter(|min| *min > 0)
}

fn upper_limit(count: Count) -> Option<u32> {
    Some(count.max).filter(|max| *max < u32::MAX)
}

pub fn mode_names(modes: &[JobMode]) -> Vec<&'static str> {
    modes.iter().map(|mode| mode.name()).collect()
}

impl Shown<'_> {
    pub fn of(number: u32, rule: &Rule) -> Shown<'_> {
        Shown {
            number,
            names: Fact::named()
                .map(|fact| (fact, rule.names.get(&fact)))
                .collect(),
            min_gpus: lower_limit(rule.gpus),
            max_gpus: upper_limit(rule.gpus),
            min_job_gpus: lower_limit(rule.job_gpus),
            max_job_gpus: upper_limit(rule.job_gpus),
            default: rule.default.map(JobMode::name),
            allow: mode_names(&rule.allow),
            message: rule.message.as_deref(),
        }
    }
}

/// The jobs that a rule applies to, in words.
pub fn conditions(rule: &Rule) -> String {
    let mut parts: Vec<String> = rule
        .names
        .iter()
        .map(|(fact, names)| format!("{} {}", fact.key(), names.join(" or ")))
        .collect();
    for (count, what) in [
        (rule.gpus, "GPUs"),
        (rule.job_gpus, "GPUs in the whole job"),
    ] {
        parts.extend(
            lower_limit(count)
                .filter(|min| *min > 1)
                .map(|min| format!("at least {min} {what}")),
        );
        parts.extend(upper_limit(count).map(|max| format!("at most {max} {what}")));
    }
    if parts.is_empty() {
        "every job".to_owned()
    } else {
        parts.join(", ")
    }
}

pub fn allowed(modes: &[JobMode]) -> String {
    match modes {
        [] => "may name no mode".to_owned(),
        modes => format!("may name {}", join(modes, ", ")),
    }
}
