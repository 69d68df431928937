//! Reads plugstack.conf and its includes by Slurm's own grammar, which is not that of slurm.conf.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use gpu_mode_job::files;
use gpu_mode_job::plugin_args::Args;

use crate::slurmd::conf::{self, Conf};

pub const PLUGIN_FILE: &str = "gpu_mode.so";
const INCLUDE_DEPTH: u32 = 32;

/// One plugin's line.
pub struct PluginLine {
    pub file: PathBuf,
    pub required: bool,
    pub plugin: PathBuf,
    pub words: Vec<String>,
}

impl PluginLine {
    pub fn is_ours(&self) -> bool {
        self.plugin
            .file_name()
            .is_some_and(|name| name == PLUGIN_FILE)
    }

    pub fn args(&self) -> Args {
        Args::parse(self.words.iter().cloned())
    }
}

/// A line that does not do what it seems to.
pub struct BadLine {
    pub file: PathBuf,
    pub number: usize,
    pub fault: LineFault,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LineFault {
    /// Slurm takes it for part of the last word.
    CarriageReturn,
    /// Slurm logs an error in every command, and goes on.
    Invalid,
}

/// The plugins in the order in which Slurm calls them.
#[derive(Default)]
pub struct Stack {
    /// plugstack.conf itself, which need not exist.
    pub path: PathBuf,
    pub entries: Vec<PluginLine>,
    pub bad_lines: Vec<BadLine>,
    /// Every file that was read.
    pub files: Vec<PathBuf>,
    /// The includes that match no file.
    pub unmatched: Vec<PathBuf>,
}

/// The files that a pattern matches as glob(3) does, which passes over dot files. Matching nothing
/// is no error.
pub fn matching(folder: &Path, pattern: &str) -> io::Result<Vec<PathBuf>> {
    // `**` is nothing special to glob(3).
    let mut pattern = folder.join(pattern).to_string_lossy().replace("[^", "[!");
    while pattern.contains("**") {
        pattern = pattern.replace("**", "*");
    }
    let paths = glob::glob(&pattern);
    let paths =
        paths.map_err(|error| io::Error::other(format!("{pattern} is not understood: {error}")))?;
    // As for Slurm, a folder that cannot be read has no matches.
    Ok(paths
        .flatten()
        .filter(|path| has_only_literal_dots(path, Path::new(&pattern)))
        .collect())
}

/// The glob crate's own option for this also drops the dot files that the pattern asks for.
fn has_only_literal_dots(path: &Path, pattern: &Path) -> bool {
    let is_dotted = |name: &OsStr| name.as_encoded_bytes().starts_with(b".");
    path.iter()
        .zip(pattern)
        .all(|(name, asked)| is_dotted(asked) || !is_dotted(name))
}

impl Stack {
    pub fn read(conf: &Conf) -> io::Result<Stack> {
        let path = conf
            .get("PlugStackConfig")
            .map_or_else(|| conf.path_of("plugstack.conf"), PathBuf::from);
        let mut stack = Stack {
            path: path.clone(),
            ..Stack::default()
        };
        stack.add(&path, INCLUDE_DEPTH)?;
        Ok(stack)
    }

    /// The line that counts, which is the first.
    pub fn ours(&self) -> Option<&PluginLine> {
        self.entries.iter().find(|entry| entry.is_ours())
    }

    fn add(&mut self, path: &Path, depth: u32) -> io::Result<()> {
        let depth = depth
            .checked_sub(1)
            .ok_or_else(|| files::at(path)(io::Error::other("the includes never end")))?;
        let text = match conf::read_text(path) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::IsADirectory
                ) =>
            {
                return Ok(());
            }
            other => other?,
        };
        self.files.push(path.to_owned());
        for (number, line) in (1..).zip(text.split('\n')) {
            let line = line.split('#').next().unwrap_or_default();
            let bad_line = |fault| BadLine {
                file: path.to_owned(),
                number,
                fault,
            };
            let words: Vec<&str> = line
                .split([' ', '\t'])
                .filter(|word| !word.is_empty())
                .collect();
            if line.contains('\r') {
                self.bad_lines.push(bad_line(LineFault::CarriageReturn));
            }
            match words[..] {
                [] | ["\r"] => {}
                ["include", pattern, ..] => {
                    let folder = path.parent().unwrap_or(Path::new("/"));
                    let files = matching(folder, pattern)?;
                    if files.is_empty() {
                        self.unmatched.push(folder.join(pattern));
                    }
                    for file in files {
                        self.add(&file, depth)?;
                    }
                }
                [kind @ ("required" | "optional"), plugin, ref words @ ..] => {
                    self.entries.push(PluginLine {
                        file: path.to_owned(),
                        required: kind == "required",
                        plugin: plugin.into(),
                        words: words.iter().map(|word| (*word).to_owned()).collect(),
                    })
                }
                _ => self.bad_lines.push(bad_line(LineFault::Invalid)),
            }
        }
        Ok(())
    }
}
