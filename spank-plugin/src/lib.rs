//! `gpu_mode.so`: the Slurm SPANK plugin behind `--gpu-mode`.
//!
//! It is a guest in every `sbatch`, `srun`, `slurmd` and `slurmstepd`, so it does little: [`submit`] checks the
//! option and hands it to Slurm, [`node`] starts the helper in the prolog and epilog, and [`task`] lets a task start
//! or tells it why not. [`listing`] makes a second line in plugstack.conf harmless, and [`host`] holds the entry
//! points and all unsafe code.

mod helper;
mod host;
mod listing;
mod node;
mod submit;
mod task;

/// A hook failed, and has already said why.
#[derive(Debug, PartialEq, Eq)]
struct Failed;

type HookResult = Result<(), Failed>;
