//! The compute modes that a job can ask for, and their spellings.

use std::fmt;
use std::str::FromStr;

/// How much of a rejected value is repeated in the message.
const ECHO_LIMIT: usize = 32;

/// A GPU compute mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    /// NVML's DEFAULT: many processes per GPU.
    P2p,
    /// NVML's EXCLUSIVE_PROCESS: one process per GPU.
    Exclusive,
    /// NVML's PROHIBITED: no compute.
    Prohibited,
}

impl Mode {
    pub const ALL: [Mode; 3] = [Mode::P2p, Mode::Exclusive, Mode::Prohibited];

    /// The name that users type and see.
    pub fn name(self) -> &'static str {
        match self {
            Mode::P2p => "p2p",
            Mode::Exclusive => "exclusive",
            Mode::Prohibited => "prohibited",
        }
    }

    /// NVML's name, which the audit log uses for what a GPU was in.
    pub fn nvml_name(self) -> &'static str {
        match self {
            Mode::P2p => "default",
            Mode::Exclusive => "exclusive_process",
            Mode::Prohibited => "prohibited",
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A value that names no mode. The message is safe for any log or command line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadMode {
    echo: String,
    hint: &'static str,
}

impl fmt::Display for BadMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "'{}' is not a GPU mode{}; use p2p (many processes per GPU), exclusive (one process per GPU) or, \
             where the site allows it, prohibited",
            self.echo, self.hint
        )
    }
}

impl std::error::Error for BadMode {}

impl FromStr for Mode {
    type Err = BadMode;

    fn from_str(text: &str) -> Result<Self, BadMode> {
        let hint = match text.trim().to_ascii_lowercase().replace('-', "_").as_str() {
            "p2p" | "shared" | "default" | "0" => return Ok(Mode::P2p),
            "exclusive" | "exclusive_process" | "3" => return Ok(Mode::Exclusive),
            "prohibited" | "2" => return Ok(Mode::Prohibited),
            "1" | "exclusive_thread" => {
                ": NVIDIA removed the exclusive-thread mode, and exclusive replaces it"
            }
            "mps" => ": MPS is a service, which you get with --gres=mps:N or start in your job",
            _ => "",
        };
        let harmless = |c: char| {
            if c.is_ascii_alphanumeric() || "_-.".contains(c) {
                c
            } else {
                '?'
            }
        };
        Err(BadMode {
            echo: text.chars().take(ECHO_LIMIT).map(harmless).collect(),
            hint,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_documented_spelling_is_accepted() {
        for (mode, spellings) in [
            (Mode::P2p, &["p2p", "P2P", "shared", "Default", "0"][..]),
            (
                Mode::Exclusive,
                &["exclusive", "EXCLUSIVE_PROCESS", "exclusive-process", "3"],
            ),
            (Mode::Prohibited, &["prohibited", "2"]),
        ] {
            for spelling in spellings.iter().chain(&[mode.name(), mode.nvml_name()]) {
                assert_eq!(spelling.parse(), Ok(mode), "{spelling}");
            }
        }
    }

    #[test]
    fn near_misses_get_their_own_hint() {
        for (text, hint) in [
            ("1", "removed"),
            ("Exclusive-Thread", "removed"),
            ("mps", "--gres=mps"),
            ("", "use p2p"),
        ] {
            assert!(
                text.parse::<Mode>().unwrap_err().to_string().contains(hint),
                "{text}"
            );
        }
    }

    #[test]
    fn junk_is_echoed_short_and_harmless() {
        let message = format!("a\n\x1b\"$(x){}", "y".repeat(999))
            .parse::<Mode>()
            .unwrap_err()
            .to_string();
        assert!(
            message.starts_with(&format!("'a?????x?{}' is not", "y".repeat(24))),
            "{message}"
        );
    }
}
