//! Follows one of the site's scripts into the scripts and folders that it runs. Nothing is run.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gpu_mode_slurm::plugstack;

use super::shell::{self, Variables};

const SIZE_LIMIT: u64 = 1 << 20;
const FILES_LIMIT: usize = 500;
/// These run the file that is named after them.
const SHELLS: [&str; 6] = [".", "source", "sh", "bash", "dash", "ksh"];
/// The distribution's own programs set no modes by themselves.
const SYSTEM_FOLDERS: [&str; 4] = ["/bin", "/sbin", "/usr/bin", "/usr/sbin"];

#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    SetsMode(PathBuf),
    /// `gpu-mode prolog` or `gpu-mode epilog`.
    RunsHook(&'static str),
    /// A sentence that says what could not be followed.
    Unread(String),
}

#[derive(Default)]
struct Walk {
    /// In the order in which they would happen.
    events: Vec<Event>,
    /// The scripts that are being read, from the outermost on.
    open: Vec<PathBuf>,
    files_read: usize,
}

pub fn matching(pattern: &str) -> Vec<PathBuf> {
    plugstack::matching(Path::new("/"), pattern).unwrap_or_default()
}

pub fn events_of(scripts: &[PathBuf]) -> Vec<Event> {
    let mut walk = Walk::default();
    for script in scripts {
        walk.file(script, &[], &mut Variables::new());
    }
    walk.events
}

