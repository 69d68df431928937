//! Reads a job's GPUs on one node from the output of `scontrol show job -d`.
//!
//! That output also holds the job's name, comment and command line, newlines and all, so a user can
//! add any line to it. They cannot take one away. So nothing here depends on where a line stands: a
//! line counts only if it is the only one of its kind, and is therefore Slurm's own.

use std::collections::BTreeSet;

use gpu_mode_core::allocation::Part;
use gpu_mode_core::gpu::Position;
use gpu_mode_core::hostlist;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JobGres {
    /// The positions of whole GPUs.
    pub gpus: Vec<Position>,
    pub part: Option<Part>,
    /// The items of the row that are shares. Those on GPUs of different types are different items.
    pub share_items: usize,
}

impl JobGres {
    fn add_share(&mut self, part: Part) {
        self.part = Some(part);
        self.share_items += 1;
    }
}

const IMITATED: &str =
    "the job's name, comment or command line imitates the output of scontrol; change that text";

/// Splits at the commas that stand outside parentheses.
fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0usize;
    list.split(move |c| {
        match c {
            '(' => depth += 1,
            ')' => depth = depth.saturating_sub(1),
            _ => {}
        }
        c == ',' && depth == 0
    })
}

/// Reads `gpu:a100:2(IDX:0-1),shard:1(1/4)`.
fn parse_gres(text: &str) -> Result<JobGres, String> {
    let not_understood = || format!("Slurm's GRES text is not understood: {text:.120}");
    let mut gres = JobGres::default();
    for item in items(text).filter(|item| !item.is_empty()) {
        let head = item.split("(IDX:").next().unwrap_or_default();
        match head.split([':', '(']).next().unwrap_or_default() {
            "shard" => gres.add_share(Part::Shard),
            "mps" => gres.add_share(Part::Mps),
            "gpu" => {
                let count = head
                    .rsplit(':')
                    .next()
                    .and_then(|count| count.parse::<usize>().ok());
                let indices = item[head.len()..]
                    .strip_prefix("(IDX:")
                    .and_then(|rest| rest.strip_suffix(')'));
                let positions = match indices {
                    Some("" | "N/A") | None => Vec::new(),
                    Some(indices) => hostlist::numbers(indices).ok_or_else(not_understood)?,
                };
                if count != Some(positions.len()) {
                    return Err(not_understood());
                }
                gres.gpus.extend(positions.into_iter().map(Position));
            }
            _ => {}
        }
    }
    gres.gpus.sort();
    if gres.gpus.windows(2).any(|pair| pair[0] == pair[1]) {
        return Err(not_understood());
    }
    Ok(gres)
}

fn lines<'a>(output: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    output
        .split('\n')
        .filter_map(move |line| line.trim_start().strip_prefix(key))
}

fn first_word(text: &str) -> &str {
    text.split(' ').next().unwrap_or_default()
}

/// The host list of the job, if it is running. Only such a job is sure to have rows of its own.
fn nodes_if_running(output: &str, job_id: u32) -> Result<Option<&str>, String> {
    // One state line also proves that this is one job.
    let [state] = lines(output, "JobState=").collect::<Vec<_>>()[..] else {
        return Err(IMITATED.to_owned());
    };
    let [nodes] = lines(output, "NodeList=").collect::<Vec<_>>()[..] else {
        return Err(IMITATED.to_owned());
    };
    let is_running = ["RUNNING", "CONFIGURING", "SUSPENDED"].contains(&first_word(state));
    let is_this_job = output.contains(&format!("JobId={job_id} "));
    Ok((is_running && is_this_job).then(|| first_word(nodes)))
}

fn parse_row(row: &str) -> Result<JobGres, String> {
    let (_, gres) = row
        .split_once(" GRES=")
        .ok_or("a row of scontrol's has no GRES")?;
    parse_gres(gres.trim_end())
}

