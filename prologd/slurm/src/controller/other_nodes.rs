//! Whether a job can run without this node. Slurm answers that only for a job that is already
//! pending, and by then a wrong guess would leave it pending for good. So this compares nodes, and
//! says no where it is in doubt.

use std::io;

use gpu_mode_core::hostlist;
use gpu_mode_job::verdict::{Known, Verdict};

use crate::controller::commands::{Commands, output};
use crate::controller::listing::QueuedJob;

/// A node's states, as `sinfo` shortens them, in which it takes jobs sooner or later.
const IN_SERVICE: [&str; 5] = ["idle", "mix", "alloc", "comp", "plnd"];
/// What a state may end in: signs of power saving, a reboot or a planned job. `*` and `$` are not
/// among them.
const HARMLESS_SIGNS: [char; 8] = ['~', '#', '%', '!', '@', '^', '-', '+'];
const ANY_LAYOUT: &str = "*:*:*";

/// Features come last, since they may have a `|` in them.
const JOB_FORMAT: &str = "--format=%T|%P|%D|%C|%d|%z|%O|%v|%n|%x|%f";
/// For a job in any other state, the numbers are those of the nodes that it has yet to leave.
const RUNNING: &str = "RUNNING|";
const TRES_FORMAT: &str =
    "--Format=tres-alloc:0|,tres-per-node:0|,tres-per-job:0|,tres-per-task:0|,tres-per-socket:0|";
const NODE_FORMAT: &str = "--format=node|%N|%t|%c|%m|%d|%z|%f|%G";

/// What a job has asked for.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    partitions: String,
    nodes: usize,
    /// Of the whole job, so no node needs more.
    cpus: u64,
    memory_mb: u64,
    disk_mb: u64,
    /// On this node, if that is known and holds for any other.
    gpus: Option<u64>,
    /// It names numbers of sockets, cores or threads.
    has_layout: bool,
    /// It is in a reservation, or wants nodes that are next to each other.
    is_tied_to_place: bool,
    required: String,
    excluded: String,
    /// The texts of its `--constraint` and of its GRES options.
    constraint: String,
    gres: String,
}

/// One row of `sinfo`.
struct NodeRow<'a> {
    name: &'a str,
    state: &'a str,
    cpus: u64,
    memory_mb: u64,
    disk_mb: u64,
    layout: &'a str,
    features: &'a str,
    /// Each item's name with its type, such as `gpu:a100`, and its count.
    gres: Vec<(&'a str, &'a str)>,
}

/// The fields of a row that starts with `mark`. Slurm's word for none becomes empty.
fn fields<'a, const N: usize>(row: &'a str, mark: &str) -> Option<[&'a str; N]> {
    let mut fields = row.strip_prefix(mark)?.splitn(N, '|');
    Some(std::array::from_fn(|_| {
        fields
            .next()
            .filter(|field| *field != "(null)")
            .unwrap_or_default()
    }))
}

/// Reads `500`, `500M` or `1.50G`, rounding up. What is not understood is more than any node has.
fn megabytes(text: &str) -> u64 {
    let (number, unit) = match text.as_bytes().last() {
        Some(b'G') => (text.trim_end_matches('G'), 1 << 10),
        Some(b'T') => (text.trim_end_matches('T'), 1 << 20),
        _ => (text.trim_end_matches('M'), 1),
    };
    let (whole, rounding) = number
        .split_once('.')
        .map_or((number, 0), |(whole, _)| (whole, 1));
    whole.parse::<u64>().map_or(u64::MAX, |whole| {
        whole.saturating_add(rounding).saturating_mul(unit)
    })
}

/// Whether a request has this name as a word of its own.
fn mentions(request: &str, name: &str) -> bool {
    request
        .split(|c| "&|,:=/*[]()".contains(c))
        .any(|word| word == name)
}

fn parse_node(row: &str) -> Option<NodeRow<'_>> {
    let [name, state, cpus, memory, disk, layout, features, gres] = fields(row, "node|")?;
    // In `gpu:2(S:0,1),shard:8`, what stands in parentheses leaves pieces with no count.
    let items = gres
        .split(',')
        .filter_map(|item| item.split('(').next()?.rsplit_once(':'));
    Some(NodeRow {
        name,
        state,
        cpus: cpus.parse().ok()?,
        memory_mb: memory.parse().ok()?,
        disk_mb: disk.parse().ok()?,
        layout,
        features,
        gres: items.collect(),
    })
}

impl NodeRow<'_> {
    /// How many it has of a GRES such as `gpu` or `gpu:a100`.
    fn count(&self, kind: &str) -> u64 {
        let is_of_kind = |name: &str| name == kind || name.split(':').next() == Some(kind);
        let items = self.gres.iter().filter(|(name, _)| is_of_kind(name));
        items
            .filter_map(|(_, count)| count.parse::<u64>().ok())
            .sum()
    }
}

