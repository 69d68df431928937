//! The daemon's sockets, and the threads that take requests from them to the engine.

pub mod control;
pub mod public;
pub mod run_dir;
pub mod sockets;
pub mod workers;
