//! Commands and what they printed.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

/// Standard output and error together, trimmed.
#[derive(Debug)]
pub struct Output {
    pub command: String,
    pub code: i32,
    pub text: String,
}

impl Output {
    /// Runs `script` with the bash that `launcher` ends in.
    pub(crate) fn of(mut launcher: Command, script: &str) -> Output {
        let output = launcher
            .arg("-c")
            .arg(format!("exec 2>&1\n{script}"))
            .stdin(Stdio::null())
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
            .trim()
            .to_owned();
        Output {
            command: script.to_owned(),
            code: output.status.code().unwrap_or(-1),
            text,
        }
    }

    #[track_caller]
    pub fn ok(self) -> Output {
        assert_eq!(self.code, 0, "`{}` failed:\n{}", self.command, self.text);
        self
    }

    #[track_caller]
    pub fn fails(self) -> Output {
        assert!(
            self.code != 0 && self.code != 137,
            "`{}` ended with {}:\n{}",
            self.command,
            self.code,
            self.text
        );
        self
    }

    #[track_caller]
    pub fn has(self, part: &str) -> Output {
        assert!(
            self.text.contains(part),
            "`{}` did not print `{part}`:\n{}",
            self.command,
            self.text
        );
        self
    }

    #[track_caller]
    pub fn has_once(self, part: &str) -> Output {
        assert_eq!(
            self.text.matches(part).count(),
            1,
            "`{part}` from `{}`:\n{}",
            self.command,
            self.text
        );
        self
    }

    #[track_caller]
    pub fn lacks_line(self, line: &str) -> Output {
        assert!(
            self.text.lines().all(|it| it != line),
            "`{}` printed `{line}`:\n{}",
            self.command,
            self.text
        );
        self
    }

    #[track_caller]
    pub fn lacks(self, part: &str) -> Output {
        assert!(
            !self.text.contains(part),
            "`{}` printed `{part}`:\n{}",
            self.command,
            self.text
        );
        self
    }

    /// Compares all that was printed, apart from Slurm's own remarks such as "job 1 queued".
    #[track_caller]
    pub fn is(self, expected: &str) -> Output {
        let chatter = |line: &str| {
            ["srun: ", "salloc: "].iter().any(|it| line.starts_with(it))
                && !line.contains("gpu-mode")
        };
        let lines: Vec<&str> = self.text.lines().filter(|line| !chatter(line)).collect();
        assert_eq!(
            lines.join("\n"),
            expected,
            "from `{}`:\n{}",
            self.command,
            self.text
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.text)
            .unwrap_or_else(|error| panic!("`{}`: {error}:\n{}", self.command, self.text))
    }
}

/// Runs a script outside any cluster, in the repository.
pub fn host(script: &str) -> Output {
    let mut bash = Command::new("bash");
    bash.current_dir(crate::repository())
        .env_remove("MAKEFLAGS")
        .env_remove("MAKELEVEL");
    // Under sudo, what is built in the repository should still belong to the user.
    let id = |name| std::env::var(name).ok()?.parse().ok();
    if let (Some(uid), Some(gid)) = (id("SUDO_UID"), id("SUDO_GID")) {
        bash.uid(uid).gid(gid);
    }
    Output::of(bash, script)
}
