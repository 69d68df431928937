//! `gpu-mode audit`.

pub mod open_changes;
mod search;

use std::io::{self, BufWriter, StdoutLock, Write};
use std::path::{Path, PathBuf};

use gpu_mode_common::{RUN_DIR, files};
use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, ZonedDateTime};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use self::open_changes::OpenChanges;
use self::search::{Damage, Entry};
use super::table::{self, Style, or_dash};
use super::{CommandResult, Output, names_gpu, warn};
use gpu_mode_common::mode::ComputeMode;
use gpu_mode_shared::audit::{self, GpuChange, Record};
use gpu_mode_shared::config::Config;
use gpu_mode_shared::gpu::GpuId;
use gpu_mode_shared::ledger::Ledger;
use gpu_mode_shared::util::{join, name_of};

#[derive(clap::Args)]
pub struct Query {
    /// Audit or syslog files, plain or gzipped, or folders of them [default: this node's log and
    /// its rotations]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Only this job
    #[arg(long, value_name = "ID")]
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

/// Prints records as they come, so the columns have fixed widths.
pub struct Printer {
    out: BufWriter<StdoutLock<'static>>,
    output: Output,
    zone: TimeZone,
    any: bool,
}

const HEADER: [&str; 9] = [
    "TIME",
    "NODE",
    "JOB",
    "USER",
    "EVENT",
    "RESULT",
    "MODE",
    "SOURCE",
    "GPUS AND REASON",
];
const WIDTHS: [usize; 9] = [19, 8, 8, 10, 7, 7, 10, 8, 0];

/// As in `0,1: exclusive -> p2p`.
fn changes(gpus: &[GpuChange]) -> impl Iterator<Item = String> {
    let short = |name: &str| {
        ComputeMode::named(name).map_or_else(|| name.to_owned(), |mode| mode.to_string())
    };
    gpus.chunk_by(|a, b| (&a.before, &a.after) == (&b.before, &b.after))
        .map(move |alike| {
            format!(
                "{}: {} -> {}",
                join(alike.iter().map(|gpu| gpu.minor), ","),
                short(&alike[0].before),
                short(&alike[0].after)
            )
        })
}

impl Printer {
    pub fn new(output: Output) -> Printer {
        Printer {
            out: BufWriter::new(io::stdout().lock()),
            output,
            zone: TimeZone::system(),
            any: false,
        }
    }

    pub fn print(&mut self, record: &Record, json: &str) -> io::Result<()> {
        let first = !std::mem::replace(&mut self.any, true);
        if self.output.json {
            return writeln!(self.out, "{json}");
        }
        if first {
            writeln!(
                self.out,
                "{}",
                Style::Bold.paint(&table::line(&HEADER, &WIDTHS))
            )?;
        }
        let by = record.admin.as_ref().map(|admin| format!("by {admin}"));
        let cells = [
            self.zone
                .to_datetime(record.time)
                .strftime("%F %T")
                .to_string(),
            record.node.clone(),
            or_dash(record.job_id),
            or_dash(record.user.as_ref()),
            name_of(&record.event),
            name_of(&record.result),
            or_dash(record.mode),
            or_dash(record.source.as_ref().map(name_of)),
            join(
                changes(&record.gpus).chain(by).chain(record.reason.clone()),
                "; ",
            ),
        ];
        writeln!(self.out, "{}", table::line(&cells, &WIDTHS))
    }

    /// Returns whether anything was printed.
    pub fn finish(mut self) -> io::Result<bool> {
        self.out.flush().map(|()| self.any)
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

pub fn run(query: &Query) -> CommandResult {
    let paths = files_to_search(&query.paths)?;
    // Logs from many nodes overlap in time, so one for each node is open at once.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    let mut all_read = true;
    let mut report = |damage: Damage<'_>| match damage {
        Damage::Line(path, line) => warn(&format!(
            "{}: line {line} is damaged, and was skipped",
            path.display()
        )),
        Damage::File(path, error) => {
            warn(&format!("{}: {error}", path.display()));
            all_read = false;
        }
    };

    let (mut printer, mut open, mut unexplained) =
        (Printer::new(query.output), OpenChanges::default(), false);
    let ledger = Ledger::load(Path::new(RUN_DIR)).unwrap_or_default();
    let mut list_open = |printer: &mut Printer, records: Vec<Record>| {
        records
            .into_iter()
            .filter(|record| query.matches(record))
            .try_for_each(|mut record| {
                let mut held = ledger
                    .holdings
                    .iter()
                    .filter(|holding| holding.is_held())
                    .filter_map(|it| it.owner.job());
                if held.any(|job| Some(job.id.job_id) == record.job_id && job.node == record.node) {
                    record.reason = Some("the job still holds these GPUs".to_owned());
                } else {
                    unexplained = true;
                }
                printer.print(&record, &record.to_json())
            })
    };
    search::merge(
        &paths,
        &mut report,
        &mut |Entry { record, json }| match query.check {
            true => list_open(&mut printer, open.follow(record)),
            false if query.matches(record) => printer.print(record, json),
            false => Ok(()),
        },
    )?;
    list_open(&mut printer, open.finish())?;
    if !printer.finish()? && !query.output.json {
        warn(if query.check {
            "every change has its restore"
        } else {
            "no record matches"
        });
    }
    Ok(all_read && !unexplained)
}
