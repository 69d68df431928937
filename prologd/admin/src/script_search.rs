//! Searches a site's scripts, and the files and folders that they name, for lines that set a compute
//! mode. Nothing is run, and no variable is filled in.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gpu_mode_slurm::slurmd::conf::Conf;
use gpu_mode_slurm::slurmd::plugstack;

const SIZE_LIMIT: u64 = 1 << 20;
const FILES_LIMIT: usize = 500;
/// The distribution's own programs set no modes by themselves, and the rest are no scripts.
const NOT_SEARCHED: [&str; 8] = [
    "/bin",
    "/dev",
    "/proc",
    "/sbin",
    "/sys",
    "/usr/bin",
    "/usr/sbin",
    "/var/log",
];
/// Commands that run nothing which they name.
const RUN_NOTHING: [&str; 6] = ["[", "[[", "echo", "logger", "printf", "test"];
const KEYWORDS: [&str; 9] = ["", "!", "do", "elif", "else", "exec", "if", "then", "{"];
const HOOKS: [&str; 2] = ["prolog", "epilog"];

#[derive(Debug, PartialEq, Eq)]
pub enum Found {
    SetsMode(PathBuf),
    /// One of [`HOOKS`].
    Hook(&'static str),
    /// A file that may be run, and why it could not be searched.
    Unread(PathBuf, String),
}

#[derive(Default)]
pub struct Search {
    /// In the order of the lines, with a named file in the place of its name.
    pub found: Vec<Found>,
    pub files_read: Vec<PathBuf>,
}

pub fn matching(pattern: &Path) -> Vec<PathBuf> {
    plugstack::matching(Path::new("/"), &pattern.to_string_lossy()).unwrap_or_default()
}

/// The scripts of one of slurm.conf's keys. A login node need not have the compute nodes' scripts.
pub fn scripts_of(conf: &Conf, key: &str) -> Vec<PathBuf> {
    let mut scripts = Vec::new();
    for pattern in conf.all(key).into_iter().map(|value| conf.path_of(value)) {
        let found = matching(&pattern);
        scripts.extend(if found.is_empty() {
            vec![pattern]
        } else {
            found
        });
    }
    scripts
}

/// The words of each command, roughly as a shell would part them, without quotes and comments.
fn commands(text: &str) -> Vec<Vec<String>> {
    let joined = text.replace("\\\n", " ").replace(['"', '\''], "");
    let words = |command: &str| {
        let words = command.split([' ', '\t', '\r', '(', '`', '=']);
        let words = words.filter(|word| !KEYWORDS.contains(word));
        words.map(str::to_owned).collect()
    };
    let code = joined.lines().filter(|line| !line.starts_with('#'));
    code.flat_map(|line| line.split(" #").next())
        .flat_map(|line| line.split([';', '&', '|']))
        .map(words)
        .collect()
}

fn runs_nothing(command: &[String]) -> bool {
    command
        .first()
        .is_some_and(|program| RUN_NOTHING.contains(&program.as_str()))
}

/// `nvidia-smi` may be in a variable such as `$SMI`. After a subcommand such as `pmon`, its `-c` is a
/// count.
fn is_set(command: &[String]) -> bool {
    let is_mode_option = |word: &String| {
        let is_short = word
            .strip_prefix("-c")
            .is_some_and(|rest| !rest.starts_with(char::is_lowercase));
        is_short || word == "--compute-mode"
    };
    let is_smi = |word: &String| word.to_lowercase().contains("smi");
    let has_options = command.iter().position(is_smi).is_some_and(|at| {
        let arguments = &command[at + 1..];
        arguments.iter().any(is_mode_option) && !arguments[0].starts_with(char::is_alphabetic)
    });
    let calls_nvml = |word: &String| word.contains("nvmlDeviceSetComputeMode");
    (has_options && !runs_nothing(command)) || command.iter().any(calls_nvml)
}

pub fn sets_mode(text: &str) -> bool {
    commands(text).iter().any(|command| is_set(command))
}

/// Whether a script has the path of our command or of our hooks' folder, perhaps for a variable.
pub fn names_our_files(text: &str) -> bool {
    let is_ours =
        |word: &String| word.ends_with("bin/gpu-mode") || word.contains("libexec/gpu-mode");
    commands(text).iter().flatten().any(is_ours)
}

/// The hook whose script this is.
fn hook_at(path: &Path) -> Option<&'static str> {
    HOOKS
        .into_iter()
        .find(|hook| path.ends_with(format!("gpu-mode/{hook}")))
}

