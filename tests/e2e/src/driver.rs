//! Which NVML a cluster has. Every cluster has the simulated kernel module and the simulated CUDA.

use std::path::PathBuf;

use crate::{Release, cache, staged};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Driver {
    /// NVIDIA's library and nvidia-smi from Debian 12.
    Real535,
    /// The same from Debian 13.
    Real550,
    /// Our own simulated library, for what the simulated module cannot make the real one do.
    Own,
}

impl Driver {
    pub const ALL: [Driver; 3] = [Driver::Real535, Driver::Real550, Driver::Own];

    /// Both real libraries are in use all the time. On aarch64 they have not been tried.
    pub fn usual_for(release: Release) -> Driver {
        match release {
            _ if cfg!(target_arch = "aarch64") => Driver::Own,
            "22.05" => Driver::Real535,
            _ => Driver::Real550,
        }
    }

    /// The folders to copy over a root.
    pub(crate) fn layers(self) -> Vec<PathBuf> {
        match self {
            Driver::Real535 => vec![cache().join("nvidia/535")],
            Driver::Real550 => vec![cache().join("nvidia/550")],
            // Ours is made for the nvidia-smi of 535.
            Driver::Own => vec![cache().join("nvidia/535"), staged("own-nvml")],
        }
    }
}