/// A list that is not understood may have any node in it.
fn may_contain(list: &str, node: &str) -> bool {
    !list.is_empty() && hostlist::contains(list, node) != Some(false)
}

fn with_node(list: &str, node: &str) -> String {
    let comma = if list.is_empty() { "" } else { "," };
    format!("{list}{comma}{node}")
}

/// `None` if the list is too long to count.
fn count_nodes(list: &str) -> Option<usize> {
    if list.is_empty() {
        return Some(0);
    }
    hostlist::expand(list).map(|nodes| nodes.len())
}

/// Adds a node to a pending job's `ExcNodeList`, if that still has `count_before` nodes. Otherwise
/// this or another node of the same run is there already, and nobody has checked that the job can do
/// without two.
pub fn exclude_if_unchanged(
    slurm: &dyn Commands,
    job: &QueuedJob,
    node: &str,
    count_before: usize,
) -> io::Result<()> {
    let address = format!("--jobs={}", job.address);
    let rows = output(
        slurm,
        "squeue",
        &[
            "--noheader",
            "--all",
            "--states=all",
            "--format=excluded|%x",
            &address,
        ],
    )?;
    let excluded = rows.lines().find_map(|row| fields(row, "excluded|"));
    match excluded {
        Some([list]) if count_nodes(list) == Some(count_before) => {
            job.update(slurm, "ExcNodeList", &with_node(list, node))
        }
        Some(_) | None => Ok(()),
    }
}

impl Needs {
    pub fn fetch(slurm: &dyn Commands, job: &QueuedJob, verdict: &Verdict) -> io::Result<Needs> {
        let address = format!("--jobs={}", job.address);
        let list = |format| {
            output(
                slurm,
                "squeue",
                &["--noheader", "--all", "--states=all", format, &address],
            )
        };
        // Slurm 22.05 has no one format with all of these.
        let tres = list(TRES_FORMAT)?;
        let needs = Needs::parse(&list(JOB_FORMAT)?, &tres);
        let mut needs =
            needs.ok_or_else(|| io::Error::other("squeue does not show the job as running"))?;
        let gpus = verdict.gpus();
        if gpus.known == Known::Exactly && needs.nodes == 1 {
            needs.gpus = Some(gpus.positions.split(',').count() as u64);
        }
        Ok(needs)
    }

    fn parse(job: &str, tres: &str) -> Option<Needs> {
        let [
            partitions,
            nodes,
            cpus,
            disk,
            layout,
            contiguous,
            reservation,
            required,
            excluded,
            constraint,
        ] = job.lines().find_map(|row| fields(row, RUNNING))?;
        let (allocated, gres) = tres.lines().last()?.split_once('|')?;
        let memory = allocated
            .split(',')
            .find_map(|item| item.strip_prefix("mem="));
        Some(Needs {
            partitions: partitions.to_owned(),
            nodes: nodes.split('-').next()?.parse().unwrap_or(usize::MAX),
            cpus: cpus.parse().unwrap_or(u64::MAX),
            memory_mb: memory.map_or(u64::MAX, megabytes),
            disk_mb: megabytes(disk),
            gpus: None,
            has_layout: layout != ANY_LAYOUT || !gres.trim_end().ends_with("N/A|"),
            is_tied_to_place: contiguous != "0" || !reservation.is_empty(),
            required: required.to_owned(),
            excluded: excluded.to_owned(),
            constraint: constraint.to_owned(),
            gres: gres.to_owned(),
        })
    }

    fn has_the_gres(&self, other: &NodeRow<'_>, this: &NodeRow<'_>) -> bool {
        let has_gpus =
            |kind: &str| other.count(kind) >= this.count(kind).min(self.gpus.unwrap_or(u64::MAX));
        let has_item = |item: &(&str, &str)| match item.0.split_once(':').unwrap_or((item.0, "")) {
            ("gpu", "") => true,
            ("gpu", model) => !mentions(&self.gres, model) || has_gpus(item.0),
            (name, _) => !mentions(&self.gres, name) || other.gres.contains(item),
        };
        has_gpus("gpu") && this.gres.iter().all(has_item)
    }

    /// Whether `other` has all that the job can have been using of `this` node.
    fn can_replace(&self, other: &NodeRow<'_>, this: &NodeRow<'_>) -> bool {
        let mut wanted_features = this
            .features
            .split(',')
            .filter(|name| !name.is_empty() && mentions(&self.constraint, name));
        IN_SERVICE.contains(&other.state.trim_end_matches(HARMLESS_SIGNS))
            && other.cpus >= this.cpus.min(self.cpus)
            && other.memory_mb >= this.memory_mb.min(self.memory_mb)
            && other.disk_mb >= this.disk_mb.min(self.disk_mb)
            && (!self.has_layout || other.layout == this.layout)
            && wanted_features.all(|name| mentions(other.features, name))
            && self.has_the_gres(other, this)
    }

