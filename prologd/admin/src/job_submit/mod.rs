//! `gpu-mode job-submit`: prints `module.lua` with the site's rules in it.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::path::PathBuf;

use gpu_mode_core::config;
use gpu_mode_core::policy::{Count, Policy, Rule};
use gpu_mode_core::util::join;
use gpu_mode_job::mode::JobMode;

use crate::{CommandResult, rules, warn};

const MODULE: &str = include_str!("module.lua");
/// The line of the module that the site's own takes the place of.
const EMPTY_SITE: &str = "local site = { spellings = {}, rules = {} }\n";

#[derive(clap::Args)]
pub struct JobSubmit {
    /// Keep jobs that name a mode to the nodes with this feature
    #[arg(long, value_name = "NAME", value_parser = feature_name)]
    feature: Option<String>,
    /// The configuration to go by instead of this node's
    file: Option<PathBuf>,
}

fn feature_name(text: &str) -> Result<String, &'static str> {
    let is_plain = !text.is_empty()
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_-.=".contains(c));
    is_plain
        .then(|| text.to_owned())
        .ok_or("give one feature of slurm.conf")
}

/// A string that every Lua from 5.1 on reads as exactly this text.
fn quoted(text: &str) -> String {
    let mut lua = String::from('"');
    for byte in text.bytes() {
        if byte.is_ascii_alphanumeric() || b"_-.".contains(&byte) {
            lua.push(byte.into());
        } else {
            let _ = write!(lua, "\\{byte:03}");
        }
    }
    lua + "\""
}

fn list(names: &[impl AsRef<str>]) -> String {
    format!(
        "{{ {} }}",
        join(names.iter().map(|name| quoted(name.as_ref())), ", ")
    )
}

fn count(count: Count) -> String {
    match count.max {
        u32::MAX => format!("{{ min = {}, max = math.huge }}", count.min),
        max => format!("{{ min = {}, max = {max} }}", count.min),
    }
}

fn write_rule(lua: &mut String, rule: &Rule) -> std::fmt::Result {
    let names = rule
        .names
        .iter()
        .map(|(fact, names)| format!("{} = {}", fact.key(), list(names)));
    writeln!(lua, "        {{")?;
    writeln!(lua, "            names = {{ {} }},", join(names, ", "))?;
    writeln!(lua, "            gpus = {},", count(rule.gpus))?;
    writeln!(lua, "            job_gpus = {},", count(rule.job_gpus))?;
    writeln!(
        lua,
        "            allow = {},",
        list(&rules::mode_names(&rule.allow))
    )?;
    if let Some(message) = &rule.message {
        writeln!(lua, "            message = {},", quoted(message))?;
    }
    writeln!(lua, "        }},")
}

fn site(policy: &Policy, feature: Option<&str>) -> Result<String, std::fmt::Error> {
    let mut lua = String::from("local site = {\n");
    if let Some(feature) = feature {
        writeln!(lua, "    feature = {},", quoted(feature))?;
    }
    writeln!(lua, "    spellings = {{")?;
    for mode in JobMode::ALL {
        for spelling in mode.spellings() {
            writeln!(
                lua,
                "        [{}] = {},",
                quoted(spelling),
                quoted(mode.name())
            )?;
        }
    }
    writeln!(lua, "    }},\n    rules = {{")?;
    for rule in policy.rules.iter().chain([&Rule::default()]) {
        write_rule(&mut lua, rule)?;
    }
    Ok(lua + "    },\n}\n")
}

pub fn run(options: &JobSubmit) -> CommandResult {
    let file = options.file.as_deref();
    let bytes = rules::read_file(file)?;
    let policy = rules::parse(&bytes, file)?.policy;
    // A site with no rules has other uses for the module.
    if let Err(doubt) = rules::check_are_the_nodes(&policy, file) {
        warn(&format!("warning: {doubt}"));
    }
    let site = site(&policy, options.feature.as_deref())?;
    let (before, after) = MODULE
        .split_once(EMPTY_SITE)
        .ok_or("the module has no place for the rules")?;
    let (version, hash) = (env!("CARGO_PKG_VERSION"), config::file::sha256(&bytes));
    let made_by = format!(
        "-- Printed by gpu-mode {version} for the configuration with this SHA-256:\n-- {hash}\n"
    );
    write!(io::stdout(), "{made_by}{before}{site}{after}")?;
    Ok(true)
}
