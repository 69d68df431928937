//! Follows one of the site's scripts into the scripts and folders that it runs. Nothing is run.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gpu_mode_slurm::plugstack;

use super::invocation::{self, Invocation, SHELLS};
use super::shell::{self, Variables};

const SIZE_LIMIT: u64 = 1 << 20;
const FILES_LIMIT: usize = 500;
/// The variable that `$(dirname "$0")` is read as.
const OWN_FOLDER: &str = "0%/*";
const LOCAL_FOLDERS: [&str; 2] = ["/usr/local/sbin", "/usr/local/bin"];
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
        walk.file(script, &[], &mut Scope::default());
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

/// The files that a word names: itself, those that it matches, or those in it if it is a folder.
/// `None` if that cannot be told.
fn files_named(word: &str) -> Option<Vec<PathBuf>> {
    if !word.starts_with('/') || word.contains('$') {
        return None;
    }
    let is_folder = Path::new(word).is_dir();
    let mut files = matching(&if is_folder {
        format!("{word}/*")
    } else {
        word.to_owned()
    });
    files.retain(|file| file.is_file());
    Some(files)
}

fn is_executable(file: &Path) -> bool {
    file.metadata()
        .is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
}

/// What is known while one script, and those that it sources, are read.
#[derive(Default)]
struct Scope {
    variables: Variables,
    /// The files that each loop's variable stands for, by `$NAME` and `${NAME}`.
    loops: BTreeMap<String, Vec<PathBuf>>,
}

impl Scope {
    fn begin_loop(&mut self, name: &str, items: &[String]) {
        self.variables.remove(name);
        let files: Option<Vec<Vec<PathBuf>>> = items.iter().map(|item| files_named(item)).collect();
        for word in [format!("${name}"), format!("${{{name}}}")] {
            match &files {
                Some(files) => self.loops.insert(word, files.concat()),
                None => self.loops.remove(&word),
            };
        }
    }

    /// A name that is found nowhere is a builtin, a function, or a pattern of a `case`.
    fn find_program(&self, name: &str) -> Option<PathBuf> {
        let own_path = self.variables.get("PATH").map_or("", String::as_str);
        let folders = own_path
            .split(':')
            .filter(|folder| folder.starts_with('/'))
            .chain(LOCAL_FOLDERS);
        folders
            .map(|folder| Path::new(folder).join(name))
            .find(|file| is_executable(file))
    }
}

impl Walk {
    fn unread(&mut self, sentence: String) {
        self.events.push(Event::Unread(sentence));
    }

    fn not_followed(&mut self, script: &Path, what: &str) {
        self.unread(format!(
            "{} runs `{what:.60}`, which was not followed",
            script.display()
        ));
    }