    /// Whether `sinfo` shows enough nodes for the job, apart from `node` and those that it
    /// excludes.
    fn fits_elsewhere(&self, sinfo: &str, node: &str) -> bool {
        let mut nodes: Vec<NodeRow<'_>> = sinfo.lines().filter_map(parse_node).collect();
        // A node has a row for each of its partitions.
        nodes.dedup_by_key(|row| row.name);
        let Some(this) = nodes.iter().find(|row| row.name == node) else {
            return false;
        };
        let is_allowed =
            |other: &&NodeRow<'_>| other.name != node && !may_contain(&self.excluded, other.name);
        let replacements = nodes
            .iter()
            .filter(is_allowed)
            .filter(|other| self.can_replace(other, this));
        replacements.count() >= self.nodes
    }

    /// How many nodes the job excludes, or 0 if they are too many to count.
    pub fn excluded_count(&self) -> usize {
        count_nodes(&self.excluded).unwrap_or(0)
    }

    /// The job's `ExcNodeList` with `node` in it. `None` if it has that node already, or cannot do
    /// without it.
    pub fn exclusion(&self, slurm: &dyn Commands, node: &str) -> io::Result<Option<String>> {
        let is_named = may_contain(&self.required, node) || may_contain(&self.excluded, node);
        if is_named || self.is_tied_to_place {
            return Ok(None);
        }
        let partitions = format!("--partition={}", self.partitions);
        let sinfo = output(
            slurm,
            "sinfo",
            &["--noheader", "--Node", NODE_FORMAT, &partitions],
        )?;
        if !self.fits_elsewhere(&sinfo, node) {
            return Ok(None);
        }
        Ok(Some(with_node(&self.excluded, node)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const THIS: &str = "node|n1|mix|64|256000|0|2:32:1|ib,fast|gpu:a100:4(S:0,1),nic:2";

    fn job(nodes: u32, constraint: &str, gres: &str) -> Needs {
        let row = format!("RUNNING|gpu|{nodes}|8|0|*:*:*|0|(null)|||{constraint}");
        let tres = format!("cpu=8,mem=1.50G,node=1|{gres}|N/A|N/A|N/A|");
        Needs {
            gpus: Some(2).filter(|_| nodes == 1),
            ..Needs::parse(&row, &tres).unwrap()
        }
    }

    #[test]
    fn another_node_must_have_what_the_job_asked_for() {
        let plain = || job(1, "(null)", "gres/gpu:2");
        for (needs, other, expected) in [
            (plain(), "idle~|8|2048|0|1:8:1|(null)|gpu:v100:2", true),
            (plain(), "drain|8|2048|0|1:8:1|(null)|gpu:v100:2", false),
            (plain(), "idle*|8|2048|0|1:8:1|(null)|gpu:v100:2", false),
            (plain(), "idle|4|2048|0|1:4:1|(null)|gpu:v100:2", false),
            (plain(), "idle|8|1024|0|1:8:1|(null)|gpu:v100:2", false),
            (plain(), "idle|8|2048|0|1:8:1|(null)|gpu:1", false),
            (plain(), "idle|8|2048|0|1:8:1|(null)|(null)", false),
            (
                job(1, "", "gres:gpu:a100:2"),
                "idle|8|2048|0|1:8:1||gpu:v100:2",
                false,
            ),
            (
                job(1, "", "gres:gpu:a100:2"),
                "idle|8|2048|0|1:8:1||gpu:a100:2",
                true,
            ),
            (
                job(1, "", "gres/gpu:2,gres/nic:1"),
                "idle|8|2048|0|1:8:1||gpu:2",
                false,
            ),
            (
                job(1, "fast|big", "gres/gpu:2"),
                "idle|8|2048|0|1:8:1|ib|gpu:2",
                false,
            ),
            (
                job(1, "fast|big", "gres/gpu:2"),
                "idle|8|2048|0|1:8:1|fast|gpu:2",
                true,
            ),
            (
                job(2, "", "gres/gpu:2"),
                "idle|64|256000|0|2:32:1||gpu:4",
                false,
            ),
        ] {
            let sinfo = format!("{THIS}\nnode|n2|{other}\nnode|n2|{other}\n");
            assert_eq!(
                needs.fits_elsewhere(&sinfo, "n1"),
                expected,
                "{needs:?} {other}"
            );
            let excluded = "n[2-5]".to_owned();
            assert!(!Needs { excluded, ..needs }.fits_elsewhere(&sinfo, "n1"));
        }
    }
}
