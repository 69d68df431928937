//! A simulated NVIDIA driver, installed as `libnvidia-ml.so.1` and `libcuda.so.1` in the test cluster.
//!
//! Its state is in files, so that all processes of a node share it. [`state`] lists the files and the switches.

// The exports have NVIDIA's names, and NVIDIA's contracts for their pointers.
#![allow(non_snake_case, clippy::missing_safety_doc)]

pub mod cuda;
mod nvml;
mod other_clients;
pub mod state;
