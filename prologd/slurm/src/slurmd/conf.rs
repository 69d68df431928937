//! Reads slurm.conf, cgroup.conf and gres.conf by Slurm's own grammar, for the few settings that
//! the running slurmd does not show. Asking the controller would fail while it is down, and would
//! give its files rather than this node's.
//!
//! Whatever is not understood is an error. A line that was skipped could be the one that decides
//! which GPUs a job has.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use gpu_mode_core::hostlist;
use gpu_mode_core::node::Release;
use gpu_mode_job::files;

/// Where Slurm keeps its configuration unless told otherwise. The last is a configless node's.
pub const USUAL_CONFS: [&str; 3] = [
    "/etc/slurm/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",
];

/// For reading by today's rules where the release is not known.
pub const LATEST: Release = Release(u32::MAX, 0);

const INCLUDE_DEPTH: u32 = 32;
/// From this release on, a relative include is looked for beside slurm.conf, and not beside the
/// file that has it.
const INCLUDES_BESIDE_SLURM_CONF: Release = Release(23, 2);

/// The `Key=value` pairs of one line.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Line(Vec<(String, String)>);

/// A file and those that it includes.
pub struct Conf {
    slurm_conf: PathBuf,
    release: Release,
    /// `DebugFlags=GLOB_SILENCE` lets Slurm pass over an include with `*` in the files beside
    /// slurm.conf.
    skips_globs: bool,
    lines: Vec<Line>,
    /// Every file that was read, or was looked for and may be absent.
    pub files: Vec<PathBuf>,
}

pub fn read_text(path: &Path) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&std::fs::read(path).map_err(files::at(path))?).into_owned())
}

fn is_space(c: char) -> bool {
    c.is_ascii_whitespace() || c == '\x0b'
}

/// A `#` starts a comment, unless a backslash escapes it.
fn without_comment(line: &str) -> &str {
    let mut escaped = false;
    for (at, c) in line.char_indices() {
        if c == '#' && !escaped {
            return &line[..at];
        }
        escaped = c == '\\' && !escaped;
    }
    line
}

/// The line without its last backslash, if that continues it.
fn continued(line: &str) -> Option<&str> {
    let line = line.trim_end_matches(is_space);
    let backslashes = line.len() - line.trim_end_matches('\\').len();
    line.strip_suffix('\\').filter(|_| backslashes % 2 == 1)
}

fn without_escapes(line: &str) -> String {
    let mut plain = String::new();
    let mut chars = line.chars();
    while let Some(c) = chars.next() {
        match c {
            '\\' => plain.extend(chars.next()),
            _ => plain.push(c),
        }
    }
    plain
}

/// The lines as Slurm's parser gets them, each with the number of the file's line on which it ends.
fn joined_lines(text: &str) -> Vec<(usize, String)> {
    let mut lines = Vec::new();
    let mut joined = String::new();
    // The empty line that is added ends a continuation at the end of the file.
    for (number, line) in (1..).zip(text.split('\n').chain([""])) {
        let line = without_comment(line);
        match continued(line) {
            Some(start) => joined.push_str(start),
            None => {
                joined.push_str(line);
                lines.push((number, without_escapes(&joined)));
                joined.clear();
            }
        }
    }
    lines
}

/// What follows `include` at the very start of a line.
fn include_argument(line: &str) -> Option<&str> {
    let (word, rest) = line.split_once(is_space)?;
    word.eq_ignore_ascii_case("include")
        .then(|| rest.trim_matches(is_space))
}

/// Splits off a value, which is in quotes or else ends at a space.
fn split_value(text: &str) -> (&str, &str) {
    let quoted = text.strip_prefix('"').and_then(|rest| rest.split_once('"'));
    match quoted {
        Some((value, rest)) if rest.is_empty() || rest.starts_with(is_space) => (value, rest),
        _ => text.split_once(is_space).unwrap_or((text, "")),
    }
}

impl Line {
    pub fn parse(text: &str) -> Option<Line> {
        let mut pairs = Vec::new();
        let mut rest = text.trim_start_matches(is_space);
        while !rest.is_empty() {
            let (key, after_key) = rest.split_once('=')?;
            let key = key
                .strip_suffix(['+', '-', '*', '/'])
                .unwrap_or(key)
                .trim_end_matches(is_space);
            if key.is_empty()
                || !key
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '.')
            {
                return None;
            }
            let (value, after_value) = split_value(after_key.trim_start_matches(is_space));
            pairs.push((key.to_owned(), value.to_owned()));
            rest = after_value.trim_start_matches(is_space);
        }
        Some(Line(pairs))
    }

    fn all(&self, key: &str) -> Vec<&str> {
        self.0
            .iter()
            .filter(|(name, _)| name.eq_ignore_ascii_case(key))
            .map(|(_, value)| value.as_str())
            .collect()
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.all(key).pop()
    }
}

