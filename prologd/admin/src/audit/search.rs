//! Reads records from audit files and syslog files, plain or gzipped, as one stream in order of
//! time.
//!
//! Memory grows with the number of files that overlap in time, and not with their length.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use jiff::Timestamp;

use gpu_mode_shared::audit::Record;
use gpu_mode_shared::logging::RECORD_MARK;

/// A longer line is no record of ours.
const LINE_LIMIT: u64 = 1 << 20;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// A record, with its JSON as it was written, since a later version may have added fields.
pub struct Entry {
    pub record: Record,
    pub json: String,
}

/// What could not be read. The search goes on.
pub enum Damage<'a> {
    Line(&'a Path, u64),
    File(&'a Path, io::Error),
}

/// The JSON of a syslog line whose whole message is a record. Other programs log text from users,
/// which may quote one.
fn in_syslog(line: &str) -> Option<&str> {
    let (header, json) = line.split_once(RECORD_MARK)?;
    let header = header.strip_suffix(": ").unwrap_or(header);
    (!header.contains(": ") && (header.is_empty() || header.contains("gpu-mode"))).then_some(json)
}

struct Source {
    path: PathBuf,
    reader: Box<dyn BufRead>,
    line: u64,
    /// In an audit file every line should be a record. In a syslog file few are.
    only_records: bool,
    buffer: Vec<u8>,
}

impl Source {
    fn open(path: &Path) -> io::Result<Source> {
        let mut file = BufReader::new(File::open(path)?);
        let zipped = file.fill_buf()?.starts_with(&GZIP_MAGIC);
        let reader: Box<dyn BufRead> = if zipped {
            Box::new(BufReader::new(MultiGzDecoder::new(file)))
        } else {
            Box::new(file)
        };
        let only_records = path
            .file_name()
            .is_some_and(|name| name.to_string_lossy().contains(".jsonl"));
        Ok(Source {
            path: path.to_owned(),
            reader,
            line: 0,
            only_records,
            buffer: Vec::new(),
        })
    }

    fn read_line(&mut self) -> io::Result<bool> {
        self.buffer.clear();
        if self
            .reader
            .by_ref()
            .take(LINE_LIMIT)
            .read_until(b'\n', &mut self.buffer)? as u64
            == LINE_LIMIT
        {
            self.reader.skip_until(b'\n')?;
        }
        self.line += 1;
        Ok(!self.buffer.is_empty())
    }

    fn next(&mut self, report: &mut dyn FnMut(Damage<'_>)) -> Option<Entry> {
        while self
            .read_line()
            .map_err(|error| report(Damage::File(&self.path, error)))
            .ok()?
        {
            let line = String::from_utf8_lossy(&self.buffer);
            let line = line.trim_start_matches('\u{feff}').trim();
            let bare = line.starts_with('{');
            let json = if bare { Some(line) } else { in_syslog(line) };
            let record = json.and_then(|json| serde_json::from_str(json).ok());
            if let (Some(json), Some(record)) = (json, record) {
                self.only_records |= bare;
                return Some(Entry {
                    record,
                    json: json.to_owned(),
                });
            }
            if json.is_some() || (self.only_records && !line.is_empty()) {
                report(Damage::Line(&self.path, self.line));
            }
        }
        None
    }
}

/// Passes every record of the files to `take`, oldest first. One that is in several files comes
/// once.
pub fn merge(
    paths: &[PathBuf],
    report: &mut dyn FnMut(Damage<'_>),
    take: &mut dyn FnMut(&Entry) -> io::Result<()>,
) -> io::Result<()> {
    // A file waits in the queue closed, under the time of its first record. A pipe can be opened
    // only once.
    let first_time = |path: &Path| {
        Source::open(path)
            .ok()?
            .next(&mut |_| {})
            .map(|entry| entry.record.time)
    };
    let start = |path: &PathBuf| {
        path.is_file()
            .then(|| first_time(path))
            .flatten()
            .unwrap_or(Timestamp::MIN)
    };
    let mut queue: BinaryHeap<_> = paths
        .iter()
        .enumerate()
        .map(|(at, path)| Reverse((start(path), at)))
        .collect();
    let mut open: HashMap<usize, (Source, Entry)> = HashMap::new();
    let (mut instant, mut seen_at_instant) = (Timestamp::MIN, HashMap::new());

    while let Some(Reverse((time, at))) = queue.pop() {
        let mut source = match open.remove(&at) {
            Some((source, entry)) => {
                if std::mem::replace(&mut instant, time) != time {
                    seen_at_instant.clear();
                }
                if seen_at_instant
                    .get(&entry.json)
                    .is_none_or(|file| *file == at)
                {
                    take(&entry)?;
                    if !queue.is_empty() {
                        seen_at_instant.insert(entry.json, at);
                    }
                }
                source
            }
            None => match Source::open(&paths[at]) {
                Ok(source) => source,
                Err(error) => {
                    report(Damage::File(&paths[at], error));
                    continue;
                }
            },
        };
        if let Some(entry) = source.next(report) {
            queue.push(Reverse((entry.record.time, at)));
            open.insert(at, (source, entry));
        }
    }
    Ok(())
}
