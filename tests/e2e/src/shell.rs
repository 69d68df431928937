//! Commands and what they printed.
//!
//! The types keep a check from passing on nothing. A test gets at a command's text
//! only by saying how the command was to end, and can say what the text lacks only after it has
//! found something that the text has.

use std::marker::PhantomData;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

/// Any command of a script that fails is the script's failure, also inside a pipeline.
const STRICT: &str = "exec 2>&1; set -e -o pipefail";

/// The exit status of a Rust program that has panicked.
const PANICKED: i32 = 101;
/// The shell's exit statuses for a program that cannot be run, is missing, or died of a standard
/// signal. Higher ones are left out, because `srun` can exit with one of Slurm's error numbers.
const NEVER_FINISHED: std::ops::RangeInclusive<i32> = 126..=159;

const RELINQUISHING: &str = ": Relinquishing job allocation ";
/// What `srun` and `salloc` say while all is well, and only if the machine is slow enough.
const PROGRESS: [&str; 9] = [
    " queued and waiting for resources",
    " has been allocated resources",
    ": Pending job allocation ",
    ": Granted job allocation ",
    RELINQUISHING,
    ": Waiting for resource configuration",
    " are ready for job",
    " step creation temporarily disabled, retrying",
    ": Step created for ",
];

/// A command that has ended, in a way that the test has not looked at yet.
#[derive(Debug)]
#[must_use = "say how the command was to end"]
pub struct Ended {
    /// `None` if a signal ended it.
    code: Option<i32>,
    output: Output,
}

/// Standard output and error together, or a file, trimmed.
#[derive(Debug)]
pub struct Output<State = Unmatched> {
    source: String,
    pub text: String,
    state: PhantomData<State>,
}

/// Nothing has been found in the text so far, so it may be empty.
#[derive(Debug)]
pub struct Unmatched;

/// The text is known to have something that the test expected.
#[derive(Debug)]
pub struct Matched;

impl Ended {
    /// Runs `script` with the `bash -c` that `launcher` ends in.
    pub fn of(mut launcher: Command, script: &str) -> Ended {
        let output = launcher
            .arg(format!("{STRICT}\n{script}"))
            .stdin(Stdio::null())
            .output()
            .unwrap();
        let printed = [output.stdout, output.stderr].concat();
        Ended {
            code: output.status.code(),
            output: Output::new(&format!("`{script}`"), &String::from_utf8_lossy(&printed)),
        }
    }

    #[track_caller]
    fn wrong_end(&self) -> ! {
        let end = self.code.map_or("a signal".into(), |code| code.to_string());
        let Output { source, text, .. } = &self.output;
        panic!("{source} ended with {end}:\n{text}")
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Output {
        if self.code != Some(code) {
            self.wrong_end();
        }
        self.output
    }

    #[track_caller]
    pub fn ok(self) -> Output {
        self.exits(0)
    }

    /// The command ran to its end and reported a failure. A crash does not count.
    #[track_caller]
    #[must_use = "say why the command was to fail"]
    pub fn fails(self) -> Output {
        if self.code == Some(0) {
            self.wrong_end();
        }
        self.result().unwrap_err()
    }

    /// For a command that may succeed or fail. A crash still fails the test.
    #[track_caller]
    pub fn result(self) -> Result<Output, Output> {
        match self.code {
            Some(0) => Ok(self.output),
            Some(code) if code != PANICKED && !NEVER_FINISHED.contains(&code) => Err(self.output),
            _ => self.wrong_end(),
        }
    }

    /// For a command that is repeated until it succeeds.
    #[track_caller]
    #[must_use]
    pub fn succeeded(self) -> bool {
        self.result().is_ok()
    }
}

fn is_progress(line: &str) -> bool {
    let said = line.strip_prefix("srun").or(line.strip_prefix("salloc"));
    said.is_some_and(|said| {
        said.starts_with(": ")
            && !said.contains("error")
            && PROGRESS.iter().any(|part| said.contains(part))
    })
}

fn is_revocation(line: &str) -> bool {
    line.starts_with("salloc: Job allocation ") && line.ends_with(" has been revoked.")
}

impl Output {
    pub(crate) fn new(source: &str, text: &str) -> Output {
        Output {
            source: source.to_owned(),
            text: text.trim().to_owned(),
            state: PhantomData,
        }
    }
}

impl<State> Output<State> {
    fn matched(self) -> Output<Matched> {
        Output {
            source: self.source,
            text: self.text,
            state: PhantomData,
        }
    }