    fn file(&mut self, path: &Path, arguments: &[String], scope: &mut Scope) {
        if self.open.iter().any(|open| open == path) {
            return;
        }
        // A folder may have our hook as a link.
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        if let Some(hook) = invocation::hook_script(&target.to_string_lossy()) {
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
        let folder = path.parent().unwrap_or(path).display().to_string();
        let outer_folder = scope.variables.insert(OWN_FOLDER.to_owned(), folder);
        scope.variables.extend(
            (1..)
                .map(|number: u32| number.to_string())
                .zip(arguments.iter().cloned()),
        );
        self.open.push(path.to_owned());
        for command in shell::commands(&text) {
            if is_shell {
                self.command(path, &command, scope);
            } else if shell::sets_mode(&command) {
                self.events.push(Event::SetsMode(path.to_owned()));
            }
        }
        self.open.pop();
        scope
            .variables
            .extend(outer_folder.map(|folder| (OWN_FOLDER.to_owned(), folder)));
    }

    fn command(&mut self, script: &Path, command: &[String], scope: &mut Scope) {
        let command: Vec<String> = command
            .iter()
            .map(|word| shell::expand(word, &scope.variables))
            .collect();
        for (name, value) in command.iter().filter_map(|word| shell::assignment(word)) {
            scope.variables.insert(name.to_owned(), value.to_owned());
        }
        match invocation::of(&command) {
            Invocation::Nothing => {}
            Invocation::SetsMode => self.events.push(Event::SetsMode(script.to_owned())),
            Invocation::Hook(hook) => self.events.push(Event::RunsHook(hook)),
            Invocation::Loop(name, items) => scope.begin_loop(name, items),
            Invocation::Sources(file, arguments) => self.sourced(script, file, arguments, scope),
            Invocation::RunsFolders(arguments) => self.folders(script, arguments),
            Invocation::Runs(program, arguments) => self.program(script, program, arguments, scope),
            Invocation::Opaque => {
                self.not_followed(script, &shell::from_program(&command).join(" "))
            }
        }
    }

    fn sourced(&mut self, script: &Path, word: &str, arguments: &[String], scope: &mut Scope) {
        match scope.loops.get(word).cloned() {
            Some(files) => files
                .iter()
                .for_each(|file| self.file(file, arguments, scope)),
            None if word.starts_with('/') && !word.contains('$') => {
                self.file(Path::new(word), arguments, scope)
            }
            None => self.not_followed(script, word),
        }
    }

    fn each_executable(&mut self, files: &[PathBuf]) {
        for file in files.iter().filter(|file| is_executable(file)) {
            self.file(file, &[], &mut Scope::default());
        }
    }

    fn folders(&mut self, script: &Path, arguments: &[String]) {
        for word in arguments
            .iter()
            .filter(|word| !word.starts_with('-') && !word.contains('>'))
        {
            match files_named(word) {
                Some(files) => self.each_executable(&files),
                None => self.not_followed(script, word),
            }
        }
    }

    fn program(&mut self, script: &Path, program: &str, arguments: &[String], scope: &Scope) {
        if let Some(files) = scope.loops.get(program) {
            return self.each_executable(files);
        }
        let path = match program {
            _ if program.contains('$') => return self.not_followed(script, program),
            _ if program.starts_with('/') => Some(PathBuf::from(program)),
            _ if program.contains('/') => return self.not_followed(script, program),
            name => scope.find_program(name),
        };
        let is_the_systems = |path: &PathBuf| {
            SYSTEM_FOLDERS
                .iter()
                .any(|folder| path.parent() == Some(Path::new(folder)))
        };
        let Some(path) = path.filter(|path| !is_the_systems(path)) else {
            return;
        };
        self.file(&path, arguments, &mut Scope::default());
        // A script of the site's that is given such a folder is there to run it.
        for folder in arguments
            .iter()
            .filter(|word| word.trim_end_matches('/').ends_with(".d"))
        {
            self.each_executable(&files_named(folder).unwrap_or_default());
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
            ("@/run @/parts.d", &["unread", "50-mode sets", "prolog"]),
            ("rm -f @/parts.d/lock; ls @", &[]),
            ("for file in @/parts.d/*; do cat $file; done", &[]),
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
            ("/bin/bash -e @/set", &["set sets"]),
            ("sudo -u root @/set", &["set sets"]),
            ("PATH=@:$PATH; set", &["set sets"]),
            (
                "cat <<-'END' >/dev/null\n\tdon't\n\tEND\n@/set",
                &["set sets"],
            ),
            ("for part in @/se?; do $part; done", &["set sets"]),
            ("echo $((1 << 2))\n@/set", &["set sets"]),
            ("echo don't\n@/set", &["unread"]),
            ("run-parts $DIR", &["unread"]),
            ("cd @; run-parts parts.d", &["unread"]),
            ("cd @/..; parts/50", &["unread"]),
            ("find @ -type f -exec {} \\;", &["unread"]),
            ("python3.11 @/python", &["unread"]),
            ("flock /run/lock @/set", &["unread"]),
            ("bash -ec \"$text\"", &["unread"]),
            ("nvidia-smi $OPTIONS", &["unread"]),
            ("nvidia-smi -i $gpu -pm 1", &[]),
            (
                "[ -x /usr/libexec/gpu-mode/prolog ] || logger gpu-mode prolog",
                &[],
            ),
        ] {
            let others = [
                ("settings", "TOOL=nvidia-smi"),
                ("binary", "\0"),
                ("set", "nvidia-smi -c 3"),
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
