//! The command line of `gpu-mode`. The work is done in the crates beside this one, which depend on
//! each other in one direction: `admin` → `hooks` → `slurm` → `core` → `job`, and `daemon` → `core`.

pub mod cli;