    #[track_caller]
    fn require(&self, holds: bool, complaint: &str) {
        assert!(holds, "{} {complaint}:\n{}", self.source, self.text);
    }

    #[track_caller]
    pub fn has(self, part: &str) -> Output<Matched> {
        assert!(!part.is_empty(), "every text has the empty one");
        self.require(self.text.contains(part), &format!("lacks `{part}`"));
        self.matched()
    }

    #[track_caller]
    pub fn has_once(self, part: &str) -> Output<Matched> {
        let count = self.text.matches(part).count();
        self.require(count == 1, &format!("has `{part}` {count} times"));
        self.matched()
    }

    /// Compares all that was printed, apart from Slurm's reports of progress such as "job 1 queued".
    #[track_caller]
    pub fn is(self, expected: &str) -> Self {
        let mut lines: Vec<&str> = self.text.lines().filter(|it| !is_progress(it)).collect();
        // The controller's confirmation may still reach an salloc that has given its job back.
        if self.text.contains(RELINQUISHING) {
            lines.retain(|line| !is_revocation(line));
        }
        let is_equal = lines.join("\n") == expected;
        self.require(is_equal, &format!("is not\n{expected}\nbut"));
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.text)
            .unwrap_or_else(|error| panic!("{}: {error}:\n{}", self.source, self.text))
    }
}

impl Output<Matched> {
    #[track_caller]
    pub fn lacks(self, part: &str) -> Self {
        self.require(!self.text.contains(part), &format!("has `{part}`"));
        self
    }

    #[track_caller]
    pub fn lacks_line(self, line: &str) -> Self {
        let is_absent = self.text.lines().all(|it| it != line);
        self.require(is_absent, &format!("has the line `{line}`"));
        self
    }
}

/// Runs a script outside any cluster, in the repository.
pub fn host(script: &str) -> Ended {
    let mut bash = Command::new("bash");
    bash.arg("-c")
        .current_dir(crate::repository())
        .env_remove("MAKEFLAGS")
        .env_remove("MAKELEVEL");
    // Under sudo, what is built in the repository should still belong to the user.
    let id = |name| std::env::var(name).ok()?.parse().ok();
    if let (Some(uid), Some(gid)) = (id("SUDO_UID"), id("SUDO_GID")) {
        bash.uid(uid).gid(gid);
    }
    Ended::of(bash, script)
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;

    fn run(script: &str) -> Ended {
        let mut bash = Command::new("bash");
        bash.arg("-c");
        Ended::of(bash, script)
    }

    #[test]
    fn a_failure_anywhere_in_a_script_is_the_scripts() {
        run("echo before; false; echo after").exits(1).is("before");
        run("sh -c 'echo early; exit 3' | cat").exits(3).is("early");
    }

    #[test]
    fn a_crash_or_a_missing_program_is_not_the_failure_that_a_test_expects() {
        run("echo refused; exit 1").fails().is("refused");
        run("echo invalid job credential; exit 164")
            .fails()
            .has("credential");
        for script in [
            "true",
            "exit 101",
            "no-such-program",
            "kill -KILL $$",
            "sh -c 'kill -SEGV $$'; true",
        ] {
            assert!(catch_unwind(|| run(script).fails()).is_err(), "{script}");
        }
    }

    #[test]
    fn only_slurms_reports_of_progress_are_left_out_of_a_comparison() {
        let passes = |text: &str| catch_unwind(|| Output::new("a job", text).is("ran")).is_ok();
        assert!(passes("srun: job 1 queued and waiting for resources\nran"));
        assert!(passes(
            "ran\nsalloc: Relinquishing job allocation 1\nsalloc: Job allocation 1 has been revoked."
        ));
        for line in [
            "srun: error: n1: task 0: Exited with exit code 1",
            "srun: Force Terminated job 1",
            "srun: gpu-mode: n1: a notice",
            "salloc: Job allocation 1 has been revoked.",
        ] {
            assert!(!passes(&format!("ran\n{line}")), "{line}");
        }
    }
}
