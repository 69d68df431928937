//! Does Slurm run our hooks when it should, and does anything else set compute modes?

use std::path::{Path, PathBuf};

use super::site::{Site, installed, to_edit};
use super::{Report, plugin_file};
use gpu_mode_slurm::{conf, plugstack};

fn matching(pattern: &Path) -> Vec<PathBuf> {
    plugstack::matching(Path::new("/"), &pattern.to_string_lossy()).unwrap_or_default()
}

/// The scripts that one of slurm.conf's keys names, with their code.
fn scripts(site: &Site, key: &str) -> Vec<(PathBuf, String)> {
    let paths = site
        .conf
        .all(key)
        .into_iter()
        .flat_map(|pattern| matching(&site.conf.path_of(pattern)));
    let code = |text: String| {
        text.lines()
            .filter(|line| !line.trim_start().starts_with('#'))
            .collect::<Vec<_>>()
            .join("\n")
    };
    paths
        .filter_map(|path| Some((path.clone(), code(conf::read_text(&path).ok()?))))
        .collect()
}

fn sets_mode(line: &str) -> bool {
    let is_flag = |word: &str| {
        word.starts_with("--compute-mode") || word.starts_with("-c") && !word.starts_with("-cc")
    };
    line.contains("nvmlDeviceSetComputeMode")
        || line.split_once("nvidia-smi").is_some_and(|(_, rest)| {
            rest.split(['|', ';', '&', '\0'])
                .next()
                .unwrap_or_default()
                .split_whitespace()
                .any(is_flag)
        })
}

fn calls(line: &str, hook: &str) -> bool {
    line.contains(&format!("gpu-mode {hook}")) || line.contains(&format!("gpu-mode/{hook}"))
}

fn check_flags(site: &Site, report: &mut Report) {
    let (conf, file) = (&site.conf, to_edit(&site.slurm_conf));
    let has_hook = |key, hook| scripts(site, key).iter().any(|(_, code)| calls(code, hook));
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
            "RunInJob skips the plugin's prolog, so jobs that name a mode are refused",
            fix,
        );
    } else if !conf.prolog_at_allocation() {
        report.warning(
            "prolog-flags",
            "without Alloc, nodes reached only by ssh or mpirun get no mode",
            add(if conf.lists("PrologFlags", &["DeferBatch"]) {
                "Alloc"
            } else {
                "Alloc,DeferBatch"
            }),
        );
    } else if conf.lists("PrologFlags", &["NoHold"]) {
        report.warning(
            "prolog-flags",
            "with NoHold, salloc returns before the modes are set",
            format!("remove NoHold from {file}"),
        );
    } else if !conf.lists("PrologFlags", &["DeferBatch"]) {
        report.warning(
            "prolog-flags",
            "without DeferBatch, a script can start before its other nodes are set",
            add("DeferBatch"),
        );
    } else {
        report.ok("prolog-flags", conf.get("PrologFlags").unwrap_or_default());
    }
}

fn check_rivals(site: &Site, report: &mut Report) {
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
                    .is_ok_and(|text| text.contains("gpu_cmode") || text.lines().any(sets_mode))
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
    for key in ["Prolog", "Epilog", "HealthCheckProgram"] {
        for (path, code) in scripts(site, key) {
            let last = code
                .lines()
                .rfind(|line| sets_mode(line) || (key == "Prolog" && calls(line, "prolog")));
            if last.is_some_and(sets_mode) {
                let or = if key == "Prolog" {
                    ", or end the script with `gpu-mode prolog`"
                } else {
                    ""
                };
                let fix =
                    format!("remove that line and set baseline in /etc/gpu-mode/prologd.toml{or}");
                report.warning(
                    "rivals",
                    format!("{key}={} also sets compute modes", path.display()),
                    fix,
                );
            }
        }
    }
    if report.findings.len() == before {
        report.ok(
            "rivals",
            "no other plugin or script was found to undo a job's mode",
        );
    }
}

pub fn check(site: &Site, report: &mut Report) {
    check_flags(site, report);
    check_rivals(site, report);
}
