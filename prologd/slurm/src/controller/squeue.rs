//! The one reader of `squeue`.

use std::io;

use gpu_mode_job::verdict::new_run;

use crate::controller::commands::{Commands, output};

/// These fields of each job that the id names. They are either all names of `--Format`, or all
/// letters of `--format`, such as `%x`. Without an id, the controller would send its whole queue.
pub fn rows<const N: usize>(
    slurm: &dyn Commands,
    fields: [&str; N],
    job_id: u32,
) -> io::Result<Vec<[String; N]>> {
    // A field can have any text in it, but its author does not know this number.
    let end = format!("|{}|", new_run() % 1_000_000_000);
    let format = if fields.iter().all(|field| field.starts_with('%')) {
        format!("--format={}{end}", fields.join(&end))
    } else {
        format!(
            "--Format={}",
            fields.map(|name| format!("{name}:0{end}")).join(",")
        )
    };
    let jobs = format!("--jobs={job_id}");
    let words = ["--noheader", "--all", "--states=all", &format, &jobs];
    let text = output(slurm, "squeue", &words)?;
    let cells: Vec<&str> = text.split(&end).collect();
    // squeue goes on after a field that it does not know, and says so before its first row.
    if let Some(line) = cells[0]
        .lines()
        .find(|line| line.contains("error: Invalid"))
    {
        return Err(io::Error::other(format!("{line:.200}")));
    }
    let row = |cells: &[&str]| {
        std::array::from_fn(|at| match at {
            // Before a row are the last one's line end, and any warnings.
            0 => cells[0].rsplit('\n').next().unwrap_or_default().to_owned(),
            _ => cells[at].to_owned(),
        })
    };
    Ok(cells.chunks_exact(N).map(row).collect())
}
