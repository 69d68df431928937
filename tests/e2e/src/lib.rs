//! A throwaway cluster of real slurmctld, slurmd and munge, with gpu-mode as `make install` installs it. Only the GPU
//! driver is simulated. `make stage` prepares what it runs.

mod cluster;
mod job;
mod node;
mod shell;
mod spec;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use job::Job;
pub use node::Node;
pub use shell::{Output, host};
pub use spec::{Spec, uuid};

/// The Slurm releases, oldest first. They compare as text.
pub const RELEASES: [Release; 3] = ["22.05", "24.11", "26.05"];
pub type Release = &'static str;

/// Generous, because many clusters share two cores. Nothing is asserted about speed.
const PATIENCE: Duration = Duration::from_secs(60);

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().to_owned()
}

pub fn target_dir() -> PathBuf {
    std::env::var_os("CARGO_TARGET_DIR").map_or_else(|| repository().join("target"), PathBuf::from)
}

/// The Debian root that has this release of Slurm.
pub fn root(release: Release) -> PathBuf {
    PathBuf::from(std::env::var_os("GPU_MODE_TEST_CACHE").unwrap_or("/var/cache/gpu-mode-test".into())).join(release)
}

/// What `make install` made for a release, or the test `tools`.
pub fn staged(name: &str) -> PathBuf {
    target_dir().join("stage").join(name)
}

/// Slurm's plugin folder inside the cluster.
pub fn plugin_dir() -> String {
    format!("/usr/lib/{}-linux-gnu/slurm-wlm", std::env::consts::ARCH)
}

/// The first code block after a heading of the docs, so that what is documented is what is tested.
pub fn documented(file: &str, heading: &str) -> String {
    let text = std::fs::read_to_string(repository().join(file)).unwrap();
    let block =
        text.split_once(&format!("# {heading}\n")).and_then(|(_, rest)| rest.split("```").nth(1)?.split_once('\n'));
    block.unwrap_or_else(|| panic!("{file} has no code under `{heading}`")).1.to_owned()
}

/// The release named on the command line.
pub fn release_argument() -> Release {
    let named = std::env::args().nth(1).unwrap_or_default();
    RELEASES.into_iter().find(|release| *release == named).unwrap_or_else(|| panic!("name one of {RELEASES:?}"))
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let (start, mut pause) = (Instant::now(), Duration::from_millis(20));
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(pause);
        pause = (pause * 3 / 2).min(Duration::from_millis(300));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// The panic payload of a test that cannot run here.
pub struct Skipped(pub String);

pub fn skip(why: &str) -> ! {
    std::panic::resume_unwind(Box::new(Skipped(why.to_owned())))
}
