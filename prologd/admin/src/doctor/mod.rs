//! `gpu-mode doctor`: checks a login or compute node, and gives the fix for each finding. It
//! changes nothing.

mod daemon;
mod gpus;

mod mps_setup;
mod plugin_file;
mod plugstack;
mod recent_faults;
mod rules;

mod scripts;
mod site;
mod slurmd;

use std::io::{self, Write};

use gpu_mode_core::config;
use gpu_mode_job::text::printable;
use gpu_mode_slurm::controller::commands::Commands;
use serde::Serialize;

use super::table::Style;
use super::{CommandResult, Output, print_json, say};
use site::{Site, SiteError};

#[derive(clap::Args)]
pub struct Doctor {
    /// Print only warnings, errors and what could not be checked
    #[arg(long)]
    quiet: bool,
    /// Exit with 1 on a warning too
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Level {
    Ok,
    Note,
    Warning,
    Error,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    check: &'static str,
    message: String,
    fix: Option<String>,
}

#[derive(Default, Serialize)]
struct Diagnosis {
    findings: Vec<Finding>,
    map: Vec<gpus::MapRow>,
}

impl Diagnosis {
    fn add(
        &mut self,
        level: Level,
        check: &'static str,
        message: impl ToString,
        fix: Option<String>,
    ) {
        self.findings.push(Finding {
            level,
            check,
            message: message.to_string(),
            fix,
        });
    }

    fn ok(&mut self, check: &'static str, message: impl ToString) {
        self.add(Level::Ok, check, message, None);
    }

    fn note(&mut self, check: &'static str, message: impl ToString) {
        self.add(Level::Note, check, message, None);
    }

    /// A note that `--quiet` keeps, since silence would say that all is well.
    fn unchecked(&mut self, check: &'static str, message: impl ToString, fix: &str) {
        self.add(Level::Note, check, message, Some(fix.to_owned()));
    }

    fn warning(&mut self, check: &'static str, message: impl ToString, fix: impl Into<String>) {
        self.add(Level::Warning, check, message, Some(fix.into()));
    }

    fn error(&mut self, check: &'static str, message: impl ToString, fix: impl Into<String>) {
        self.add(Level::Error, check, message, Some(fix.into()));
    }

    fn count(&self, level: Level) -> usize {
        self.findings
            .iter()
            .filter(|finding| finding.level == level)
            .count()
    }

    /// A fix that makes Slurm load the plugin. If that would stop Slurm, the advice is to wait with
    /// it.
    fn unless_plugin_is_unusable(&self, fix: &str) -> String {
        let is_unusable = self
            .findings
            .iter()
            .any(|it| it.level == Level::Error && it.check == plugin_file::CHECK);
        if is_unusable {
            format!(
                "first mend the `{}` error, and then run `gpu-mode doctor` again",
                plugin_file::CHECK
            )
        } else {
            fix.to_owned()
        }
    }

    fn print_findings(&self) -> io::Result<()> {
        for Finding {
            level,
            check,
            message,
            fix,
        } in &self.findings
        {
            let label = match level {
                Level::Ok => Style::Green.paint("ok     "),
                Level::Note => Style::Plain.paint("note   "),
                Level::Warning => Style::Yellow.paint("warning"),
                Level::Error => Style::Red.paint("error  "),
            };
            writeln!(io::stdout(), "{label}  {check:<12} {}", printable(message))?;
            fix.iter()
                .try_for_each(|fix| say(&format!("{:>21} {fix}", "fix:")))?;
        }
        Ok(())
    }

    fn print(&self) -> io::Result<()> {
        self.print_findings()?;
        gpus::print_map(&self.map)?;
        say("")?;
        say(&format!(
            "errors: {}, warnings: {}",
            self.count(Level::Error),
            self.count(Level::Warning)
        ))
    }
}

fn examine(report: &mut Diagnosis) {
    let site = match Site::find() {
        Ok(site) => site,
        Err(SiteError::NoSlurmConf(why)) => {
            return report.error(
                "slurm",
                why,
                "run `SLURM_CONF=/path/to/slurm.conf gpu-mode doctor`",
            );
        }
        Err(SiteError::NotUnderstood(error)) => {
            return report.error("slurm", error, "correct that in Slurm's files");
        }
    };
    plugstack::check(&site, report);
    scripts::check(&site, report);
    let config = daemon::check_config(report);
    if !nix::unistd::geteuid().is_root() {
        return report.unchecked(
            "node",
            "the rules' names, slurmd, the daemon and the GPUs were not checked; that needs root",
            "sudo gpu-mode doctor",
        );
    }
    let slurm = site
        .commands
        .as_ref()
        .ok()
        .map(|(slurm, _)| slurm as &dyn Commands);
    rules::check(&config.policy, &site.conf, slurm, report);
    if site.slurmd.is_none() && site.node.is_none() {
        return report.note(
            "node",
            "no slurmd runs here, so this was checked as a login node",
        );
    }
    let Some(node) = slurmd::check(&site, report) else {
        return;
    };
    if !node.has_nvidia() {
        return report.note(
            "gpus",
            "Slurm has no NVIDIA GPU on this node, so it needs no daemon",
        );
    }
    mps_setup::check(&site, &config.policy, &node, report);
    let audit_log = config::for_node(&config.audit_path, &node.name);
    daemon::check_audit_log(&audit_log, report);
    daemon::check_ledger(report);
    recent_faults::check(&audit_log, &node.name, report);
    if let Some(status) = daemon::check_running(&config, report) {
        gpus::check(&node, &status, report);
    }
}

pub fn run(doctor: &Doctor) -> CommandResult {
    let mut report = Diagnosis::default();
    examine(&mut report);
    if doctor.quiet {
        report.findings.retain(|finding| finding.fix.is_some());
        report.map.clear();
    }
    match (doctor.output.json, doctor.quiet) {
        (true, _) => print_json(&report)?,
        (false, true) => report.print_findings()?,
        (false, false) => report.print()?,
    }
    let fails_on_warnings = doctor.strict && report.count(Level::Warning) > 0;
    Ok(report.count(Level::Error) == 0 && !fails_on_warnings)
}
