//! The names that a GPU goes by. Each is a type of its own, because they are easy to mix up and
//! seldom equal.

use std::fmt;
use std::path::Path;

use gpu_mode_job::files;
use serde::{Deserialize, Serialize};

macro_rules! identifier {
    ($(#[$doc:meta])* $name:ident($inner:ty) $(, $copy:ident)?) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize $(, $copy)?)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

identifier!(
    /// A place in slurmd's GRES list, as in `SLURM_JOB_GPUS`.
    Position(u32), Copy
);
identifier!(
    /// The N of `/dev/nvidiaN`, which is what a device cgroup admits.
    Minor(u32), Copy
);
identifier!(
    /// A place in NVML's list, as `nvidia-smi` shows it outside any job.
    NvmlIndex(u32), Copy
);
identifier!(
    /// `GPU-…`, the only name that follows a board wherever it goes.
    Uuid(String)
);
identifier!(
    /// A PCI bus id.
    Pci(String)
);

impl Minor {
    /// For a GPU of which nothing else is known.
    pub fn gpu_name(self) -> String {
        format!("GPU {self} (/dev/nvidia{self})")
    }
}

/// A physical GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuId {
    pub uuid: Uuid,
    pub minor: Minor,
    pub pci: Pci,
}

impl fmt::Display for GpuId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} (/dev/nvidia{0}, {})", self.minor, self.pci)
    }
}

/// What stays the same about a GPU while the driver is loaded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub id: GpuId,
    pub index: NvmlIndex,
    pub model: String,
}

/// The node's GPUs in NVML's order, with `None` for one that did not answer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory(pub Vec<Option<Gpu>>);

pub const INVENTORY_FILE: &str = "gpus.json";

impl Inventory {
    /// What the daemon stored when all GPUs last answered.
    pub fn load(run_dir: &Path) -> Option<Inventory> {
        let bytes = files::read_trusted(&run_dir.join(INVENTORY_FILE)).ok()??;
        serde_json::from_slice(&bytes).ok()
    }

    pub fn known(&self) -> impl Iterator<Item = &Gpu> {
        self.0.iter().flatten()
    }

    pub fn has_mixed_models(&self) -> bool {
        let mut pairs = self.known().zip(self.known().skip(1));
        pairs.any(|(gpu, next)| gpu.model != next.model)
    }

    pub fn is_complete(&self) -> bool {
        self.0.iter().all(Option::is_some)
    }
}
