//! The command line of `gpu-mode`. The work is done in the crates beside this one, which depend on
//! each other in one direction: `admin` → `helper` → `slurm` → `shared` → `common`, and `daemon` →
//! `shared`.

pub mod cli;
