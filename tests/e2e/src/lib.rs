//! A throwaway cluster of real slurmctld, slurmd and munge, with gpu-mode as `make install`
//! installs it. NVML is NVIDIA's own, on a simulated kernel module. `tests/tests.mk` prepares what it
//! runs.

mod boot;
mod cluster;
mod driver;
mod job;
pub mod machine;
mod meter;
mod node;
mod shell;
pub mod skips;
mod spec;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use driver::Driver;
pub use job::Job;
pub use meter::{Meter, Traffic};
pub use node::Node;
pub use shell::{Ended, Matched, Output, host};
pub use skips::{Skipped, skip};
pub use spec::{Spec, uuid};

/// The Slurm releases, oldest first. They compare as text.
pub const RELEASES: [Release; 3] = ["22.05", "24.11", "26.05"];
pub type Release = &'static str;

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Generous, because many clusters share two cores, and an emulated machine is slower still.
/// Nothing is asserted about speed.
fn patience() -> Duration {
    Duration::from_secs(if machine::is_guest() { 300 } else { 60 })
}

pub fn repository() -> PathBuf {
    let built_in = Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .unwrap();
    std::env::var_os("GPU_MODE_TEST_REPOSITORY").map_or_else(|| built_in.to_owned(), PathBuf::from)
}

pub fn target_dir() -> PathBuf {
    std::env::var_os("CARGO_TARGET_DIR").map_or_else(|| repository().join("target"), PathBuf::from)
}

fn cache() -> PathBuf {
    std::env::var_os("GPU_MODE_TEST_CACHE")
        .unwrap_or("/var/cache/gpu-mode-test".into())
        .into()
}

/// The Debian root that has this release of Slurm.
pub fn root(release: Release) -> PathBuf {
    cache().join(release)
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
    let block = text
        .split_once(&format!("# {heading}\n"))
        .and_then(|(_, rest)| rest.split("```").nth(1)?.split_once('\n'));
    block
        .unwrap_or_else(|| panic!("{file} has no code under `{heading}`"))
        .1
        .to_owned()
}

/// The release named on the command line.
pub fn release_argument() -> Release {
    let named = std::env::args().nth(1).unwrap_or_default();
    RELEASES
        .into_iter()
        .find(|release| *release == named)
        .unwrap_or_else(|| panic!("name one of {RELEASES:?}"))
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        let look_began = Instant::now();
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < patience(), "gave up waiting for {what}");
        // Most looks start processes, and would take the cores from the clusters that they wait for.
        std::thread::sleep((look_began.elapsed() * 15).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}
