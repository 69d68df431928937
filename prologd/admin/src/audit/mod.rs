//! `gpu-mode audit`.

pub(crate) mod file;
pub mod open_changes;
mod printer;
pub(crate) mod rotations;
mod search;

use std::io;
use std::path::{Path, PathBuf};

use gpu_mode_core::audit::{self, GpuChange, Record};
use gpu_mode_core::config::Config;
use gpu_mode_core::gpu::GpuId;
use gpu_mode_core::ledger::Ledger;
use gpu_mode_job::{RUN_DIR, files};
use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, ZonedDateTime};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use self::file::Damage;
use self::open_changes::OpenChanges;
pub use self::printer::Printer;
use super::{CommandResult, Output, job_number, names_gpu, warn};

#[derive(clap::Args)]
pub struct Query {
    /// Audit or syslog files, plain or gzipped, or folders of them [default: this node's log and
    /// its rotations]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Only this job, by its own number, which for part of an array or a heterogeneous job is its
    /// JobIDRaw
    #[arg(long, value_name = "ID", value_parser = job_number)]
    job: Option<u32>,
    /// Only this user, by name or uid, as a job's owner or as the admin who ran a command
    #[arg(long, value_name = "USER")]
    user: Option<String>,
    /// Only this GPU: its minor number, its PCI bus id, or its UUID or the start of that
    #[arg(long, value_name = "GPU")]
    gpu: Option<String>,
    /// Only this node
    #[arg(long, value_name = "NODE")]
    node: Option<String>,
    /// From this time on: 2026-12-25, "2026-12-25 10:00" (both local), 2026-12-25T10:00Z, or an age
    /// such as 2h or 7d
    #[arg(long, value_name = "TIME", value_parser = |text: &str| parse_time(text, DateTime::start_of_day))]
    since: Option<Timestamp>,
    /// Up to this time; a date includes that whole day
    #[arg(long, value_name = "TIME", value_parser = |text: &str| parse_time(text, DateTime::end_of_day))]
    until: Option<Timestamp>,
    /// Only refusals and failures
    #[arg(long)]
    failed: bool,
    /// List the changes that have no restore, and exit with 1 unless their jobs still run on this
    /// node
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    output: Output,
}

fn parse_time(text: &str, within_day: fn(&DateTime) -> DateTime) -> Result<Timestamp, String> {
    let local = |time: DateTime| TimeZone::system().to_timestamp(time);
    let parsed = if text.contains(':') {
        text.parse().or_else(|_| local(text.parse()?))
    } else if let Ok(date) = text.parse::<Date>() {
        local(within_day(&date.into()))
    } else {
        text.parse::<Span>()
            .and_then(|age| ZonedDateTime::now().checked_sub(age.abs()))
            .map(|then| then.timestamp())
    };
    parsed.map_err(|_| {
        "use a date (2026-12-25), a time (2026-12-25T10:00) or an age (90m, 2h, 7d)".to_owned()
    })
}

impl Query {
    fn matches(&self, record: &Record) -> bool {
        let is_user = |name: &String| {
            [&record.user, &record.admin]
                .iter()
                .any(|who| who.as_ref() == Some(name))
                || record.uid.is_some_and(|uid| name.parse() == Ok(uid))
        };
        let id = |gpu: &GpuChange| GpuId {
            uuid: gpu.uuid.clone(),
            minor: gpu.minor,
            pci: gpu.pci.clone(),
        };
        self.job.is_none_or(|job| record.job_id == Some(job))
            && self.user.as_ref().is_none_or(is_user)
            && self.node.as_ref().is_none_or(|node| record.node == *node)
            && self
                .gpu
                .as_ref()
                .is_none_or(|name| record.gpus.iter().any(|gpu| names_gpu(name, &id(gpu))))
            && self.since.is_none_or(|since| record.time >= since)
            && self.until.is_none_or(|until| record.time <= until)
            && (!self.failed || record.result != audit::Outcome::Ok)
    }
}

fn add_files(path: &Path, found: &mut Vec<PathBuf>) -> io::Result<()> {
    if !path.metadata().map_err(files::at(path))?.is_dir() {
        found.push(path.to_owned());
        return Ok(());
    }
    for entry in path.read_dir().map_err(files::at(path))? {
        let path = entry?.path();
        // A link to a folder could lead in a circle.
        if path.is_file() || (path.is_dir() && !path.is_symlink()) {
            add_files(&path, found)?;
        }
    }
    Ok(())
}

