//! All that is known of Slurm, which the helper learns from its files and commands. Nothing of Slurm's is linked.

#![forbid(unsafe_code)]

pub mod command;
pub mod conf;
pub mod controller;
pub mod gres_list;
pub mod hostlist;
pub mod job_gres;
pub mod node;
pub mod plugstack;
pub mod slurmd;
