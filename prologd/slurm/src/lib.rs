//! All that is known of Slurm, which the helper learns from the running slurmd and from Slurm's
//! files and commands. Nothing of Slurm's is linked.

#![forbid(unsafe_code)]

pub mod controller;
pub mod mounts;
pub mod program;
pub mod slurmd;
