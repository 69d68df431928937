//! What the running slurmd knows of this node, which [`setup`] learns from its process and its files.

pub mod conf;
pub mod gres_list;
pub mod options;
pub mod plugstack;
mod print_gres;
pub mod process;
mod read_only;
pub mod setup;
