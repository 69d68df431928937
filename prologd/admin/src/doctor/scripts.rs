//! Does Slurm run our hooks when it should, and does anything else set compute modes?

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gpu_mode_core::util::join;
use gpu_mode_slurm::slurmd::conf;

use super::site::{Site, installed, to_edit};
use super::{Diagnosis, plugin_file};
use crate::script_search::{self, Found, Search, matching, scripts_of};

fn check_flags(site: &Site, report: &mut Diagnosis) {
    let (conf, file) = (&site.conf, to_edit(&site.slurm_conf));
    let has_hook = |key, hook| {
        Search::of(&scripts_of(&site.conf, key))
            .found
            .contains(&Found::Hook(hook))
    };
    let add = |flags: &str| {
        let all = conf
            .get("PrologFlags")
            .map_or_else(|| flags.to_owned(), |old| format!("{old},{flags}"));
        format!("set PrologFlags={all} in {file} on every node, and restart slurmctld and slurmd")
    };
    if conf.lists("PrologFlags", &["RunInJob"])
        && !(has_hook("Prolog", "prolog") && has_hook("Epilog", "epilog"))
    {
        let fix = format!(
            "add Prolog={0}/prolog and Epilog={0}/epilog to {file}",
            installed("libexec/gpu-mode").display()
        );
        report.error(
            "prolog-flags",
            "RunInJob skips the plugin's prolog, so jobs that are due a mode are refused",
            fix,
        );
    } else if !conf.prolog_at_allocation() {
        report.warning(
            "prolog-flags",
            "without Alloc, nodes reached only by ssh or mpirun get no mode",
            add("Alloc"),
        );
    } else if conf.lists("PrologFlags", &["NoHold"]) {
        report.warning(
            "prolog-flags",
            "with NoHold, salloc returns, and a script starts, before all nodes are set",
            format!("remove NoHold from {file}"),
        );
    } else if conf.lists("PrologFlags", &["DeferBatch"]) {
        let message = format!(
            "gpu-mode does not need DeferBatch, with which Slurm can lose batch jobs whose \
             prolog is running during `scontrol reconfigure`; you can take it out of {file}"
        );
        report.note("prolog-flags", message);
    } else {
        report.ok("prolog-flags", conf.get("PrologFlags").unwrap_or_default());
    }
}

/// Returns the files that were read.
fn check_scripts(site: &Site, key: &str, report: &mut Diagnosis) -> Vec<PathBuf> {
    let Search {
        mut found,
        files_read,
    } = Search::of(&scripts_of(&site.conf, key));
    // Our prolog mends whatever has run before it.
    let last_of_ours = found
        .iter()
        .rposition(|found| key == "Prolog" && *found == Found::Hook("prolog"));
    found.drain(..last_of_ours.unwrap_or(0));
    let (mut rivals, mut unread) = (BTreeSet::new(), BTreeSet::new());
    for found in found {
        match found {
            Found::SetsMode(script) => rivals.insert(script),
            Found::Unread(file, why) => {
                unread.insert(format!("{} was not read: {why}", file.display()))
            }
            Found::Hook(_) => continue,
        };
    }
    let or = if key == "Prolog" {
        ", or run `gpu-mode prolog` after it"
    } else {
        ""
    };
    for script in rivals {
        let fix = format!("remove that line and set baseline in /etc/gpu-mode/prologd.toml{or}");
        report.warning(
            "rivals",
            format!("{key}: {} also sets compute modes", script.display()),
            fix,
        );
    }
    for sentence in unread {
        report.unchecked(
            "rivals",
            format!("{key}: {sentence}"),
            "check by hand that it sets no compute mode",
        );
    }
    files_read
}

fn check_rivals(site: &Site, report: &mut Diagnosis) {
    let before = report.findings.len();
    for entry in site.stack.entries.iter().filter(|entry| !entry.is_ours()) {
        // The Lua plugin takes its scripts, gpu_cmode among them, as arguments.
        let files = entry
            .words
            .iter()
            .filter(|word| word.starts_with('/'))
            .flat_map(|it| matching(Path::new(it)));
        let is_rival = |file: &PathBuf| {
            file.to_string_lossy().contains("gpu_cmode")
                || conf::read_text(file)
                    .is_ok_and(|text| text.contains("gpu_cmode") || script_search::sets_mode(&text))
        };
        if let Some(rival) = files
            .chain([plugin_file::find(site, &entry.plugin).unwrap_or(entry.plugin.clone())])
            .find(is_rival)
        {
            let fix = format!(
                "take it out of {}; our gpu_cmode=yes keeps --gpu_cmode working",
                entry.file.display()
            );
            report.warning(
                "rivals",
                format!("the plugin {} also sets compute modes", rival.display()),
                fix,
            );
        }
    }
    let mut files_read = BTreeSet::new();
    for key in ["Prolog", "Epilog", "HealthCheckProgram"] {
        files_read.extend(check_scripts(site, key, report));
    }
    if report.findings.len() == before {
        report.ok(
            "rivals",
            "no other plugin or script was found to undo a job's mode",
        );
    }
    if !files_read.is_empty() {
        let files = join(files_read.iter().map(|file| file.display()), ", ");
        report.note(
            "rivals",
            format!("the scripts that were searched are {files}"),
        );
    }
}

pub fn check(site: &Site, report: &mut Diagnosis) {
    check_flags(site, report);
    check_rivals(site, report);
}