/// The hook that a command runs, by our script or by `gpu-mode`, also through `timeout` or the like.
fn hook_run_by(command: &[String]) -> Option<&'static str> {
    if runs_nothing(command) {
        return None;
    }
    let by_script = command.iter().map(PathBuf::from);
    let by_command = command
        .windows(2)
        .map(|pair| Path::new(&pair[0]).join(&pair[1]));
    by_script.chain(by_command).find_map(|path| hook_at(&path))
}

fn is_executable(file: &Path) -> bool {
    file.metadata().is_ok_and(|it| it.mode() & 0o111 != 0)
}

/// Users choose what is in a folder such as /tmp.
fn is_searched(file: &Path) -> bool {
    let folder = file.parent().unwrap_or(file);
    file.is_file()
        && file.extension().is_none_or(|it| it != "log")
        && !NOT_SEARCHED.iter().any(|top| file.starts_with(top))
        && folder.metadata().is_ok_and(|it| it.mode() & 0o002 == 0)
}

/// The files that a word of this script names, itself or as a folder of scripts. A path that starts
/// with a variable is taken to start at the script's own folder.
fn files_named(word: &str, script: &Path) -> Vec<PathBuf> {
    let word = word.trim_end_matches(')');
    let path = match word.split_once('/') {
        None => return Vec::new(),
        Some(("", _)) => PathBuf::from(word),
        Some((start, rest)) if start.contains('$') => script.with_file_name(rest),
        Some(_) => script.with_file_name(word),
    };
    let mut files = matching(&path);
    if path.is_dir() {
        files = matching(&path.join("*"));
        files.retain(|file| is_executable(file));
    }
    files.retain(|file| is_searched(file));
    files
}

impl Search {
    pub fn of(scripts: &[PathBuf]) -> Search {
        let mut search = Search::default();
        scripts.iter().for_each(|script| search.file(script));
        search
    }

    fn read(&self, path: &Path) -> io::Result<String> {
        let metadata = path.metadata()?;
        if self.files_read.len() >= FILES_LIMIT {
            return Err(io::Error::other("there are too many scripts"));
        }
        let is_small = metadata.is_file() && metadata.len() <= SIZE_LIMIT;
        let text = is_small.then(|| gpu_mode_slurm::slurmd::conf::read_text(path));
        text.transpose()?
            .filter(|text| !text.contains('\0'))
            .ok_or_else(|| io::Error::other("it is not a script"))
    }

    fn file(&mut self, path: &Path) {
        // A folder may have our hook as a link.
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        if let Some(hook) = hook_at(&target) {
            return self.found.push(Found::Hook(hook));
        }
        if self.files_read.contains(&target) {
            return;
        }
        match self.read(path) {
            Ok(text) => {
                self.files_read.push(target);
                commands(&text)
                    .iter()
                    .for_each(|command| self.command(path, command));
            }
            // What cannot be run is data, such as a log that has grown large.
            Err(_) if path.exists() && !is_executable(path) => {}
            Err(error) => self
                .found
                .push(Found::Unread(path.to_owned(), error.to_string())),
        }
    }

