//! The library behind `gpu-mode` and `prologd`. It serves those two programs and their tests, and is no stable API.
//!
//! A request goes one way: [`cli`] → [`hooks`] (which use [`slurm`]) → [`client`] → [`daemon`] → [`engine`] → [`nvml`].

pub mod admin;
pub mod allocation;
pub mod audit;
pub mod cli;
pub mod client;
pub mod config;
pub mod daemon;
pub mod devices;
pub mod engine;
pub mod gpu;
pub mod hooks;
pub mod ledger;
pub mod logging;
pub mod metrics;
pub mod nvml;
pub mod policy;
pub mod problem;
pub mod protocol;
pub mod slurm;
mod util;

pub use gpu_mode_common::mode::Mode;
