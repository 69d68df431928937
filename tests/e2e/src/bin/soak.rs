//! `make soak [ARGS="JOBS SEED"]`: many real jobs on two nodes, under random kills, cancels and requeues.
//!
//! n1's daemon is killed again and again. n2's never is, so that its memory and descriptors can be watched.

use std::collections::BTreeMap;
use std::time::Duration;

use e2e::{Cluster, Node, Spec, release_argument, wait_until};
use fastrand::Rng;

const QUEUE_DEPTH: usize = 24;
/// The allocator may keep this much more at the end than after the first fifth.
const MEMORY_SLACK_KB: u64 = 512;

/// The device cgroup shows a job only its own GPUs. All must have the letter `$1` each time it looks.
const CHECK: &str = r#"#!/bin/bash
seen=$(modes) && [[ $seen ]] || exit 0
if [[ $seen =~ ^$1+$ ]]; then echo "$SLURM_JOB_ID $HOSTNAME" >>/work/right; else echo "$SLURM_JOB_ID $HOSTNAME $1 $seen" >>/work/wrong; fi
"#;

fn submit(cluster: &Cluster, rng: &mut Rng) {
    let shape = format!(
        "--requeue -N{} --gres=gpu:{}",
        rng.choice([1, 1, 1, 2]).unwrap(),
        rng.u8(1..=3)
    );
    let pause = rng.u8(..10);
    let life = |letter: char| {
        format!("check {letter}; srun check {letter}; sleep 0.{pause}; check {letter}")
    };
    let (option, script) = match rng.u8(..12) {
        0..=5 => ("--gpu-mode=p2p", life('D')),
        6 | 7 => ("--gpu-mode=exclusive", life('E')),
        8 => ("", "srun --gpu-mode=p2p check D && check D".to_owned()),
        9 => (
            "--gpu-mode=prohibited",
            "echo \"$SLURM_JOB_ID was not refused\" >>/work/wrong".to_owned(),
        ),
        _ => ("", "true".to_owned()),
    };
    cluster.submit(&format!("{shape} {option}"), &script);
}

/// Does some harm, and returns its name if it found a target.
fn harm(cluster: &Cluster, rng: &mut Rng, running: &[u32]) -> Option<&'static str> {
    // Hooks last milliseconds, so this lies in wait for one.
    let catch = |name: &str| {
        format!("for _ in {{1..40}}; do pid=$(pgrep -n {name}) && break; done; [ \"$pid\" ]")
    };
    let (name, script) = match (rng.u8(..8), rng.choice(running)) {
        (0, _) => (
            "daemon killed",
            format!(
                "{}; stop prologd KILL; start prologd",
                catch("-x prologd-nvml")
            ),
        ),
        (1, _) => (
            "helper killed",
            format!(
                "{} && kill -KILL $pid",
                catch("-f '^/usr/bin/gpu-mode (prolog|epilog|step)'")
            ),
        ),
        (2, _) => (
            "NVML child killed",
            format!("{} && kill -KILL $pid", catch("-x prologd-nvml")),
        ),
        (3, Some(id)) => ("cancelled", format!("scancel {id}")),
        (4, Some(id)) => ("requeued", format!("scontrol requeue {id}")),
        _ => return None,
    };
    (cluster.n1().root(&script).code == 0).then_some(name)
}

/// The daemon's resident kB and open descriptors, on an idle node.
fn footprint(node: Node<'_>) -> (u64, u64) {
    let look =
        "cd /proc/$(</run/prologd.started); awk '/VmRSS/ { print $2 }' status; ls fd | wc -l";
    let numbers: Vec<u64> = node
        .root(look)
        .ok()
        .text
        .lines()
        .map(|line| line.parse().unwrap())
        .collect();
    (numbers[0], numbers[1])
}

