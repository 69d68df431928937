//! Compares what the jobs and the driver saw with the audit logs.

use std::collections::BTreeMap;

use e2e::{Cluster, Node};
use gpu_mode_core::audit::{Event, Outcome, Record};
use gpu_mode_core::hostlist;
use gpu_mode_core::policy::Source;

pub struct Count {
    pub name: &'static str,
    pub total: usize,
    pub bad: Vec<String>,
}

/// By node and job.
type Records = BTreeMap<(String, u32), Vec<Record>>;

fn records_of(node: Node<'_>) -> Vec<Record> {
    let records = node.records().into_iter();
    records
        .map(|record| serde_json::from_value(record).unwrap())
        .collect()
}

fn is_request(record: &Record) -> bool {
    matches!(record.event, Event::Apply | Event::Refuse)
}

/// A forced restore changes the GPUs under tasks that have started. One that is launched after it
/// must be refused.
fn wrong_modes(cluster: &Cluster, records: &Records) -> Count {
    let is_excused = |line: &&str| {
        let words: Vec<&str> = line.split(' ').collect();
        let launched: i64 = words[2].parse().unwrap();
        let mut jobs_records = records
            .get(&(words[1].to_owned(), words[0].parse().unwrap()))
            .into_iter()
            .flatten();
        jobs_records.any(|record| {
            record.event == Event::Restore
                && record.source == Some(Source::Admin)
                && record.time.as_millisecond() >= launched
        })
    };
    let wrong = cluster.read("/work/wrong");
    Count {
        name: "checks that found a wrong mode",
        total: wrong.lines().count() + cluster.read("/work/right").lines().count(),
        bad: wrong
            .lines()
            .filter(|line| !is_excused(line))
            .map(str::to_owned)
            .collect(),
    }
}

/// A script may start only if each of its nodes has last answered the job with its mode.
fn refused_jobs_started(cluster: &Cluster, records: &Records) -> Count {
    let was_granted_everywhere = |line: &&str| {
        let words: Vec<&str> = line.split(' ').collect();
        let (job_id, started): (u32, i64) = (words[0].parse().unwrap(), words[2].parse().unwrap());
        let mut nodes = cluster
            .nodes()
            .filter(|node| hostlist::contains(words[1], node.name).unwrap());
        nodes.all(|node| {
            let mut jobs_records = records
                .get(&(node.name.to_owned(), job_id))
                .into_iter()
                .flatten();
            let last = jobs_records
                .rfind(|record| is_request(record) && record.time.as_millisecond() <= started);
            last.is_some_and(|record| record.result == Outcome::Ok)
        })
    };
    let started = cluster.read("/work/started");
    Count {
        name: "scripts that started before each node had given the mode",
        total: started.lines().count(),
        bad: started
            .lines()
            .filter(|line| !was_granted_everywhere(line))
            .map(str::to_owned)
            .collect(),
    }
}

/// The times that the driver saw a GPU leave exclusive mode, against the audit log's records of
/// that GPU.
fn unaudited_changes(cluster: &Cluster) -> Count {
    let mut count = Count {
        name: "changes that the audit log lacks",
        total: 0,
        bad: Vec::new(),
    };
    for node in cluster.nodes() {
        let records = records_of(node);
        for minor in 0..8 {
            let events = node.driver_events(&format!("set {minor} "));
            let mut sets: Vec<String> = events.into_iter().map(|(_, set)| set).collect();
            sets.dedup();
            let made = sets.iter().filter(|set| set.ends_with(" 0")).count();
            // An apply that was rolled back is one record, whatever it had set by then.
            let tells = |record: &&Record| {
                let mut gpus = record.gpus.iter().filter(|gpu| gpu.minor.0 == minor);
                is_request(record)
                    && gpus.any(|gpu| gpu.before != gpu.after || record.result != Outcome::Ok)
            };
            let told = records.iter().filter(tells).count();
            count.total += made;
            count
                .bad
                .extend((told..made).map(|_| format!("{} GPU {minor}", node.name)));
        }
    }
    count
}

pub fn all(cluster: &Cluster) -> [Count; 3] {
    let mut records = Records::new();
    for record in cluster.nodes().flat_map(records_of) {
        records
            .entry((record.node.clone(), record.job_id.unwrap_or(0)))
            .or_default()
            .push(record);
    }
    let refusals = records
        .values()
        .flatten()
        .filter(|record| record.event == Event::Refuse);
    println!("refusals on record: {}", refusals.count());
    [
        wrong_modes(cluster, &records),
        refused_jobs_started(cluster, &records),
        unaudited_changes(cluster),
    ]
}