fn read_script(path: &Path) -> io::Result<String> {
    let metadata = path.metadata()?;
    if !metadata.is_file() || metadata.len() > SIZE_LIMIT {
        return Err(io::Error::other("it is not a script"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(SIZE_LIMIT).read_to_end(&mut bytes)?;
    if bytes.contains(&0) {
        return Err(io::Error::other("it is not a script"));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn is_shell_script(text: &str) -> bool {
    let first_line = text.lines().next().unwrap_or_default();
    !first_line.starts_with("#!")
        || first_line
            .split([' ', '/'])
            .any(|word| SHELLS.contains(&word))
}

fn hook_in(words: &[String]) -> Option<&'static str> {
    let runs = |hook: &&str| {
        let is_script = words
            .iter()
            .any(|word| word.ends_with(&format!("/gpu-mode/{hook}")));
        is_script
            || words
                .windows(2)
                .any(|pair| pair[0].ends_with("gpu-mode") && pair[1] == *hook)
    };
    ["prolog", "epilog"].into_iter().find(runs)
}

/// The scripts that a command takes from a folder, as `run-parts prolog.d` and `for script in
/// prolog.d/*` do.
fn folder_scripts(program: &str, arguments: &[String]) -> Vec<PathBuf> {
    let mut scripts = Vec::new();
    for word in arguments.iter().filter(|word| word.starts_with('/')) {
        let folder = word
            .split('*')
            .next()
            .unwrap_or_default()
            .trim_end_matches('/');
        let is_for_scripts =
            program.contains("run-parts") || folder.ends_with(".d") || word.ends_with("*.sh");
        let is_folder = Path::new(word).is_dir();
        if is_for_scripts {
            scripts.extend(matching(&if is_folder {
                format!("{word}/*")
            } else {
                word.clone()
            }));
        }
    }
    // A loop may source its files, which then need not be executable.
    let would_run = |script: &PathBuf| {
        script.metadata().is_ok_and(|it| {
            it.is_file() && (program == "for" || it.permissions().mode() & 0o111 != 0)
        })
    };
    scripts.retain(would_run);
    scripts
}

impl Walk {
    fn unread(&mut self, sentence: String) {
        self.events.push(Event::Unread(sentence));
    }

    fn file(&mut self, path: &Path, arguments: &[String], variables: &mut Variables) {
        if self.open.iter().any(|open| open == path) {
            return;
        }
        // A folder may have our hook as a link.
        let target = path
            .canonicalize()
            .unwrap_or_default()
            .display()
            .to_string();
        if let Some(hook) = hook_in(&[target]) {
            return self.events.push(Event::RunsHook(hook));
        }
        self.files_read += 1;
        let text = match self.files_read {
            ..=FILES_LIMIT => read_script(path),
            _ => Err(io::Error::other("there are too many scripts")),
        };
        let text = match text {
            Ok(text) => text,
            Err(error) => return self.unread(format!("{} was not read: {error}", path.display())),
        };
        let is_shell = is_shell_script(&text);
        if !is_shell {
            self.unread(format!(
                "{} is not a shell script, so what it runs was not followed",
                path.display()
            ));
        }
        variables.insert(
            "0%/*".to_owned(),
            path.parent().unwrap_or(path).display().to_string(),
        );
        variables.extend(
            (1..)
                .map(|number: u32| number.to_string())
                .zip(arguments.iter().cloned()),
        );
        self.open.push(path.to_owned());
        let mut loop_variables = BTreeSet::new();
        for command in shell::commands(&text) {
            if is_shell {
                self.command(path, &command, variables, &mut loop_variables);
            } else if shell::sets_mode(&command) {
                self.events.push(Event::SetsMode(path.to_owned()));
            }
        }
        self.open.pop();
    }

    /// `followed` are the variables of loops whose scripts have been read.
    fn command(
        &mut self,
        script: &Path,
        command: &[String],
        variables: &mut Variables,
        followed: &mut BTreeSet<String>,
    ) {
        let command: Vec<String> = command
            .iter()
            .map(|word| shell::expand(word, variables))
            .collect();
        for (name, value) in command.iter().filter_map(|word| shell::assignment(word)) {
            variables.insert(name.to_owned(), value.to_owned());
        }
        let words = shell::from_program(&command);
        let Some((program, arguments)) = words.split_first() else {
            return;
        };
        if let Some(hook) = hook_in(words) {
            return self.events.push(Event::RunsHook(hook));
        }
        let may_be_nvidia_smi =
            program.starts_with('$') && program.to_ascii_lowercase().contains("smi");
        if shell::sets_mode(words)
            || (may_be_nvidia_smi && shell::are_arguments_to_set_mode(arguments))
        {
            return self.events.push(Event::SetsMode(script.to_owned()));
        }

        let in_folders = folder_scripts(program, arguments);
        if let ("for", Some(name), false) =
            (program.as_str(), arguments.first(), in_folders.is_empty())
        {
            variables.remove(name);
            followed.extend([format!("${name}"), format!("${{{name}}}")]);
        }
        match arguments.split_first() {
            Some((file, rest))
                if SHELLS.contains(&program.as_str()) && !followed.contains(file) =>
            {
                self.sourced(script, file, rest, variables)
            }
            _ if followed.contains(program) => {}
            _ => self.program(script, program, arguments),
        }
        for path in in_folders {
            self.file(&path, &[], &mut Variables::new());
        }
    }

    fn sourced(
        &mut self,
        script: &Path,
        file: &str,
        arguments: &[String],
        variables: &mut Variables,
    ) {
        if !file.starts_with('/') || file.contains('$') {
            return self.unread(format!(
                "{} runs `{file:.60}`, which was not followed",
                script.display()
            ));
        }
        let own_folder = variables.get("0%/*").cloned().unwrap_or_default();
        self.file(Path::new(file), arguments, variables);
        variables.insert("0%/*".to_owned(), own_folder);
    }

    fn program(&mut self, script: &Path, program: &str, arguments: &[String]) {
        let path = Path::new(program);
        let is_the_systems = SYSTEM_FOLDERS
            .iter()
            .any(|folder| path.parent() == Some(Path::new(folder)));
        if program.contains('$') || program.starts_with("./") || program == "eval" {
            self.unread(format!(
                "{} runs `{program:.60}`, which was not followed",
                script.display()
            ));
        } else if path.is_absolute() && !is_the_systems && !program.ends_with("/nvidia-smi") {
            self.file(path, arguments, &mut Variables::new());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes the scripts, with `@` for their folder, and follows the first.
    fn story(scripts: &[(&str, &str)]) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in scripts {
            let path = folder.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(&path, text.replace('@', folder.path().to_str().unwrap())).unwrap();
            std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o755)).unwrap();
        }
        let tell = |event| match event {
            Event::SetsMode(path) => {
                format!("{} sets", path.file_name().unwrap().to_string_lossy())
            }
            Event::RunsHook(hook) => hook.to_owned(),
            Event::Unread(_) => "unread".to_owned(),
        };
        events_of(&[folder.path().join(scripts[0].0)])
            .into_iter()
            .map(tell)
            .collect()
    }

    #[test]
    fn a_folder_is_followed_in_the_order_in_which_it_runs() {
        let by_find =
            "dir=$1\nfind \"$dir\" -type f | sort | while read -r part; do \"$part\"; done";
        for (main, expected) in [
            ("run-parts @/parts.d", &["50-mode sets", "prolog"][..]),
            (
                "for part in @/parts.d/*; do [ -x \"$part\" ] && \"$part\"; done",
                &["50-mode sets", "prolog"],
            ),
            (
                "here=$(dirname \"$0\")\nfor part in $here/parts.d/*; do . ${part}; done",
                &["50-mode sets", "prolog"],
            ),
            (
                "@/run @/parts.d",
                &["50-mode sets", "prolog", "unread", "50-mode sets", "prolog"],
            ),
            ("rm -f @/parts.d/lock; ls @", &[]),
        ] {
            let parts = [
                ("parts.d/90-ours", "/usr/libexec/gpu-mode/prolog"),
                ("parts.d/50-mode", "nvidia-smi -c 3"),
            ];
            assert_eq!(
                story(&[&[("main", main), ("run", by_find)], &parts[..]].concat()),
                expected,
                "{main}"
            );
        }
    }

    #[test]
    fn what_is_not_followed_is_said() {
        for (main, expected) in [
            ("SMI=/usr/bin/nvidia-smi\n$SMI -c 0", &["main sets"][..]),
            (
                "tool=$(command -v nvidia-smi)\n\"$tool\" -c 0",
                &["main sets"],
            ),
            ("$SMI -c 0", &["main sets"]),
            (". @/settings\n$TOOL -c 0", &["main sets"]),
            ("$OTHER -c 0", &["unread"]),
            ("@/missing", &["unread"]),
            ("@/binary", &["unread"]),
            ("@/python", &["unread"]),
            ("@/main; /bin/true", &[]),
        ] {
            let others = [
                ("settings", "TOOL=nvidia-smi"),
                ("binary", "\0"),
                ("python", "#!/usr/bin/python3"),
            ];
            assert_eq!(
                story(&[&[("main", main)], &others[..]].concat()),
                expected,
                "{main}"
            );
        }
    }
}
