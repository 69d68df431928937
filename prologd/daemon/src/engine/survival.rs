//! Whether this driver keeps a compute mode when a GPU's last client leaves and persistence mode is off. NVIDIA's
//! documentation says that it does not, and its open driver does. Finding out costs an NVML session, so a driver that
//! was seen to keep a mode is noted, until the next boot.

use std::path::PathBuf;

use gpu_mode_common::files;

use super::Work;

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
        let noted = files::read_trusted(&self.survival_file()).ok().flatten();
        self.driver_version()
            .is_some_and(|version| noted.as_deref() == Some(version.as_bytes()))
    }

    /// If this cannot be written, the next job only finds out again.
    pub(super) fn note_that_driver_keeps_modes(&self) {
        if let Some(version) = self.driver_version() {
            let _ = files::replace(&self.survival_file(), version.as_bytes(), 0o600);
        }
    }

    /// Another client may have kept the GPU attached when the driver was tried, so any sign of forgetting counts.
    pub(super) fn doubt_that_driver_keeps_modes(&self) {
        let _ = std::fs::remove_file(self.survival_file());
    }
}
