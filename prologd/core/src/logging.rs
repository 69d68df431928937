//! The system log: the journal where there is one, with the job and GPUs as fields, and else
//! syslog.

use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use gpu_mode_job::text::printable;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::{self, MakeWriter};
use tracing_subscriber::layer::SubscriberExt;

use crate::audit::{Outcome, Record};
use crate::util::join;

const IDENTIFIER: &str = "gpu-mode";
/// Stands before a record's JSON in the system log, where `gpu-mode audit` looks for it.
pub const RECORD_MARK: &str = "gpu-mode audit: ";
const DAEMON_FACILITY: u8 = 3 << 3;
const SEND_LIMIT: Duration = Duration::from_secs(1);

struct Syslog;

/// One message, which tracing writes in one piece.
struct SyslogMessage {
    severity: u8,
}

impl MakeWriter<'_> for Syslog {
    type Writer = SyslogMessage;

    fn make_writer(&self) -> SyslogMessage {
        SyslogMessage { severity: 6 }
    }

    fn make_writer_for(&self, metadata: &Metadata<'_>) -> SyslogMessage {
        match *metadata.level() {
            Level::ERROR => SyslogMessage { severity: 3 },
            Level::WARN => SyslogMessage { severity: 4 },
            _ => self.make_writer(),
        }
    }
}

impl Write for SyslogMessage {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(bytes);
        let (priority, pid) = (DAEMON_FACILITY | self.severity, std::process::id());
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(SEND_LIMIT))?;
        // A node without syslog is no error.
        let _ = socket.send_to(
            format!("<{priority}>{IDENTIFIER}[{pid}]: {}", text.trim_end()).as_bytes(),
            "/dev/log",
        );
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum To {
    SystemLog,
    /// Unless standard error is the journal too.
    SystemLogAndStderr,
}

/// Says where tracing's events go. Only the first call counts.
pub fn init(to: To) {
    let journal = tracing_journald::layer().ok();
    let journal = journal.map(|layer| {
        layer
            .with_field_prefix(None)
            .with_syslog_identifier(IDENTIFIER.to_owned())
    });
    let message_only = || {
        fmt::format::debug_fn(|writer, field, value| match field.name() {
            "message" => writer.write_str(&printable(&format!("{value:?}"))),
            _ => Ok(()),
        })
    };
    let syslog = journal.is_none().then(|| {
        fmt::layer()
            .fmt_fields(message_only())
            .without_time()
            .with_level(false)
            .with_target(false)
            .with_writer(Syslog)
    });
    let stderr = (to == To::SystemLogAndStderr && std::env::var_os("JOURNAL_STREAM").is_none())
        .then(|| {
            fmt::layer()
                .fmt_fields(message_only())
                .with_target(false)
                .with_writer(io::stderr)
        });
    let subscriber = tracing_subscriber::registry()
        .with(journal)
        .with(syslog)
        .with(stderr);
    let _ = tracing::subscriber::set_global_default(subscriber);
}

/// Puts an audit record in the system log.
pub fn record(record: &Record) {
    let (job_id, json) = (record.job_id, record.to_json());
    let gpu = join(record.gpus.iter().map(|gpu| &gpu.uuid), ",");
    match record.result {
        Outcome::Ok => tracing::info!(job_id, gpu, "{RECORD_MARK}{json}"),
        Outcome::Refused | Outcome::Failed => tracing::warn!(job_id, gpu, "{RECORD_MARK}{json}"),
    }
}
