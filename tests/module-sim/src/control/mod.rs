//! The control commands. One that is not listed succeeds and leaves its parameters as they were.

pub mod gpu;
pub mod node;
