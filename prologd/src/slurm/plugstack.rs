//! Reads plugstack.conf, with its includes.

use std::path::{Path, PathBuf};

use gpu_mode_common::plugin_args::Args;

use super::conf::{self, Conf};

pub const PLUGIN_FILE: &str = "gpu_mode.so";
const INCLUDE_DEPTH: u32 = 8;

/// One plugin's line.
pub struct Entry {
    pub file: PathBuf,
    pub required: bool,
    pub plugin: PathBuf,
    pub words: Vec<String>,
}

impl Entry {
    pub fn is_ours(&self) -> bool {
        self.plugin.file_name().is_some_and(|name| name == PLUGIN_FILE)
    }

    pub fn args(&self) -> Args {
        Args::parse(self.words.iter().cloned())
    }
}

pub fn path(slurm_conf: &Path, conf: &Conf) -> PathBuf {
    conf.get("PlugStackConfig").map_or_else(|| slurm_conf.with_file_name("plugstack.conf"), PathBuf::from)
}

fn add(path: &Path, depth: u32, entries: &mut Vec<Entry>) {
    for line in conf::read_text(path).unwrap_or_default().lines() {
        match line.split('#').next().unwrap_or_default().split_whitespace().collect::<Vec<_>>()[..] {
            ["include", pattern, ..] if depth > 0 => {
                conf::included(path, pattern).iter().for_each(|file| add(file, depth - 1, entries));
            }
            [kind @ ("required" | "optional"), plugin, ref words @ ..] => entries.push(Entry {
                file: path.to_owned(),
                required: kind == "required",
                plugin: plugin.into(),
                words: words.iter().map(|word| (*word).to_owned()).collect(),
            }),
            _ => {}
        }
    }
}

pub fn read(path: &Path) -> Vec<Entry> {
    let mut entries = Vec::new();
    add(path, INCLUDE_DEPTH, &mut entries);
    entries
}
