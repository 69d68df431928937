//! The crates and modules depend on each other in one direction. Cargo sees to that between crates.

#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

const CRATES: [&str; 8] = [
    "admin",
    "job",
    "daemon",
    "hooks",
    "core",
    "slurm",
    "../spank-plugin",
    "../spank-plugin/node",
];

/// Each module of a folder, with the siblings that it imports.
type Imports = BTreeMap<String, BTreeSet<String>>;

fn entries(folder: &Path) -> Vec<PathBuf> {
    folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

/// The words that come first in the paths after `prefix`, as `a` and `b` in `crate::{a::X, b}`.
fn first_words(text: &str, prefix: &str) -> BTreeSet<String> {
    let mut words = BTreeSet::new();
    for rest in text.split(prefix).skip(1) {
        let paths = match rest.strip_prefix('{') {
            Some(list) => list.split(';').next().unwrap().split(',').collect(),
            None => vec![rest],
        };
        let first_word = |path: &str| {
            path.trim_start()
                .chars()
                .take_while(|c| c.is_alphanumeric() || *c == '_')
                .collect()
        };
        words.extend(paths.into_iter().map(first_word));
    }
    words
}

fn code_in(path: &Path) -> String {
    if path.is_dir() {
        return entries(path).iter().map(|entry| code_in(entry)).collect();
    }
    let text = std::fs::read_to_string(path).unwrap();
    let without_tests = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    without_tests
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"))
        .collect()
}

/// A module from which the imports lead back to itself.
fn module_in_a_cycle(imports: &Imports) -> Option<&String> {
    imports.keys().find(|start| {
        let (mut seen, mut to_visit) = (BTreeSet::new(), vec![*start]);
        while let Some(module) = to_visit.pop() {
            let next = imports
                .get(module)
                .into_iter()
                .flatten()
                .filter(|next| *next != module);
            to_visit.extend(next.filter(|next| seen.insert(*next)));
        }
        seen.contains(start)
    })
}

/// `path` is how the folder's modules are named from the crate's root. Returns how many were
/// checked.
fn check_folder(folder: &Path, path: &str) -> usize {
    let (mut imports, mut checked) = (Imports::new(), 0);
    for entry in entries(folder) {
        let name = entry.file_stem().unwrap().to_str().unwrap().to_owned();
        let code = code_in(&entry);
        let mut siblings = first_words(&code, path);
        if entry.is_dir() {
            checked += check_folder(&entry, &format!("{path}{name}::"));
        } else {
            siblings.extend(first_words(&code, "super::"));
        }
        imports.entry(name).or_default().extend(siblings);
    }
    assert_eq!(module_in_a_cycle(&imports), None, "in {}", folder.display());
    checked + imports.len()
}

#[test]
fn a_cycle_is_noticed() {
    let imports_of = |code: &str| first_words(code, "crate::");
    let mut imports = Imports::from([
        ("a".into(), imports_of("use crate::{X, b::Y};")),
        ("b".into(), imports_of("use crate::c::Z;")),
    ]);
    assert_eq!(module_in_a_cycle(&imports), None);
    imports.insert("c".into(), imports_of("use crate::a;"));
    assert!(module_in_a_cycle(&imports).is_some());
}

#[test]
fn no_modules_import_each_other() {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    for name in CRATES {
        assert!(check_folder(&here.join(name).join("src"), "crate::") > 3);
    }
}

#[test]
fn the_helper_links_nothing_of_the_admin_commands() {
    let manifest = include_str!("../hooks/Cargo.toml");
    assert!(manifest.contains("gpu-mode-slurm") && !manifest.contains("gpu-mode-admin"));
}

#[test]
fn the_daemon_cannot_run_slurms_programs() {
    for manifest in [
        include_str!("../daemon/Cargo.toml"),
        include_str!("../core/Cargo.toml"),
    ] {
        for name in ["gpu-mode-slurm", "gpu-mode-hooks", "gpu-mode-admin"] {
            assert!(!manifest.contains(name), "{manifest}");
        }
    }
}

#[test]
fn no_two_types_have_one_name() {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut names = BTreeSet::new();
    for folder in CRATES {
        let code = code_in(&here.join(folder).join("src"));
        for keyword in ["pub struct ", "pub enum ", "pub trait "] {
            for name in first_words(&code, keyword) {
                assert!(names.insert(name.clone()), "{name} is also in {folder}");
            }
        }
    }
    assert!(names.contains("Verdict"));
}
