//! Sorts files into logs, each with its rotations from the oldest on. That order holds even where a
//! clock was set back.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

const COMPRESSED: [&str; 5] = [".gz", ".xz", ".zst", ".bz2", ".lz4"];

/// A file's place in its log.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    /// As in `audit.jsonl.2`.
    Numbered(Reverse<u64>),
    /// As in `audit.jsonl-20261225`.
    Dated(String),
    Current,
}

/// The path of the log that this would be a rotation of.
fn rotation_of(path: &str) -> Option<(&str, Place)> {
    let plain = COMPRESSED
        .iter()
        .find_map(|ending| path.strip_suffix(ending))
        .unwrap_or(path);
    let log = plain.trim_end_matches(|c: char| c.is_ascii_digit() || c == '-');
    let ending = &plain[log.len()..];
    match log.strip_suffix('.') {
        Some(log) => Some((log, Place::Numbered(Reverse(ending.parse().ok()?)))),
        None if ending.starts_with("-20") => Some((log, Place::Dated(ending.to_owned()))),
        None => None,
    }
}

pub fn into_logs(files: Vec<PathBuf>) -> Vec<Vec<PathBuf>> {
    let text_of = |file: &PathBuf| file.to_string_lossy().into_owned();
    let all: BTreeSet<String> = files.iter().map(text_of).collect();
    let mut logs: BTreeMap<String, Vec<(Place, PathBuf)>> = BTreeMap::new();
    for file in files {
        let path = text_of(&file);
        // `node.1` and `node.2` may as well be two nodes' logs.
        let rotation =
            rotation_of(&path).filter(|(log, _)| log.ends_with(".jsonl") || all.contains(*log));
        let (log, place) = rotation.unwrap_or((&path, Place::Current));
        logs.entry(log.to_owned()).or_default().push((place, file));
    }
    let in_order = |mut files: Vec<(Place, PathBuf)>| {
        files.sort();
        files.into_iter().map(|(_, file)| file).collect()
    };
    logs.into_values().map(in_order).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rotations_come_before_their_log_and_other_files_stand_alone() {
        let logs = [
            &["a.jsonl.10.gz", "a.jsonl.2.gz", "a.jsonl.1", "a.jsonl"][..],
            &["b.jsonl-2025-12-31.gz", "b.jsonl-2026-01-01"],
            &["messages-20260101", "messages"],
            &["node.1"],
            &["node.2"],
        ];
        let logs: Vec<Vec<PathBuf>> = logs
            .iter()
            .map(|log| log.iter().map(PathBuf::from).collect())
            .collect();
        let mut files = logs.concat();
        files.sort();
        assert_eq!(into_logs(files), logs);
    }
}
