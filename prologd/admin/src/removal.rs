//! `gpu-mode check-removal`, which the removal script of the `gpu-mode` package runs.

use std::path::Path;
use std::process::ExitCode;

use gpu_mode_hooks::removal::Objections;
use gpu_mode_slurm::slurmd::conf::read_text;

use crate::script_search::{Found, Search, names_our_files, scripts_of};

fn calls_us(script: &Path) -> bool {
    let search = Search::of(&[script.to_owned()]);
    let mut texts = search.files_read.iter().flat_map(|file| read_text(file));
    search
        .found
        .iter()
        .any(|found| matches!(found, Found::Hook(_)))
        || texts.any(|text| names_our_files(&text))
}

pub fn run() -> ExitCode {
    let mut objections = Objections::default();
    objections.check_ledger();
    for conf in objections.read_confs(None) {
        // A plugin that is disabled does without the daemon.
        objections.check_plugstack(&conf, |line| !line.args().disabled);
        for script in [scripts_of(&conf, "Prolog"), scripts_of(&conf, "Epilog")].concat() {
            objections.doubt_if_hidden(&script);
            if calls_us(&script) {
                objections.0.insert(format!("{}, a prolog or an epilog, calls gpu-mode and would drain this node. Take that call out.", script.display()));
            }
        }
    }
    objections.print()
}
