//! `gpu-mode check-config`. It needs neither the daemon nor Slurm.

use std::io::ErrorKind;
use std::path::Path;

use gpu_mode_common::files;
use serde_json::json;

use crate::{CommandResult, Output, print_json, say, warn};
use gpu_mode_shared::config::{self, CONFIG_PATH, Config};
use gpu_mode_shared::policy::Rule;
use gpu_mode_shared::util::join;

fn describe(rule: &Rule) -> String {
    let lists = [
        ("partition", &rule.partition),
        ("account", &rule.account),
        ("user", &rule.user),
        ("group", &rule.group),
    ];
    let named = lists
        .into_iter()
        .filter_map(|(key, names)| Some(format!("{key} {}", names.as_ref()?.join(" or "))));
    let least = (rule.min_gpus > 1).then(|| format!("at least {} GPUs", rule.min_gpus));
    let most = (rule.max_gpus < u32::MAX).then(|| format!("at most {} GPUs", rule.max_gpus));
    let or = |text: String, otherwise: &str| {
        if text.is_empty() {
            otherwise.to_owned()
        } else {
            text
        }
    };
    format!(
        "{}: default {}; may name {}",
        or(join(named.chain(least).chain(most), ", "), "every job"),
        or(join(rule.default, ""), "as the baseline"),
        or(join(&rule.allow, ", "), "no mode")
    )
}

pub fn run(named: Option<&Path>, output: Output) -> CommandResult {
    let path = named.unwrap_or(Path::new(CONFIG_PATH));
    let bytes = match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && named.is_none() => Vec::new(),
        other => other.map_err(files::at(path))?,
    };
    let parsed = Config::parse(&bytes);
    let ownership = config::check_ownership(path)
        .err()
        .map(|error| error.to_string());
    let valid = parsed.is_ok() && (ownership.is_none() || named.is_some());
    if output.json {
        let errors = parsed.err().unwrap_or_default();
        print_json(
            &json!({"file": path.to_string_lossy(), "valid": valid, "errors": errors, "ownership": ownership}),
        )?;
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
            say(&format!(
                "valid; baseline {}",
                policy.baseline.map_or("keep", |mode| mode.name())
            ))?;
            for (number, rule) in (1..).zip(&policy.rules) {
                say(&format!("rule {number}: {}", describe(rule)))?;
            }
        }
        Ok(_) => {}
    }
    Ok(valid)
}
