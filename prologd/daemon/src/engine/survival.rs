//! Whether this driver keeps a compute mode when a GPU's last client leaves and persistence mode is
//! off. NVIDIA's documentation says that it does not, and its open driver does. Finding out costs
//! an NVML session, so a driver that was seen to keep a mode is remembered, until the next boot.

use std::path::PathBuf;

use gpu_mode_job::files;
use gpu_mode_job::mode::{ComputeMode, JobMode};

use super::work::Work;

/// Holds the version of that driver.
const FILE: &str = "keeps-modes";

impl Work<'_> {
    fn survival_file(&self) -> PathBuf {
        self.engine.run_dir.join(FILE)
    }

    fn driver_version(&self) -> Option<&str> {
        self.session
            .last_scan()
            .map(|scan| scan.driver.as_str())
            .filter(|version| !version.is_empty())
    }

    pub(super) fn driver_is_known_to_keep_modes(&self) -> bool {
        let remembered = files::read_trusted(&self.survival_file()).ok().flatten();
        self.driver_version()
            .is_some_and(|version| remembered.as_deref() == Some(version.as_bytes()))
    }

    /// If this cannot be written, the next job only finds out again.
    pub(super) fn remember_that_driver_keeps_modes(&self) {
        if let Some(version) = self.driver_version() {
            let _ = files::replace(&self.survival_file(), version.as_bytes(), 0o600);
        }
    }

    /// Another client may have kept the GPU attached when the driver was tried, so any sign of
    /// forgetting counts.
    pub(super) fn check_that_driver_kept(
        &self,
        set: JobMode,
        mut found: impl Iterator<Item = ComputeMode>,
    ) {
        let has_fallen_back = set.compute_mode() != ComputeMode::Default
            && found.any(|mode| mode == ComputeMode::Default);
        if has_fallen_back {
            let _ = std::fs::remove_file(self.survival_file());
        }
    }
}