/// The job's whole GPUs on all its nodes. Each node must have exactly one row.
pub fn count_all(output: &str, job_id: u32) -> Result<u32, String> {
    let nodes =
        nodes_if_running(output, job_id)?.ok_or("the controller does not have the job running")?;
    let nodes = hostlist::expand(nodes).ok_or("the job's list of nodes is not understood")?;
    let mut uncounted = BTreeSet::from_iter(nodes);
    let mut count = 0u32;
    for row in lines(output, "Nodes=") {
        let gpus = parse_row(row)?.gpus.len() as u32;
        for node in hostlist::expand(first_word(row)).ok_or(IMITATED)? {
            uncounted.take(&node).ok_or(IMITATED)?;
            count = count.saturating_add(gpus);
        }
    }
    match uncounted.first() {
        Some(node) => Err(format!("scontrol has no row for {node}")),
        None => Ok(count),
    }
}

pub fn parse(output: &str, job_id: u32, node: &str) -> Result<JobGres, String> {
    let is_here = |list: &str| hostlist::contains(first_word(list), node);
    if nodes_if_running(output, job_id)?.and_then(is_here) != Some(true) {
        return Err("the controller does not have the job running here".to_owned());
    }
    // A row that cannot be read might be this node's.
    let rows: Vec<&str> = lines(output, "Nodes=")
        .filter(|row| is_here(row) != Some(false))
        .take(2)
        .collect();
    match rows[..] {
        [row] => parse_row(row),
        [] => Err("scontrol has no row for this node".to_owned()),
        _ => Err(IMITATED.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn show(name: &str, state: &str, rows: &str) -> String {
        format!(
            "JobId=7 JobName={name}\n   JobState={state} Reason=None\n   NodeList=n[1-3]\n   \
             NumNodes=3\n{rows}   Command=x\n"
        )
    }

    const ROWS: &str = "     Nodes=n[1-2] CPU_IDs=0 Mem=0 \
                        GRES=gpu:v100:2(IDX:2-3),gpu:a100:1(IDX:0),nic:1(IDX:0)\n     Nodes=n3 \
                        CPU_IDs=0 Mem=0 GRES=shard:1(0/4,1/4)\n";

    #[test]
    fn every_type_on_this_node_is_read() {
        let output = show("x", "RUNNING", ROWS);
        assert_eq!(
            parse(&output, 7, "n2").unwrap().gpus,
            [0, 2, 3].map(Position)
        );
        assert_eq!(
            parse(&output, 7, "n3").unwrap(),
            JobGres {
                gpus: Vec::new(),
                part: Some(Part::Shard),
                share_items: 1
            }
        );
        assert!(parse(&output, 7, "n4").is_err() && parse(&output, 8, "n1").is_err());
    }

    #[test]
    fn text_from_the_user_can_refuse_a_job_but_never_move_it() {
        let row = "\n     Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:1)";
        for output in [
            show(row, "RUNNING", ROWS),
            show(
                &format!("\n   JobState=RUNNING x\n   NodeList=n1{row}\n\nJobId=8 "),
                "RUNNING",
                ROWS,
            ),
            // Requeued during its prolog, the job has no row of its own.
            show(row, "PENDING", ""),
            show(&format!("\n   JobState=RUNNING x{row}"), "PENDING", ""),
            show(&format!("\n   NodeList=n1{row}"), "RUNNING", "").replace("n[1-3]", "n9"),
        ] {
            assert!(parse(&output, 7, "n1").is_err(), "{output}");
        }
        assert_eq!(
            parse(&show(&row[1..], "RUNNING", ROWS), 7, "n1")
                .unwrap()
                .gpus
                .len(),
            3
        );
    }

    #[test]
    fn text_from_the_user_cannot_change_the_count_of_all_gpus() {
        assert_eq!(count_all(&show("x", "RUNNING", ROWS), 7), Ok(6));
        for node in ["n1", "n9"] {
            let row = format!("\n     Nodes={node} CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:1)");
            assert_eq!(
                count_all(&show(&row, "RUNNING", ROWS), 7),
                Err(IMITATED.to_owned())
            );
        }
        assert!(count_all(&show("x", "RUNNING", ""), 7).is_err());
    }

    #[test]
    fn counts_must_match_their_indices() {
        assert_eq!(parse_gres("gpu:(null):0(IDX:N/A)"), Ok(JobGres::default()));
        for text in [
            "gpu:2(IDX:0)",
            "gpu:2",
            "gpu:a:1(IDX:0),gpu:b:1(IDX:0)",
            "gpu(CNT:1)",
        ] {
            assert!(parse_gres(text).is_err(), "{text}");
        }
    }
}
