//! `/etc/gpu-mode/prologd.toml`.

pub mod deadlines;
pub mod file;
mod parse;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use gpu_mode_job::files;
use serde::{Deserialize, Serialize};

use crate::policy::Policy;
pub use parse::{KEYS, Mistake, rule_keys};

pub const CONFIG_PATH: &str = "/etc/gpu-mode/prologd.toml";

/// The site's choice, by `nvml_sees`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sees {
    /// Each child is kept to the GPUs that its request needs.
    Own,
    All,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub policy: Policy,
    pub nvml_timeout: Duration,
    pub nvml_sees: Sees,
    /// `%n` stands for the node's name, here and in `metrics_path`.
    pub audit_path: String,
    pub metrics_path: Option<String>,
    pub slurm_prefix: Option<PathBuf>,
    /// Of the file, if this was loaded from the node's.
    pub sha256: Option<String>,
}

impl Default for Config {
    fn default() -> Config {
        Config {
            policy: Policy::default(),
            nvml_timeout: Duration::from_secs(60),
            nvml_sees: Sees::Own,
            audit_path: "/var/log/gpu-mode/audit.jsonl".to_owned(),
            metrics_path: None,
            slurm_prefix: None,
            sha256: None,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error(transparent)]
    File(#[from] io::Error),
    #[error("{}", crate::util::join(.1.iter().map(|mistake| mistake.at(.0)), "\n"))]
    Mistakes(PathBuf, Vec<Mistake>),
}

/// Fails if anyone but root could have written the file, or could replace it.
pub fn check_ownership(path: &Path) -> io::Result<()> {
    for path in path.parent().into_iter().chain([path]) {
        if let Ok(metadata) = fs::metadata(path) {
            files::check_trusted(path, &metadata)?;
        }
    }
    Ok(())
}

/// Fills in `%n`.
pub fn for_node(template: &str, node: &str) -> PathBuf {
    template.replace("%n", &node.replace('/', "_")).into()
}

impl Config {
    /// The node's configuration. No file means the defaults.
    pub fn load() -> Result<Config, ConfigError> {
        let path = Path::new(CONFIG_PATH);
        check_ownership(path)?;
        let opened = files::open_trusted(path)?;
        let bytes = opened.map_or(Ok(Vec::new()), |file| file::read(file, path))?;
        let config = Config::parse(&bytes)
            .map_err(|mistakes| ConfigError::Mistakes(path.to_owned(), mistakes))?;
        Ok(Config {
            sha256: Some(file::sha256(&bytes)),
            ..config
        })
    }
}
