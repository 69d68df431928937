//! The audit log: its [`Record`], how it is written, and how it is searched.

pub mod open_changes;
mod record;
pub mod search;
pub mod writer;

pub use record::{Event, GpuChange, Outcome, Record};

/// Where the engine's records go.
pub trait Sink: Send + Sync {
    /// Never fails and never waits long: a log must not stand in the way of a restore.
    fn write(&self, record: &Record, audit_path: &str);
}
