//! `gpu_mode.so`: the Slurm SPANK plugin behind `--gpu-mode`.
//!
//! It is loaded into every `sbatch`, `srun`, `slurmd` and `slurmstepd`, so it does little.
//! [`exports`] hands each of Slurm's calls on, behind a panic fence: to [`submit`], which checks
//! the option, to [`step`], or to the crate in `../node`, which has the hooks of a compute node.
//! Only [`exports`] and [`host`] have unsafe code.

mod exports;
mod host;
mod listed_twice;
mod real_host;
mod step;
mod submit;
mod task_mps;
mod task_sharing;
