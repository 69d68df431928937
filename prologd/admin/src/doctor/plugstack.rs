//! Does plugstack.conf switch the plugin on, once, and before any plugin that could keep it from
//! running?

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gpu_mode_core::util::join;
use gpu_mode_slurm::slurmd::plugstack::{LineFault, PLUGIN_FILE, PluginLine};

use super::site::{self, Site, installed, to_edit};
use super::{Diagnosis, plugin_file};

const CHECK: &str = "plugin";

/// How to make ours the first line.
fn switch_on(stack: &Path) -> String {
    let fragments = installed("share/gpu-mode");
    let line = if fragments.is_dir() {
        format!("include {}/*.conf", fragments.display())
    } else {
        format!("required {PLUGIN_FILE}")
    };
    let has_lines = stack.metadata().is_ok_and(|metadata| metadata.len() > 0);
    match (site::is_copy(stack), has_lines) {
        (true, _) => format!("make `{line}` the first line of {}", to_edit(stack)),
        (false, true) => format!("sed -i --follow-symlinks '1i {line}' {}", stack.display()),
        (false, false) => format!(
            "echo '{line}' | install -m 644 /dev/stdin {}",
            stack.display()
        ),
    }
}

fn check_lines(site: &Site, report: &mut Diagnosis) {
    for line in &site.stack.bad_lines {
        let (place, file) = (
            format!("{} line {}", line.file.display(), line.number),
            to_edit(&line.file),
        );
        match line.fault {
            LineFault::CarriageReturn => report.error(
                CHECK,
                format!(
                    "{place} ends in a carriage return, which Slurm takes for part of its last word"
                ),
                format!("give {file} Unix line ends"),
            ),
            LineFault::Invalid => report.error(
                CHECK,
                format!("{place} is not understood, and Slurm ignores it"),
                format!("in {file}, start each line with required, optional or include"),
            ),
        }
    }
}

fn check_listing(site: &Site, entry: &PluginLine, report: &mut Diagnosis) {
    let file = to_edit(&entry.file);
    let ours: Vec<&PluginLine> = site
        .stack
        .entries
        .iter()
        .filter(|entry| entry.is_ours())
        .collect();
    if !entry.required {
        let fix = format!("change `optional` to `required` in {file}");
        report.error(
            CHECK,
            "the plugin is optional, so Slurm runs the jobs that it refuses",
            fix,
        );
    } else if ours.len() > 1 {
        let files = join(ours.iter().map(|entry| entry.file.display()), " and ");
        let fix = format!("keep one of the lines in {files}, and include that file once");
        report.error(
            CHECK,
            "the plugin is listed more than once, so its hooks run more than once",
            fix,
        );
    } else {
        report.ok(CHECK, format!("required in {file}"));
    }
}

fn check_arguments(site: &Site, entry: &PluginLine, report: &mut Diagnosis) {
    let (file, args) = (to_edit(&entry.file), entry.args());
    for word in &args.not_understood {
        let fix = format!(
            "in {file}, use only gpu_cmode=yes, on_node_fault=drain|fail-job, helper=PATH, \
             disabled=yes"
        );
        report.error(
            CHECK,
            format!("the argument '{word}' is not understood, and is ignored"),
            fix,
        );
    }
    if args.disabled {
        report.warning(
            CHECK,
            "disabled=yes is set, so no mode is changed",
            format!("remove it from {file}"),
        );
    }
    let missing = args.helper.filter(|helper| !Path::new(helper).is_file());
    if let Some(helper) = missing.filter(|_| site.slurmd.is_some()) {
        report.error(
            CHECK,
            format!("the helper {helper} is missing"),
            format!("correct or remove helper=PATH in {file}"),
        );
    }
}

/// Slurm calls no later plugin once a required one has failed.
fn check_order(site: &Site, report: &mut Diagnosis) {
    let earlier = site
        .stack
        .entries
        .iter()
        .take_while(|entry| !entry.is_ours())
        .filter(|entry| entry.required);
    for entry in earlier {
        let file = plugin_file::find(site, &entry.plugin);
        let has_epilog =
            file.and_then(|file| plugin_file::exports(&file, "slurm_spank_job_epilog"));
        if has_epilog != Some(false) {
            report.warning(
                CHECK,
                format!(
                    "{} comes first, so if its epilog fails, ours is skipped",
                    entry.plugin.display()
                ),
                format!("move our line to the top of {}", to_edit(&site.stack.path)),
            );
        }
    }
}

/// Slurm's commands read these files as their user, and stop if they cannot.
fn check_readable(files: &[PathBuf], report: &mut Diagnosis) {
    for file in files {
        let mode = file.metadata().map(|metadata| metadata.mode());
        if mode.is_ok_and(|mode| mode & 0o004 == 0) {
            let message = format!(
                "{} cannot be read by every user, which stops their sbatch",
                file.display()
            );
            report.warning(CHECK, message, format!("chmod a+r {}", file.display()));
        }
    }
}

pub fn check(site: &Site, report: &mut Diagnosis) {
    let ours = site.stack.ours();
    let file = plugin_file::check(
        site,
        ours.map_or(Path::new(PLUGIN_FILE), |entry| &entry.plugin),
        report,
    );
    check_lines(site, report);
    check_readable(
        &[site.stack.files.as_slice(), file.as_slice()].concat(),
        report,
    );
    let Some(entry) = ours else {
        let message = format!(
            "{PLUGIN_FILE} is not in {} or its includes",
            site.stack.path.display()
        );
        let fix = report.unless_plugin_is_unusable(&switch_on(&site.stack.path));
        return report.error(CHECK, message, fix);
    };
    check_listing(site, entry, report);
    check_arguments(site, entry, report);
    check_order(site, report);
}