impl Conf {
    pub fn read(slurm_conf: &Path, release: Release) -> io::Result<Conf> {
        let mut conf = Conf {
            slurm_conf: slurm_conf.to_owned(),
            release,
            skips_globs: false,
            lines: vec![],
            files: vec![],
        };
        conf.add(slurm_conf, INCLUDE_DEPTH)?;
        Ok(conf)
    }

    /// Reads a file that Slurm keeps beside slurm.conf, and can do without.
    pub fn beside(&self, name: &str) -> io::Result<Conf> {
        let mut conf = Conf {
            slurm_conf: self.slurm_conf.clone(),
            release: self.release,
            skips_globs: self.lists("DebugFlags", &["GLOB_SILENCE"]),
            lines: Vec::new(),
            files: Vec::new(),
        };
        let path = self.path_of(name);
        if path.exists() {
            conf.add(&path, INCLUDE_DEPTH)?;
        } else {
            conf.files.push(path);
        }
        Ok(conf)
    }

    pub fn has_task_cgroup(&self) -> bool {
        self.lists("TaskPlugin", &["cgroup", "task/cgroup"])
    }

    /// Where Slurm looks for a file that slurm.conf names.
    pub fn path_of(&self, name: &str) -> PathBuf {
        self.slurm_conf
            .parent()
            .unwrap_or(Path::new("/"))
            .join(name)
    }

    fn add(&mut self, path: &Path, depth: u32) -> io::Result<()> {
        self.files.push(path.to_owned());
        for (number, text) in joined_lines(&read_text(path)?) {
            let added = match include_argument(&text) {
                Some(name) => self.include(path, name, depth),
                None => self.add_line(&text),
            };
            added.map_err(|error| {
                io::Error::other(format!("{} line {number}: {error}", path.display()))
            })?;
        }
        Ok(())
    }

    fn add_line(&mut self, text: &str) -> io::Result<()> {
        let line =
            Line::parse(text).ok_or_else(|| io::Error::other("this line is not understood"))?;
        self.lines.push(line);
        Ok(())
    }

    fn include(&mut self, from: &Path, name: &str, depth: u32) -> io::Result<()> {
        if name.contains('*') && self.skips_globs {
            return Ok(());
        }
        if name.is_empty() || name.contains(is_space) {
            return Err(io::Error::other("an include takes one file name"));
        }
        let depth = depth
            .checked_sub(1)
            .ok_or_else(|| io::Error::other("the includes never end"))?;
        let name = match self.get("ClusterName") {
            Some(cluster) => name.replace("%c", &cluster.to_ascii_lowercase()),
            None => name.to_owned(),
        };
        let path = if self.release < INCLUDES_BESIDE_SLURM_CONF {
            from.parent().unwrap_or(Path::new("/")).join(name)
        } else {
            self.path_of(&name)
        };
        self.add(&path, depth)
    }

    /// Every value of a key that may be repeated, such as `Prolog`.
    pub fn all(&self, key: &str) -> Vec<&str> {
        self.lines.iter().flat_map(|line| line.all(key)).collect()
    }

    /// The last value of a key, which is the one that counts.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.all(key).pop()
    }

    /// Whether a list such as `PrologFlags` has one of these items.
    pub fn lists(&self, key: &str, wanted: &[&str]) -> bool {
        let mut items = self.get(key).unwrap_or_default().split(',');
        items.any(|item| wanted.iter().any(|name| item.eq_ignore_ascii_case(name)))
    }

    /// A boolean, which is off unless it is set.
    pub fn is_on(&self, key: &str) -> io::Result<bool> {
        match self.get(key).unwrap_or("no").to_ascii_lowercase().as_str() {
            "yes" | "true" | "up" | "1" => Ok(true),
            "no" | "false" | "down" | "0" => Ok(false),
            other => Err(io::Error::other(format!("{key}={other} is not understood"))),
        }
    }

    /// Whether the prolog runs on all of a job's nodes when it is allocated. These imply `Alloc` in
    /// every release; `DeferBatch` does not in 22.05 and 24.11.
    pub fn prolog_at_allocation(&self) -> bool {
        self.lists(
            "PrologFlags",
            &[
                "Alloc",
                "Contain",
                "ForceRequeueOnFail",
                "NoHold",
                "RunInJob",
                "X11",
            ],
        )
    }

    /// The names on each `NodeName=` line, with its `Gres=` or else that of the last
    /// `NodeName=DEFAULT` line before it.
    fn gres_of_node_lines(&self) -> Vec<(&str, Option<&str>)> {
        let (mut default, mut lines) = (None, Vec::new());
        for line in &self.lines {
            let Some(names) = line.get("NodeName") else {
                continue;
            };
            let gres = line.get("Gres").or(default);
            if is_default(names) {
                default = gres;
            }
            lines.push((names, gres));
        }
        lines
    }

    /// The nodes that have a line of their own, and no GPU by it.
    pub fn nodes_without_gpus(&self) -> BTreeSet<String> {
        let mut nodes = BTreeSet::new();
        for (names, gres) in self.gres_of_node_lines() {
            let has_gpus = gres.is_some_and(|it| it.to_ascii_lowercase().contains("gpu"));
            if !is_default(names) && !has_gpus {
                nodes.extend(hostlist::expand(names).unwrap_or_default());
            }
        }
        nodes
    }

    /// A node's `Gres=`. A node with no line, which is a dynamic one, has the last default.
    pub fn gres_of(&self, node: &str) -> io::Result<Option<&str>> {
        let mut default = None;
        for (names, gres) in self.gres_of_node_lines() {
            match hostlist::contains(names, node) {
                _ if is_default(names) => default = gres,
                Some(true) => return Ok(gres),
                Some(false) => {}
                None => {
                    return Err(io::Error::other(format!(
                        "NodeName={names:.80} is not understood"
                    )));
                }
            }
        }
        Ok(default)
    }
}

