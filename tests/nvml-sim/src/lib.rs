//! Our own simulated NVIDIA libraries. This is `libcuda.so.1` in every test cluster, and
//! `libnvidia-ml.so.1` in those that need what NVIDIA's real library on the simulated kernel module
//! cannot do.
//!
//! Its state is in files, so that all processes of a node share it. [`sim_state`] lists the files
//! and the switches.

// The exports have NVIDIA's names, and NVIDIA's contracts for their pointers.
#![allow(non_snake_case, clippy::missing_safety_doc)]

pub mod cuda;
mod kernels;
mod mps;
mod nvml;
mod other_clients;
