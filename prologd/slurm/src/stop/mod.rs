//! Has Slurm stop a refused job.
//!
//! A failing prolog would drain the node, so a refusal goes through the controller instead. The
//! refusing node writes the reason into the job's `AdminComment` before its prolog returns
//! ([`stop_job`]). A job of `salloc` or `srun` is then cancelled. A batch job is requeued, or its
//! batch step reads the reason and fails with it ([`batch_step`]).

mod admin_comment;
pub mod batch_step;
mod job;
mod other_nodes;
mod owed;

pub use job::ENDED_STATES;
pub use owed::{Action, Occasion, stop_job};
