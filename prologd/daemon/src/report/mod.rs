//! What the daemon tells of its work: the audit log and the metrics.

pub(crate) mod audit_writer;
pub(crate) mod metrics;

use gpu_mode_core::audit::Record;

/// Where the engine's records go.
pub trait Sink: Send + Sync {
    /// Never fails and never waits long: a log must not stand in the way of a restore.
    fn write(&self, record: &Record, audit_path: &str);
}