fn files_to_search(named: &[PathBuf]) -> Result<Vec<PathBuf>, Box<dyn std::error::Error>> {
    let mut found = Vec::new();
    named
        .iter()
        .try_for_each(|path| add_files(path, &mut found))?;
    if named.is_empty() {
        let template = Config::load()?.audit_path;
        found = glob::glob(
            &(glob::Pattern::escape(&template) + "*")
                .replace("%n*", "*")
                .replace("%n", "*"),
        )?
        .flatten()
        .collect();
        if found.is_empty() {
            return Err(format!(
                "no audit log can be read at {template}; run this as root on a GPU node, or name \
                 files"
            )
            .into());
        }
    }
    found.sort();
    found.dedup();
    Ok(found)
}

fn warn_of(damage: &Damage<'_>) {
    warn(&match damage {
        Damage::Line(path, line) => format!(
            "{}: line {line} is damaged, and was skipped",
            path.display()
        ),
        Damage::MoreLines(path, count) => {
            format!("{}: {count} more lines are damaged", path.display())
        }
        Damage::OtherLines(path, count) => format!(
            "{}: {count} lines are neither records nor syslog's",
            path.display()
        ),
        Damage::File(path, error) => format!("{}: {error}", path.display()),
    });
}

/// Damaged lines are only warned of.
fn list(query: &Query, logs: Vec<Vec<PathBuf>>) -> CommandResult {
    let (mut printer, mut has_read_all_files) = (Printer::new(query.output), true);
    let mut report = |damage: Damage<'_>| {
        warn_of(&damage);
        has_read_all_files &= !matches!(damage, Damage::File(..));
    };
    search::merge(
        logs,
        &mut report,
        &mut |entry| match query.matches(&entry.record) {
            true => printer.print(&entry.record, &entry.json),
            false => Ok(()),
        },
    )?;
    let has_printed = printer.finish()?;
    if !has_printed && has_read_all_files && !query.output.json {
        warn("no record matches");
    }
    Ok(has_read_all_files)
}

/// Prints the changes that have no restore.
struct CheckReport<'a> {
    query: &'a Query,
    printer: Printer,
    ledger: Ledger,
    has_unexplained: bool,
}

impl CheckReport<'_> {
    fn is_still_held(&self, change: &Record) -> bool {
        let held = self
            .ledger
            .holdings
            .iter()
            .filter(|holding| holding.is_held());
        held.filter_map(|holding| holding.owner.job())
            .any(|job| Some(job.id.job_id) == change.job_id && job.node == change.node)
    }

    fn add(&mut self, changes: Vec<Record>) -> io::Result<()> {
        for mut change in changes
            .into_iter()
            .filter(|change| self.query.matches(change))
        {
            if self.is_still_held(&change) {
                change.reason = Some("the job still holds these GPUs".to_owned());
            } else {
                self.has_unexplained = true;
            }
            self.printer.print(&change, &change.to_json())?;
        }
        Ok(())
    }
}

/// Any damage may hide a change, so it rules out the all-clear.
fn check(query: &Query, logs: Vec<Vec<PathBuf>>) -> CommandResult {
    let ledger = Ledger::load(Path::new(RUN_DIR)).unwrap_or_default();
    let mut found = CheckReport {
        query,
        printer: Printer::new(query.output),
        ledger,
        has_unexplained: false,
    };
    let are_all_empty = logs.iter().flatten().all(|file| {
        file.metadata()
            .is_ok_and(|it| it.is_file() && it.len() == 0)
    });
    let (mut open, mut has_records, mut is_whole) = (OpenChanges::default(), false, true);
    let mut report = |damage: Damage<'_>| {
        warn_of(&damage);
        is_whole = false;
    };
    search::merge(logs, &mut report, &mut |entry| {
        has_records = true;
        found.add(open.follow(&entry.record))
    })?;
    found.add(open.finish())?;
    let has_printed = found.printer.finish()?;
    if !is_whole {
        warn("not all of the log could be read, so a change without a restore may be missing here");
        return Ok(false);
    }
    if !has_records && !are_all_empty {
        warn("these files have no audit record in them");
        return Ok(false);
    }
    if !has_printed && !query.output.json {
        warn("every change has its restore");
    }
    Ok(!found.has_unexplained)
}

pub fn run(query: &Query) -> CommandResult {
    let logs = rotations::into_logs(files_to_search(&query.paths)?);
    // Logs from many nodes overlap in time, so one file for each node is open at once.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    if query.check {
        check(query, logs)
    } else {
        list(query, logs)
    }
}