    fn command(&mut self, script: &Path, command: &[String]) {
        if is_set(command) {
            return self.found.push(Found::SetsMode(script.to_owned()));
        }
        if let Some(hook) = hook_run_by(command) {
            return self.found.push(Found::Hook(hook));
        }
        // This command does not run our hook, and nvidia-smi is no script.
        let is_known =
            |word: &&String| hook_at(Path::new(word)).is_some() || word.ends_with("nvidia-smi");
        for word in command.iter().filter(|word| !is_known(word)) {
            files_named(word, script)
                .iter()
                .for_each(|file| self.file(file));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn only_a_command_that_sets_a_mode_counts() {
        for (script, expected) in [
            ("nvidia-smi -i 0 -c 3", true),
            ("/usr/bin/nvidia-smi -c3 >/dev/null 2>&1", true),
            ("nvidia-smi \\\n  --compute-mode=DEFAULT", true),
            ("command -v nvidia-smi && nvidia-smi -c 0", true),
            ("out=\"$(timeout 5 nvidia-smi -i $i -c 0)\"", true),
            ("ssh $node 'nvidia-smi -c 0'", true),
            ("os.execute(\"nvidia-smi -c \" .. mode)", true),
            ("\"${NVIDIA_SMI}\" -c 0\r\n", true),
            ("pynvml.nvmlDeviceSetComputeMode(gpu, 3)", true),
            ("nvidia-smi pmon -c 1", false),
            ("nvidia-smi -caa", false),
            ("nvidia-smi -L | grep -c GPU", false),
            ("true # nvidia-smi -c 0", false),
            ("#nvidia-smi -c 0", false),
            ("echo 'run nvidia-smi -c 0'", false),
        ] {
            assert_eq!(sets_mode(script), expected, "{script}");
        }
    }

    /// Searches `main`, in which `@` stands for its folder.
    fn story(main: &str) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("parts.d")).unwrap();
        for (name, text) in [
            ("main", main),
            ("binary", "\0"),
            ("trace.log", "+ nvidia-smi -c 3"),
            ("parts.d/50-mode", "nvidia-smi -c 3"),
            ("parts.d/90-ours", "exec /usr/bin/gpu-mode prolog"),
        ] {
            let path = folder.path().join(name);
            std::fs::write(&path, text.replace('@', folder.path().to_str().unwrap())).unwrap();
            std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o755)).unwrap();
        }
        let name = |path: PathBuf| path.file_name().unwrap().to_string_lossy().into_owned();
        let tell = |found| match found {
            Found::SetsMode(path) => format!("{} sets", name(path)),
            Found::Hook(hook) => hook.to_owned(),
            Found::Unread(path, _) => format!("{} unread", name(path)),
        };
        let search = Search::of(&[folder.path().join("main")]);
        search.found.into_iter().map(tell).collect()
    }

    #[test]
    fn named_files_and_folders_are_searched_in_their_order() {
        let parts = &["50-mode sets", "prolog"][..];
        for (main, expected) in [
            ("run-parts @/parts.d", parts),
            ("for part in @/parts.d/*; do \"$part\"; done", parts),
            (
                "for part in $(dirname \"$0\")/parts.d/*; do . $part; done",
                parts,
            ),
            ("DIR=@/parts.d\nrun-parts $DIR", parts),
            ("sudo -u root @/parts.d/50-mode", &["50-mode sets"]),
            ("@/binary", &["binary unread"]),
            ("@/main; /bin/true >/dev/null", &[]),
            ("/usr/libexec/gpu-mode/epilog", &["epilog"]),
            (
                "if ! /usr/libexec/gpu-mode/prolog; then exit 1; fi",
                &["prolog"],
            ),
            ("timeout 60 gpu-mode prolog", &["prolog"]),
            ("if [ -x /usr/libexec/gpu-mode/prolog ]; then :; fi", &[]),
            ("date >> @/trace.log", &[]),
            (
                "[ -x /usr/libexec/gpu-mode/prolog ] || logger gpu-mode prolog",
                &[],
            ),
        ] {
            assert_eq!(story(main), expected, "{main}");
        }
    }
}
