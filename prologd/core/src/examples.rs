//! GPUs and allocations for unit tests.

use crate::allocation::{Allocation, Device, Layout};
use crate::gpu::{Gpu, GpuId, Inventory, Minor, NvmlIndex, Pci, Position, Uuid};

pub fn inventory(minors: &[u32]) -> Inventory {
    let gpu = |(index, minor): (usize, &u32)| Gpu {
        id: GpuId {
            uuid: Uuid(format!("GPU-{index}")),
            minor: Minor(*minor),
            pci: Pci(format!("pci{index}")),
        },
        index: NvmlIndex(index as u32),
        model: "A100".into(),
    };
    Inventory(minors.iter().enumerate().map(gpu).map(Some).collect())
}

pub fn job(files: &[u32], confined: bool, positions: &[u32]) -> Allocation {
    let devices = files
        .iter()
        .map(|minor| Device::Whole(Minor(*minor)))
        .collect();
    let positions = positions.iter().copied().map(Position).collect();
    Allocation {
        layout: Layout {
            devices,
            confined,
            ..Layout::default()
        },
        positions,
        ..Allocation::default()
    }
}
