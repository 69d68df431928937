//! The part of `node.json` that the daemon reads. The helper writes that file when slurmd starts.

use std::path::Path;

use gpu_mode_job::{NODE_FILE, files};
use serde::Deserialize;

use crate::allocation::Layout;
use crate::util::short_hostname;

#[derive(Deserialize)]
pub struct StoredNode {
    /// Empty while it is not known which name the controller gave a `slurmd -F`.
    name: String,
    pub layout: Layout,
}

impl StoredNode {
    pub fn load(run_dir: &Path) -> Option<StoredNode> {
        let bytes = files::read_trusted(&run_dir.join(NODE_FILE)).ok()??;
        serde_json::from_slice(&bytes).ok()
    }
}

/// Slurm's name for this node, or the host's own while that is not known.
pub fn node_name(run_dir: &Path) -> String {
    match StoredNode::load(run_dir) {
        Some(node) if !node.name.is_empty() => node.name,
        _ => short_hostname(),
    }
}
