//! Counts the hooks that the daemon did not answer. The daemon cannot count those, so the helper
//! does, in a file that lasts until the next boot.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use gpu_mode_job::files;

use crate::config::{self, Config};
use crate::node::node_name;

/// Has one byte for each, so that hooks need no lock.
const FILE: &str = "unanswered";
const METRIC: &str = "gpu_mode_unanswered_hooks_total";

pub fn count(run_dir: &Path) -> u64 {
    run_dir
        .join(FILE)
        .metadata()
        .map_or(0, |metadata| metadata.len())
}

/// Its lines in the metrics file.
pub fn metric(count: u64) -> String {
    let help = "Prologs, steps and epilogs that prologd did not answer, since the boot.";
    format!("# HELP {METRIC} {help}\n# TYPE {METRIC} counter\n{METRIC} {count}\n")
}

/// Counts one more. The metrics file shows it at once, since the daemon may stay away.
pub fn add_one(run_dir: &Path) -> io::Result<()> {
    let mut counter = OpenOptions::new()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(run_dir.join(FILE))?;
    counter.write_all(b".")?;
    let config = Config::load().map_err(io::Error::other)?;
    let Some(template) = config.metrics_path else {
        return Ok(());
    };
    let path = config::for_node(&template, &node_name(run_dir));
    // The folder may be node_exporter's, so only a file of root's is passed on.
    let old = files::read_trusted(&path)
        .ok()
        .flatten()
        .unwrap_or_default();
    let old = String::from_utf8_lossy(&old);
    let others = old
        .split_inclusive('\n')
        .filter(|line| line.contains("gpu_mode_") && !line.contains(METRIC));
    let text = others.collect::<String>() + &metric(count(run_dir));
    files::replace(&path, text.as_bytes(), 0o644)
}
