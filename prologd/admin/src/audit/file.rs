//! Reads the records of one audit file or syslog file, plain or gzipped.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use gpu_mode_core::audit::Record;
use gpu_mode_core::logging::RECORD_MARK;

/// A longer line is no record of ours.
const LINE_LIMIT: u64 = 1 << 20;
const DAMAGED_LINES_NAMED: u64 = 10;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// How other compressed files start, and the program that unpacks each.
const OTHER_MAGIC: [(&[u8], &str); 4] = [
    (b"\xfd7zXZ", "xzcat"),
    (b"\x28\xb5\x2f\xfd", "zstdcat"),
    (b"BZh", "bzcat"),
    (b"\x04\x22\x4d\x18", "lz4cat"),
];

/// A record, with its JSON as it was written, since a later version may have added fields.
pub struct Entry {
    pub record: Record,
    pub json: String,
}

/// What could not be read. The search goes on.
pub enum Damage<'a> {
    Line(&'a Path, u64),
    /// How many came after those that were named.
    MoreLines(&'a Path, u64),
    /// How many are neither records nor in a syslog file.
    OtherLines(&'a Path, u64),
    File(&'a Path, io::Error),
}

/// The JSON of a syslog line whose whole message is a record. Other programs log text from users,
/// which may quote one.
fn in_syslog(line: &str) -> Option<&str> {
    let (header, json) = line.split_once(RECORD_MARK)?;
    let header = header.strip_suffix(": ").unwrap_or(header);
    (!header.contains(": ") && (header.is_empty() || header.contains("gpu-mode"))).then_some(json)
}

/// Whether a line starts as syslog's and the journal's do: with a month, a date or a priority.
fn looks_like_syslog(line: &str) -> bool {
    let first_word = line.split(' ').next().unwrap_or_default();
    let is_month = first_word.len() == 3 && first_word.chars().all(char::is_alphabetic);
    (is_month || first_word.starts_with(|c: char| c.is_ascii_digit() || c == '<'))
        && times_in(line) > 0
}

/// How many times of day, such as `10:04:31`, the text has.
fn times_in(text: &str) -> usize {
    let is_time = |middle: &&[u8]| {
        // The `0:04:3` of that example.
        let shape = middle
            .iter()
            .map(|byte| if byte.is_ascii_digit() { b'0' } else { *byte });
        shape.eq(*b"0:00:0")
    };
    text.as_bytes().windows(6).filter(is_time).count()
}

/// Whether another program's line was cut short, and a record of ours follows on the same line.
fn hides_record(line: &str) -> bool {
    line.split_once(RECORD_MARK)
        .is_some_and(|(header, _)| times_in(header) > 1)
}

pub struct LogFile {
    path: PathBuf,
    reader: Box<dyn BufRead>,
    line: u64,
    damaged_lines: u64,
    /// In an audit file every line should be a record. In a syslog file few are.
    only_records: bool,
    is_syslog: bool,
    /// Those that were passed over before it was clear which kind of file this is.
    other_lines: u64,
    buffer: Vec<u8>,
}

impl LogFile {
    pub fn open(path: &Path) -> io::Result<LogFile> {
        let mut file = BufReader::new(File::open(path)?);
        let start = file.fill_buf()?;
        if let Some((_, program)) = OTHER_MAGIC
            .iter()
            .find(|(magic, _)| start.starts_with(magic))
        {
            return Err(io::Error::other(format!(
                "only gzip is read; pass <({program} FILE) instead"
            )));
        }
        let is_gzip = start.starts_with(&GZIP_MAGIC);
        let reader: Box<dyn BufRead> = if is_gzip {
            Box::new(BufReader::new(MultiGzDecoder::new(file)))
        } else {
            Box::new(file)
        };
        let only_records = path
            .file_name()
            .is_some_and(|name| name.to_string_lossy().contains(".jsonl"));
        Ok(LogFile {
            path: path.to_owned(),
            reader,
            line: 0,
            damaged_lines: 0,
            only_records,
            is_syslog: false,
            other_lines: 0,
            buffer: Vec::new(),
        })
    }

    /// False at the end of the file.
    fn read_line(&mut self) -> io::Result<bool> {
        self.buffer.clear();
        let length = self
            .reader
            .by_ref()
            .take(LINE_LIMIT)
            .read_until(b'\n', &mut self.buffer)?;
        if length as u64 == LINE_LIMIT && !self.buffer.ends_with(b"\n") {
            self.reader.skip_until(b'\n')?;
        }
        self.line += 1;
        Ok(length > 0)
    }

    /// `Err` if the line is damaged, and `None` if it is another program's.
    fn parse_line(&mut self) -> Result<Option<Entry>, ()> {
        let line = String::from_utf8_lossy(&self.buffer);
        let line = line.trim_start_matches('\u{feff}').trim();
        let is_bare = line.starts_with('{');
        let Some(json) = (if is_bare { Some(line) } else { in_syslog(line) }) else {
            // No log has a NUL in it, unless a crash has left a hole.
            let is_junk = (self.only_records && !line.is_empty())
                || line.contains('\0')
                || hides_record(line);
            self.is_syslog |= looks_like_syslog(line);
            self.other_lines += u64::from(!is_junk && !line.is_empty());
            return if is_junk { Err(()) } else { Ok(None) };
        };
        let record = serde_json::from_str(json).map_err(drop)?;
        self.only_records |= is_bare;
        self.is_syslog |= !is_bare;
        Ok(Some(Entry {
            record,
            json: json.to_owned(),
        }))
    }

    /// Must not be called again once it has returned `None`.
    pub fn next(&mut self, report: &mut dyn FnMut(Damage<'_>)) -> Option<Entry> {
        loop {
            let has_line = self.read_line().unwrap_or_else(|error| {
                report(Damage::File(&self.path, error));
                false
            });
            if !has_line {
                break;
            }
            match self.parse_line() {
                Ok(Some(entry)) => return Some(entry),
                Ok(None) => continue,
                Err(()) => self.damaged_lines += 1,
            }
            if self.damaged_lines <= DAMAGED_LINES_NAMED {
                report(Damage::Line(&self.path, self.line));
            }
        }
        if self.other_lines > 0 && !self.is_syslog {
            report(Damage::OtherLines(&self.path, self.other_lines));
        }
        if self.damaged_lines > DAMAGED_LINES_NAMED {
            report(Damage::MoreLines(
                &self.path,
                self.damaged_lines - DAMAGED_LINES_NAMED,
            ));
        }
        None
    }
}
