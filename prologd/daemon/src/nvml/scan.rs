//! Which GPUs an NVML child is let see, and what it found of them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::DriverError;
use gpu_mode_core::gpu::{Gpu, Inventory, Minor, NvmlIndex};

/// The GPUs that a request needs. A child may see more: where the site says so, or where it cannot
/// be kept from them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum View {
    All,
    Only(BTreeSet<Minor>),
    Without(BTreeSet<Minor>),
}

impl View {
    pub fn only(minors: impl IntoIterator<Item = Minor>) -> View {
        View::Only(minors.into_iter().collect())
    }

    pub fn shows(&self, minor: Minor) -> bool {
        match self {
            View::All => true,
            View::Only(shown) => shown.contains(&minor),
            View::Without(hidden) => !hidden.contains(&minor),
        }
    }
}

/// The GPUs that one start of NVML found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scan {
    /// The driver's version.
    pub driver: String,
    /// In NVML's order. It counts only what it sees, so an index is the node's only if no earlier
    /// GPU was hidden.
    pub listed: Vec<Result<Gpu, DriverError>>,
    /// The GPUs that exist and that NVML does not name. One that cannot be opened leaves no gap in
    /// its list.
    pub unlisted: Vec<(Minor, DriverError)>,
    /// Why the child could not be kept from other GPUs.
    pub hiding_error: Option<String>,
}

impl Scan {
    pub fn gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.listed.iter().flatten()
    }

    pub fn gpu_with(&self, minor: Minor) -> Option<&Gpu> {
        self.gpus().find(|gpu| gpu.id.minor == minor)
    }

    pub fn fault_of(&self, minor: Minor) -> Option<&DriverError> {
        self.unlisted
            .iter()
            .find(|(unlisted, _)| *unlisted == minor)
            .map(|(_, error)| error)
    }

    pub fn gaps(&self) -> usize {
        self.listed.iter().filter(|gpu| gpu.is_err()).count()
    }

    pub fn hanging(&self) -> Vec<(Minor, DriverError)> {
        self.unlisted
            .iter()
            .filter(|(_, error)| error.is_hang())
            .cloned()
            .collect()
    }

    /// Adds the GPUs that are `expected`, but are now not even refused by the kernel.
    pub fn add_vanished(&mut self, expected: Vec<Minor>) {
        for minor in expected {
            if self.gpu_with(minor).is_none() && self.fault_of(minor).is_none() {
                self.unlisted.push((minor, DriverError::NotFound));
            }
        }
    }

    /// Whether every GPU in sight answered.
    pub fn is_whole(&self) -> bool {
        self.unlisted.is_empty() && self.gaps() == 0
    }

    /// Whether an earlier inventory has every GPU of this scan, and so tells where the unlisted
    /// ones belong.
    pub fn fits(&self, earlier: &Inventory) -> bool {
        self.gpus()
            .all(|gpu| earlier.known().any(|known| known.id == gpu.id))
            && self
                .unlisted
                .iter()
                .all(|(minor, _)| earlier.known().any(|known| known.id.minor == *minor))
    }

    /// NVML's list, with a gap at the end for each GPU that left none.
    pub fn inventory(&self) -> Inventory {
        let mut gpus: Vec<Option<Gpu>> = self.listed.iter().map(|gpu| gpu.clone().ok()).collect();
        gpus.resize(
            gpus.len() + self.unlisted.len().saturating_sub(self.gaps()),
            None,
        );
        Inventory(gpus)
    }

    /// Takes in what a child found that saw this GPU alone.
    pub(super) fn add(&mut self, minor: Minor, alone: Result<Scan, DriverError>) {
        match alone {
            Ok(scan) => {
                self.listed.extend(scan.gpu_with(minor).cloned().map(Ok));
                self.unlisted
                    .extend(scan.fault_of(minor).map(|error| (minor, error.clone())));
            }
            Err(error) => self.unlisted.push((minor, error)),
        }
    }

    /// Puts GPUs that were found one by one in NVML's order, which is that of their PCI addresses.
    pub(super) fn number_by_address(&mut self) {
        self.listed
            .sort_by_key(|gpu| gpu.as_ref().ok().map(|gpu| gpu.id.pci.clone()));
        for (index, gpu) in (0..).zip(self.listed.iter_mut().flatten()) {
            gpu.index = NvmlIndex(index);
        }
    }
}
