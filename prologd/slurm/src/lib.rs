//! All that is known of Slurm, which the helper learns from the running slurmd and from Slurm's
//! files and commands. Nothing of Slurm's is linked.

#![forbid(unsafe_code)]

pub mod accounts;
pub mod capture;
pub mod commands;
pub mod conf;
pub mod controller;
pub mod gres_list;
pub mod job_gres;
pub mod node;
pub mod plugstack;
mod print_gres;
pub mod program;
pub mod queries;
mod read_only;
pub mod release;
pub mod slurmd;
pub mod slurmd_options;
pub mod stop;