fn is_default(node_names: &str) -> bool {
    node_names.eq_ignore_ascii_case("DEFAULT")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(release: Release, files: &[(&str, &str)]) -> io::Result<Conf> {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir(dir.path().join("site")).unwrap();
        for (name, text) in files {
            std::fs::write(dir.path().join(name), text).unwrap();
        }
        Conf::read(&dir.path().join("slurm.conf"), release)
    }

    #[test]
    fn a_value_is_found_however_it_is_written() {
        for (text, value) in [
            ("key = a # b\r\n", "a"),
            ("Key=b\nKEY=a", "a"),
            ("Other=\"Key=b c\" Key=\"a b\"", "a b"),
            ("Key=a,\\ # comment\nb", "a,b"),
            ("Key=a\\#b", "a#b"),
            ("Key=a\\\\\nOther=b", "a\\"),
            ("Key=a\\", "a"),
        ] {
            assert_eq!(
                read(Release(24, 11), &[("slurm.conf", text)])
                    .unwrap()
                    .get("Key"),
                Some(value),
                "{text}"
            );
        }
    }

    #[test]
    fn a_nested_include_is_where_this_release_looks() {
        let files = [
            ("slurm.conf", "ClusterName=HPC\nINCLUDE site/%c.conf\n"),
            ("site/hpc.conf", "include tasks.conf\n"),
            ("site/tasks.conf", "Key=beside-the-includer"),
            ("tasks.conf", "Key=beside-slurm.conf"),
        ];
        assert_eq!(
            read(Release(22, 5), &files).unwrap().get("Key"),
            Some("beside-the-includer")
        );
        assert_eq!(
            read(Release(23, 2), &files).unwrap().get("Key"),
            Some("beside-slurm.conf")
        );
    }

    #[test]
    fn what_is_not_understood_is_an_error_with_its_line() {
        for text in [
            "include gone.conf",
            "include site/*.conf",
            "include slurm.conf",
            "include a b",
            "junk",
            "a b=c",
        ] {
            let error = read(
                Release(24, 11),
                &[("slurm.conf", &format!("Key=a\n{text}\n"))],
            )
            .err()
            .unwrap();
            assert!(
                error.to_string().contains("slurm.conf line 2: "),
                "{text}: {error}"
            );
        }
        assert!(
            read(Release(24, 11), &[("slurm.conf", "Key=maybe")])
                .unwrap()
                .is_on("Key")
                .is_err()
        );
    }

    #[test]
    fn a_nodes_gres_is_its_own_or_the_default_before_it() {
        let text = "NodeName=a1\nNodeName=DEFAULT Gres=x\nNodeName=default \
                    CPUs=2\nNodeName=b[1-2]\nNodeName=c1 Gres=y";
        let conf = read(Release(24, 11), &[("slurm.conf", text)]).unwrap();
        let found = ["a1", "b2", "c1", "dynamic"].map(|node| conf.gres_of(node).unwrap());
        assert_eq!(found, [None, Some("x"), Some("y"), Some("x")]);
    }

    #[test]
    fn a_node_has_gpus_by_its_own_line_or_by_the_default() {
        let text = "NodeName=a[1-2]\nNodeName=b Gres=nic:1,GPU:2\nNodeName=DEFAULT Gres=gpu:4\n\
                    NodeName=DEFAULT CPUs=8\nNodeName=c\nNodeName=d Gres=nic:1";
        let conf = read(LATEST, &[("slurm.conf", text)]).unwrap();
        assert_eq!(Vec::from_iter(conf.nodes_without_gpus()), ["a1", "a2", "d"]);
    }
}
