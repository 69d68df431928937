//! `gpu_mode.so`: the Slurm SPANK plugin behind `--gpu-mode`.
//!
//! It is a guest in every `sbatch`, `srun`, `slurmd` and `slurmstepd`, so it does little.
//! [`exports`] hands each of Slurm's calls on, behind a panic fence: to [`submit`], which checks
//! the option, or to the crate in `../node`, which has the hooks of a compute node. [`listing`]
//! makes a second line in plugstack.conf harmless. Only [`exports`] and [`host`] have unsafe code.

mod compute_node;
mod exports;
mod host;
mod listing;
mod submit;
