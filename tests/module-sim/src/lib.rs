//! A simulated NVIDIA kernel module, on which NVIDIA's real NVML runs without a GPU.
//!
//! `/etc/ld.so.preload` puts this library into every process of a test cluster, where it answers
//! the C library's calls on NVIDIA's device files. [`sim_state`] holds the GPUs and lists the
//! switches. The numbers and layouts are those of the interface that NVIDIA publishes with its open
//! kernel modules.

mod block;
mod control;
mod files;
mod interpose;
mod ioctl;
mod session;
mod status;
