//! What one command of a site's script means for compute modes. These are pure functions.

use super::shell;

/// These run the file that is named after them.
pub const SHELLS: [&str; 7] = [".", "source", "sh", "bash", "dash", "ksh", "zsh"];
/// These run other programs, or code that is not a shell's. A version may follow the name.
const RUNNERS: [&str; 20] = [
    "ansible",
    "at",
    "chroot",
    "clush",
    "eval",
    "flock",
    "lua",
    "make",
    "nhc",
    "nsenter",
    "parallel",
    "pdsh",
    "perl",
    "python",
    "ruby",
    "runuser",
    "ssh",
    "su",
    "systemd-run",
    "xargs",
];

#[derive(Debug, PartialEq, Eq)]
pub enum Invocation<'a> {
    Nothing,
    SetsMode,
    /// `prolog` or `epilog`.
    Hook(&'static str),
    /// A shell reads this file, with these arguments.
    Sources(&'a str, &'a [String]),
    /// `run-parts` or its like runs the scripts in the folders among these.
    RunsFolders(&'a [String]),
    /// A `for` gives this variable each of these words.
    Loop(&'a str, &'a [String]),
    Runs(&'a str, &'a [String]),
    /// It may run anything.
    Opaque,
}

pub fn hook_script(path: &str) -> Option<&'static str> {
    ["prolog", "epilog"]
        .into_iter()
        .find(|hook| path.ends_with(&format!("/gpu-mode/{hook}")))
}

fn is_runner(name: &str, arguments: &[String]) -> bool {
    let without_version = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    let finds_and_runs = name == "find"
        && arguments
            .iter()
            .any(|word| word.starts_with("-exec") || word.starts_with("-ok"));
    finds_and_runs || RUNNERS.contains(&without_version.trim_end_matches("-playbook"))
}

/// Whether a variable that is not known stands where an option could.
fn may_hide_options(arguments: &[String]) -> bool {
    let previous = |at: usize| at.checked_sub(1).map(|before| arguments[before].as_str());
    (0..arguments.len()).any(|at| {
        arguments[at].starts_with('$') && !matches!(previous(at), Some("-i" | "--id" | ">" | ">>"))
    })
}

fn of_shell(arguments: &[String]) -> Invocation<'_> {
    let options = arguments
        .iter()
        .take_while(|word| word.starts_with('-'))
        .count();
    let has_command_text = arguments[..options]
        .iter()
        .any(|word| !word.starts_with("--") && word.contains('c'));
    match arguments[options..].split_first() {
        Some((file, rest)) if !has_command_text => Invocation::Sources(file, rest),
        _ => Invocation::Opaque,
    }
}

/// `command` has its known variables filled in.
pub fn of(command: &[String]) -> Invocation<'_> {
    let words = shell::from_program(command);
    let Some((program, arguments)) = words.split_first() else {
        return Invocation::Nothing;
    };
    let name = program.rsplit('/').next().unwrap_or_default();
    let may_be_nvidia_smi =
        program.starts_with('$') && program.to_ascii_lowercase().contains("smi");
    if shell::sets_mode(words) || (may_be_nvidia_smi && shell::are_arguments_to_set_mode(arguments))
    {
        return Invocation::SetsMode;
    }
    match (name, arguments) {
        ("gpu-mode", [hook, ..]) if hook == "prolog" => Invocation::Hook("prolog"),
        ("gpu-mode", [hook, ..]) if hook == "epilog" => Invocation::Hook("epilog"),
        ("nvidia-smi", _) if may_hide_options(arguments) => Invocation::Opaque,
        ("gpu-mode" | "nvidia-smi", _) => Invocation::Nothing,
        ("for", [variable, _, items @ ..]) => Invocation::Loop(variable, items),
        _ if SHELLS.contains(&name) => of_shell(arguments),
        _ if name.contains("run-parts") => Invocation::RunsFolders(arguments),
        _ if is_runner(name, arguments) => Invocation::Opaque,
        _ => Invocation::Runs(program, arguments),
    }
}