/// How many times the driver saw a GPU leave exclusive mode, and for how many of those the audit log has no record.
fn changes(node: Node<'_>) -> (usize, usize) {
    let records = node.records();
    let count = |minor: u64| {
        let mut sets: Vec<String> = node
            .driver_events(&format!("set {minor} "))
            .into_iter()
            .map(|(_, set)| set)
            .collect();
        sets.dedup();
        let made = sets.iter().filter(|set| set.ends_with(" 0")).count();
        // An apply that was rolled back is one record, whatever it had set by then.
        let tells = |record: &&serde_json::Value| {
            let mut gpus = record["gpus"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|gpu| gpu["minor"] == minor);
            let is_apply = record["event"] == "apply" || record["event"] == "refuse";
            is_apply && gpus.any(|gpu| gpu["before"] != gpu["after"] || record["result"] != "ok")
        };
        (
            made,
            made.saturating_sub(records.iter().filter(tells).count()),
        )
    };
    (0..8)
        .map(count)
        .fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1))
}

fn main() {
    let argument = |at: usize, default: u64| {
        std::env::args()
            .nth(at)
            .map_or(default, |word| word.parse().unwrap())
    };
    let (release, total, seed) = (release_argument(), argument(2, 1000), argument(3, 1));
    let spec = Spec::new(release)
        .two_nodes()
        .minors([2, 3, 0, 1, 6, 7, 4, 5])
        .confined()
        .set("MinJobAge", "3600");
    let cluster = spec.file("/usr/local/bin/check", CHECK).start();
    // Long enough to be caught in.
    cluster
        .nodes()
        .for_each(|node| node.switch("attach-ms", "20"));
    let (mut rng, mut harms, mut submitted, mut footprints) =
        (Rng::with_seed(seed), BTreeMap::new(), 0, Vec::new());

    for target in [total / 5, total] {
        loop {
            assert_eq!(
                cluster.root("sinfo -h -t drain -o '%N %E'").text,
                "",
                "a node was drained"
            );
            let queue = cluster.root("squeue -h -o '%A %T %r'").ok().text;
            if queue.is_empty() && submitted == target {
                break;
            }
            let ids = |part| {
                queue
                    .lines()
                    .filter(move |it| it.contains(part))
                    .map(|it| it.split(' ').next().unwrap().parse().unwrap())
            };
            ids("BeginTime").for_each(|id| {
                _ = cluster.root(&format!("scontrol update JobId={id} StartTime=now"))
            });
            for _ in (queue.lines().count()..QUEUE_DEPTH).take((target - submitted) as usize) {
                submit(&cluster, &mut rng);
                submitted += 1;
            }
            if let Some(name) = harm(&cluster, &mut rng, &ids("RUNNING").collect::<Vec<u32>>()) {
                *harms.entry(name).or_insert(0) += 1;
            }
            std::thread::sleep(Duration::from_millis(200));
        }
        cluster.wait_until_idle();
        wait_until("the last restores", || {
            cluster.nodes().all(|node| node.modes() == "EEEEEEEE")
        });
        footprints.push(footprint(cluster.node("n2")));
    }

    let (wrong, checks) = (
        cluster.read("/work/wrong"),
        cluster.read("/work/right").lines().count(),
    );
    let [(made_1, unrecorded_1), (made_2, unrecorded_2)] =
        ["n1", "n2"].map(|name| changes(cluster.node(name)));
    println!("Slurm {release}, simulated driver, seed {seed}: {total} jobs; {harms:?}");
    println!(
        "ends: {}",
        cluster
            .root("squeue -h -t all -o %T | sort | uniq -c | xargs")
            .text
    );
    println!(
        "checks from inside jobs: {checks} right, {} wrong",
        wrong.lines().count()
    );
    println!(
        "changes in the driver: {}, of which not in the audit log: {}",
        made_1 + made_2,
        unrecorded_1 + unrecorded_2
    );
    println!(
        "n2's daemon (kB, descriptors) after a fifth of the jobs and at the end: {footprints:?}"
    );
    assert!(
        checks > 0 && wrong.is_empty() && unrecorded_1 + unrecorded_2 == 0,
        "{wrong}"
    );
    assert!(
        footprints[1].0 <= footprints[0].0 + MEMORY_SLACK_KB && footprints[1].1 == footprints[0].1
    );
    cluster.assert_clean();
    println!("no GPU left changed, and no node drained");
}
