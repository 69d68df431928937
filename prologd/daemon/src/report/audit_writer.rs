//! Writes each record to the system log and the audit file. Either may be full, gone or stuck.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use gpu_mode_core::audit::Record;
use gpu_mode_core::{config, logging};
use gpu_mode_job::files;
use nix::fcntl::OFlag;

use crate::report::Sink;

/// How long a request waits for its record to be written, and how many records wait for a log that
/// is stuck.
const WAIT_LIMIT: Duration = Duration::from_secs(2);
const QUEUE_LIMIT: usize = 1024;

/// Work for a thread, which drops the sender when the caller may go on.
type Queued<T> = (T, SyncSender<()>);

/// A thread for each log, so that a hung file server or journal holds up nothing else.
pub struct Logs {
    system: SyncSender<Queued<Record>>,
    file: SyncSender<Queued<(PathBuf, String)>>,
}

fn append(path: &Path, line: &str) -> io::Result<File> {
    if let Some(folder) = path.parent() {
        DirBuilder::new()
            .recursive(true)
            .mode(0o750)
            .create(folder)?;
    }
    // Opened for each record, so that rotation by rename needs no signal and loses nothing.
    let flags = (OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits();
    let mut file = OpenOptions::new()
        .read(true)
        .append(true)
        .create(true)
        .mode(0o640)
        .custom_flags(flags)
        .open(path)?;
    let mut last = [b'\n'];
    if let Some(end) = file.metadata()?.len().checked_sub(1) {
        file.read_exact_at(&mut last, end)?;
    }
    // A crash or a full disk may have torn the last line, which must not swallow this one.
    let start = if last == [b'\n'] { "" } else { "\n" };
    file.write_all(format!("{start}{line}\n").as_bytes())?;
    Ok(file)
}

fn worker<T: Send + 'static>(work: fn(T, SyncSender<()>)) -> io::Result<SyncSender<Queued<T>>> {
    let (sender, queue) = mpsc::sync_channel::<Queued<T>>(QUEUE_LIMIT);
    std::thread::Builder::new()
        .spawn(move || queue.into_iter().for_each(|(item, done)| work(item, done)))?;
    Ok(sender)
}

fn hand_over<T>(worker: &SyncSender<Queued<T>>, item: T) -> Receiver<()> {
    let (done, waiter) = mpsc::sync_channel(0);
    let _ = worker.try_send((item, done));
    waiter
}

impl Logs {
    pub fn start() -> io::Result<Logs> {
        Ok(Logs {
            system: worker(|record, _done| logging::record(&record))?,
            file: worker(|(path, line): (PathBuf, String), done| {
                let written = append(&path, &line);
                drop(done);
                if let Err(error) = written
                    .and_then(|file| file.sync_data())
                    .map_err(files::at(&path))
                {
                    tracing::error!(
                        "cannot write the audit log, so a record is in the system log alone: \
                         {error}"
                    );
                }
            })?,
        })
    }
}

impl Sink for Logs {
    fn write(&self, record: &Record, audit_path: &str) {
        let deadline = Instant::now() + WAIT_LIMIT;
        let path = config::for_node(audit_path, &record.node);
        for waiter in [
            hand_over(&self.system, record.clone()),
            hand_over(&self.file, (path, record.to_json())),
        ] {
            let _ = waiter.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }
}
