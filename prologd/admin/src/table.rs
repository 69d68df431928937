//! Aligned tables, coloured only on a terminal.

use std::io::{self, IsTerminal, Write};

use gpu_mode_job::text::printable;
use gpu_mode_job::variable;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Plain = 0,
    Bold = 1,
    Red = 31,
    Green = 32,
    Yellow = 33,
}

impl Style {
    pub fn paint(self, text: &str) -> String {
        let wanted =
            variable("NO_COLOR").is_none() && variable("TERM").is_none_or(|term| term != "dumb");
        if self != Style::Plain && wanted && io::stdout().is_terminal() {
            format!("\x1b[{}m{text}\x1b[0m", self as u8)
        } else {
            text.to_owned()
        }
    }
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

/// One row, with each cell made printable and padded to its column's width.
pub fn line(cells: &[impl AsRef<str>], widths: &[usize]) -> String {
    let padded = cells
        .iter()
        .zip(widths)
        .map(|(cell, width)| format!("{:width$}", printable(cell.as_ref())));
    padded.collect::<Vec<_>>().join("  ").trim_end().to_owned()
}

pub fn print<const N: usize>(header: [&str; N], rows: &[(Style, [String; N])]) -> io::Result<()> {
    let widest = |column: usize| {
        rows.iter()
            .map(|(_, cells)| printable(&cells[column]).chars().count())
            .max()
    };
    let widths: Vec<usize> = (0..N)
        .map(|column| widest(column).unwrap_or(0).max(header[column].len()))
        .collect();
    let mut out = io::stdout().lock();
    writeln!(out, "{}", Style::Bold.paint(&line(&header, &widths)))?;
    rows.iter()
        .try_for_each(|(style, cells)| writeln!(out, "{}", style.paint(&line(cells, &widths))))
}
