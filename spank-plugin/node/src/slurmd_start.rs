//! When slurmd starts: has the helper record what slurmd knows of this node.

use std::path::Path;
use std::time::Duration;

use gpu_mode_job::plugin_args::Args;
use gpu_mode_job::{NODE_FILE, RUN_DIR};

use crate::Host;
use crate::helper;
use gpu_mode_job::exit::Exit;

/// How long slurmd's start may be held up. Past it, the first job's prolog records the GRES list
/// instead.
const RECORD_LIMIT: Duration = Duration::from_secs(45);

pub fn starts(host: &dyn Host, args: &Args) {
    for word in &args.not_understood {
        host.log_error(&format!(
            "gpu-mode: ignoring the plugin argument '{word}'; see gpu-mode(1)"
        ));
    }
    let _ = std::fs::remove_file(Path::new(RUN_DIR).join(NODE_FILE));
    let program = helper::program(host, args);
    match helper::run(host, &program, &["record-node"], RECORD_LIMIT) {
        Ok(Exit::Tell(cause)) | Err(cause) => host.log_error(&format!("gpu-mode: {cause}")),
        Ok(_) => {}
    }
}
