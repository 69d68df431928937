//! `gpu-mode check-config`. It needs neither the daemon nor Slurm.

use std::path::Path;

use gpu_mode_core::config::{self, CONFIG_PATH, Config};
use gpu_mode_core::policy::{Policy, Rule};
use gpu_mode_job::mode::JobMode;
use serde_json::json;

use crate::rules::{self, Shown};
use crate::{CommandResult, Output, print_json, say, warn};

fn describe(rule: &Rule) -> String {
    let default = rule.default.map_or("as the baseline", JobMode::name);
    format!(
        "{}: default {default}; {}",
        rules::conditions(rule),
        rules::allowed(&rule.allow)
    )
}

fn baseline_name(policy: &Policy) -> &'static str {
    policy.baseline.map_or("keep", JobMode::name)
}

fn shown_rules(policy: &Policy) -> Vec<Shown<'_>> {
    (1..)
        .zip(&policy.rules)
        .map(|(number, rule)| Shown::of(number, rule))
        .collect()
}

pub fn run(named: Option<&Path>, output: Output) -> CommandResult {
    let path = named.unwrap_or(Path::new(CONFIG_PATH));
    let parsed = Config::parse(&rules::read_file(named)?);
    let ownership = config::check_ownership(path)
        .err()
        .map(|error| error.to_string());
    let valid = parsed.is_ok() && (ownership.is_none() || named.is_some());
    if output.json {
        let policy = parsed.as_ref().ok().map(|config| &config.policy);
        print_json(&json!({
            "file": path.to_string_lossy(),
            "valid": valid,
            "errors": parsed.as_ref().err().unwrap_or(&Vec::new()),
            "ownership": ownership,
            "baseline": policy.map(baseline_name),
            "rules": policy.map(shown_rules),
        }))?;
        return Ok(valid);
    }
    if let Some(fault) = ownership {
        warn(&if named.is_some() {
            format!("warning: {fault}")
        } else {
            fault
        });
    }
    match parsed {
        Err(mistakes) => mistakes.iter().for_each(|mistake| warn(&mistake.at(path))),
        Ok(Config { policy, .. }) if valid => {
            say(&format!("valid; baseline {}", baseline_name(&policy)))?;
            for (number, rule) in (1..).zip(&policy.rules) {
                say(&format!("rule {number}: {}", describe(rule)))?;
            }
        }
        Ok(_) => {}
    }
    Ok(valid)
}
