//! A release of Slurm, such as 24.11.

use std::fmt;
use std::io;
use std::process::Command;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::program;

const LIMIT: Duration = Duration::from_secs(5);

/// The year and the month.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Release(pub u32, pub u32);

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}", self.0, self.1)
    }
}

impl Release {
    fn parse(version: &str) -> Option<Release> {
        let mut numbers = version.split('.');
        Some(Release(
            numbers.next()?.parse().ok()?,
            numbers.next()?.parse().ok()?,
        ))
    }

    /// Asks one of Slurm's programs, with `-V`.
    pub fn of(mut program: Command) -> io::Result<Release> {
        let name = program.get_program().to_string_lossy().into_owned();
        program.arg("-V");
        let output = program::output(program, LIMIT)?;
        // Warnings about the configuration come first.
        let release = output
            .lines()
            .last()
            .unwrap_or_default()
            .split_whitespace()
            .find_map(Release::parse);
        release.ok_or_else(|| io::Error::other(format!("{name} -V is not understood")))
    }
}
