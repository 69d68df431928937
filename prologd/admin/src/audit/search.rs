//! Reads many logs as one stream in order of time. Within a log, the records keep the order in
//! which they were written.
//!
//! Memory grows with the number of logs that overlap in time, and not with their length.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::io;
use std::path::PathBuf;

use jiff::Timestamp;

use super::file::{Damage, Entry, LogFile};

/// Only a clock that was set far back gives one instant this many records.
const REMEMBERED_LIMIT: usize = 20_000;

/// One log's files, oldest first.
struct Log {
    unopened: VecDeque<PathBuf>,
    open: Option<LogFile>,
    /// The record that is waiting for its turn.
    head: Option<Entry>,
}

impl Log {
    /// The time of the first record, found without keeping a file open. A pipe can be opened only
    /// once.
    fn start(&self) -> Option<Timestamp> {
        let path = self.unopened.front().filter(|path| path.is_file())?;
        let entry = LogFile::open(path).ok()?.next(&mut |_| {})?;
        Some(entry.record.time)
    }

    fn next(&mut self, report: &mut dyn FnMut(Damage<'_>)) -> Option<Entry> {
        loop {
            let entry = self.open.as_mut().and_then(|file| file.next(report));
            if entry.is_some() {
                return entry;
            }
            self.open = None;
            let path = self.unopened.pop_front()?;
            match LogFile::open(&path) {
                Ok(file) => self.open = Some(file),
                Err(error) => report(Damage::File(&path, error)),
            }
        }
    }
}

/// Passes every record of the logs to `take`, oldest first. One that is in several logs comes once.
pub fn merge(
    logs: Vec<Vec<PathBuf>>,
    report: &mut dyn FnMut(Damage<'_>),
    take: &mut dyn FnMut(&Entry) -> io::Result<()>,
) -> io::Result<()> {
    let mut logs: Vec<Log> = logs
        .into_iter()
        .map(|files| Log {
            unopened: files.into(),
            open: None,
            head: None,
        })
        .collect();
    let start = |(at, log): (usize, &Log)| Reverse((log.start().unwrap_or(Timestamp::MIN), at));
    let mut queue: BinaryHeap<_> = logs.iter().enumerate().map(start).collect();
    let (mut instant, mut seen_at_instant) = (Timestamp::MIN, HashMap::new());

    while let Some(Reverse((time, at))) = queue.pop() {
        if time != instant {
            instant = time;
            seen_at_instant.clear();
        }
        let log = &mut logs[at];
        let is_new = |entry: &Entry| {
            seen_at_instant
                .get(&entry.json)
                .is_none_or(|seen_in| *seen_in == at)
        };
        if let Some(entry) = log.head.take().filter(is_new) {
            take(&entry)?;
            if !queue.is_empty() && seen_at_instant.len() < REMEMBERED_LIMIT {
                seen_at_instant.insert(entry.json, at);
            }
        }
        log.head = log.next(report);
        // After a clock was set back, a log's records count as being from the latest time that it
        // had shown.
        if let Some(entry) = &log.head {
            queue.push(Reverse((entry.record.time.max(time), at)));
        }
    }
    Ok(())
}
