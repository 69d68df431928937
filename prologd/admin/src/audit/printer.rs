//! Shows records as a table or as JSON.

use std::io::{self, BufWriter, StdoutLock, Write};

use gpu_mode_core::audit::{GpuChange, Record};
use gpu_mode_core::util::join;
use gpu_mode_job::mode::ComputeMode;
use gpu_mode_job::text::printable_json;
use jiff::tz::TimeZone;

use crate::Output;
use crate::table::{self, Style, or_dash};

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
            return writeln!(self.out, "{}", printable_json(json));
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
            record.event.to_string(),
            record.result.to_string(),
            or_dash(record.mode),
            or_dash(record.source),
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
