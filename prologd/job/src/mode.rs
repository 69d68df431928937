//! The modes that a job can ask for, their spellings, and the compute modes that the driver holds
//! for them.

use std::fmt;
use std::str::FromStr;

/// How much of a rejected value is repeated in the message.
const ECHO_LIMIT: usize = 32;

/// What a job asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(rename_all = "snake_case")
)]
pub enum JobMode {
    /// Many processes per GPU.
    P2p,
    /// One process per GPU.
    Exclusive,
    /// No compute.
    Prohibited,
    /// Many processes per GPU, through one MPS server that has it exclusively.
    Mps,
}

impl JobMode {
    pub const ALL: [JobMode; 4] = [
        JobMode::P2p,
        JobMode::Exclusive,
        JobMode::Prohibited,
        JobMode::Mps,
    ];

    /// The name that users type and see.
    pub fn name(self) -> &'static str {
        match self {
            JobMode::P2p => "p2p",
            JobMode::Exclusive => "exclusive",
            JobMode::Prohibited => "prohibited",
            JobMode::Mps => "mps",
        }
    }

    /// All that is accepted, in lower case and with `_` for `-`.
    pub fn spellings(self) -> &'static [&'static str] {
        match self {
            JobMode::P2p => &["p2p", "shared", "default", "0"],
            JobMode::Exclusive => &["exclusive", "exclusive_process", "3"],
            JobMode::Prohibited => &["prohibited", "2"],
            JobMode::Mps => &["mps"],
        }
    }

    /// What the driver has to hold for this mode.
    pub fn compute_mode(self) -> ComputeMode {
        match self {
            JobMode::P2p => ComputeMode::Default,
            JobMode::Exclusive | JobMode::Mps => ComputeMode::ExclusiveProcess,
            JobMode::Prohibited => ComputeMode::Prohibited,
        }
    }
}

/// What the driver holds for a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(rename_all = "snake_case")
)]
pub enum ComputeMode {
    #[cfg_attr(feature = "serde", serde(rename = "p2p"))]
    Default,
    #[cfg_attr(feature = "serde", serde(rename = "exclusive"))]
    ExclusiveProcess,
    Prohibited,
}

impl ComputeMode {
    pub const ALL: [ComputeMode; 3] = [
        ComputeMode::Default,
        ComputeMode::ExclusiveProcess,
        ComputeMode::Prohibited,
    ];

    /// The name that users see, and that the ledger stores.
    pub fn name(self) -> &'static str {
        match self {
            ComputeMode::Default => "p2p",
            ComputeMode::ExclusiveProcess => "exclusive",
            ComputeMode::Prohibited => "prohibited",
        }
    }

    /// NVML's name, which the audit log uses for what a GPU was in.
    pub fn nvml_name(self) -> &'static str {
        match self {
            ComputeMode::Default => "default",
            ComputeMode::ExclusiveProcess => "exclusive_process",
            ComputeMode::Prohibited => "prohibited",
        }
    }

    /// Takes either name.
    pub fn named(name: &str) -> Option<ComputeMode> {
        ComputeMode::ALL
            .into_iter()
            .find(|mode| mode.name() == name || mode.nvml_name() == name)
    }
}

impl fmt::Display for ComputeMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Display for JobMode {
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
            "'{}' is not a GPU mode{}; use p2p (many processes per GPU), exclusive (one process \
             per GPU) or, where the site allows them, mps or prohibited",
            self.echo, self.hint
        )
    }
}

impl std::error::Error for BadMode {}

impl FromStr for JobMode {
    type Err = BadMode;

    fn from_str(text: &str) -> Result<Self, BadMode> {
        let plain = text.trim().to_ascii_lowercase().replace('-', "_");
        if let Some(mode) = JobMode::ALL
            .into_iter()
            .find(|mode| mode.spellings().contains(&&*plain))
        {
            return Ok(mode);
        }
        let hint = match plain.as_str() {
            "1" | "exclusive_thread" => {
                ": NVIDIA removed the exclusive-thread mode, and exclusive replaces it"
            }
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
            (JobMode::P2p, &["p2p", "P2P", "shared", "Default", "0"][..]),
            (
                JobMode::Exclusive,
                &["exclusive", "EXCLUSIVE_PROCESS", "exclusive-process", "3"],
            ),
            (JobMode::Prohibited, &["prohibited", "2"]),
        ] {
            for spelling in spellings
                .iter()
                .chain(&[mode.name(), mode.compute_mode().nvml_name()])
            {
                assert_eq!(spelling.parse(), Ok(mode), "{spelling}");
            }
        }
    }

    #[test]
    fn near_misses_get_their_own_hint() {
        for (text, hint) in [
            ("1", "removed"),
            ("Exclusive-Thread", "removed"),
            ("", "use p2p"),
        ] {
            assert!(
                text.parse::<JobMode>()
                    .unwrap_err()
                    .to_string()
                    .contains(hint),
                "{text}"
            );
        }
    }

    #[test]
    fn junk_is_echoed_short_and_harmless() {
        let message = format!("a\n\x1b\"$(x){}", "y".repeat(999))
            .parse::<JobMode>()
            .unwrap_err()
            .to_string();
        assert!(
            message.starts_with(&format!("'a?????x?{}' is not", "y".repeat(24))),
            "{message}"
        );
    }
}
