//! `make soak [ARGS="JOBS SEED"]`: many real jobs on three nodes, under random harm.
//!
//! n1's processes are killed again and again. n2's daemon never is, so that its memory and
//! descriptors can be watched. n3 has a GPU that takes no mode, so it refuses some jobs.

mod count;
mod harm;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use e2e::{Cluster, Node, Spec, release_argument, wait_until};
use fastrand::Rng;

const QUEUE_DEPTH: usize = 60;
/// The allocator may keep this much more at the end than after the first fifth.
const MEMORY_SLACK_KB: u64 = 512;
const STALL_LIMIT: Duration = Duration::from_secs(600);

/// The device cgroup shows a job only its own GPUs. All must have the letter `$1` each time it
/// looks, unless a signal ends that look. `$2` is when the step was launched, in milliseconds, or 0.
const CHECK: &str = r#"#!/bin/bash
seen=$(modes) || { (($? > 128)) && exit; seen=unreadable; }
if [[ $SLURM_JOB_GPU_MODE == mps ]]; then
    ! nvidia-cuda-mps-control <<<get_server_list 2>&1 | grep -q "Cannot find" || grep -qsx "$SLURM_JOB_ID" /work/mps-killed || seen=no-mps
    echo >>/work/mps-checks
fi
if [[ $seen =~ ^$1+$ ]]; then file=right; else file=wrong; fi
echo "$SLURM_JOB_ID $HOSTNAME ${2:-0} $1 $seen" >>/work/$file
"#;

const RULES: &str = "[[rule]]\npartition = 'defaults'\ndefault = 'p2p'\n[[rule]]\nallow = ['p2p', 'exclusive', 'mps']";

/// The first line of each script that is due a mode.
const STARTED: &str = r#"echo "$SLURM_JOB_ID $SLURM_JOB_NODELIST $(date +%s%3N)" >>/work/started"#;

fn sbatch_line(rng: &mut Rng) -> String {
    let nodes = rng.choice([1, 1, 1, 1, 1, 1, 1, 2, 2, 3]).unwrap();
    let (gpus, pause) = (rng.choice([1, 1, 2, 3]).unwrap(), rng.u8(..5));
    let step = |letter: char| format!("check {letter} $(date +%s%3N)");
    let life = |letter| {
        format!(
            "{STARTED}; sleep 0.{pause}; srun {}; check {letter}",
            step(letter)
        )
    };
    let (option, script) = match rng.u8(..17) {
        0..=5 => ("--gpu-mode=p2p", life('D')),
        6 | 7 => ("--gpu-mode=exclusive", life('E')),
        8 => ("", format!("srun --gpu-mode=p2p {}", step('D'))),
        12..=14 => ("-p defaults", life('D')),
        9 => ("--gpu-mode=prohibited", STARTED.to_owned()),
        10 | 11 => ("--gpu-mode=mps", format!("trap : USR1 USR2; {}", life('E'))),
        _ => ("", "true".to_owned()),
    };
    format!(
        "sbatch -Q -o /dev/null --requeue -N{nodes} --gres=gpu:{gpus} {option} --wrap '{script}'\n"
    )
}

/// The daemon's resident kB and open descriptors, on an idle node.
fn footprint(node: Node<'_>) -> (u64, u64) {
    let script =
        "cd /proc/$(</run/prologd.started); awk '/VmRSS/ { print $2 }' status; ls fd | wc -l";
    let output = node.root(script).ok().text;
    let numbers: Vec<u64> = output.lines().map(|line| line.parse().unwrap()).collect();
    (numbers[0], numbers[1])
}

struct Soak<'a> {
    cluster: &'a Cluster,
    rng: Rng,
    submitted: usize,
    harms: BTreeMap<&'static str, u32>,
}

impl Soak<'_> {
    /// Keeps the queue full until this many jobs have been submitted and have ended.
    fn run_to(&mut self, total: usize) {
        let mut last_submission = Instant::now();
        loop {
            self.cluster
                .root("sinfo -h -t drain -o '%N %E'")
                .ok()
                .is("");
            let queue = self.cluster.root("squeue -h -o '%A %T %r %M'").ok().text;
            if queue.is_empty() && self.submitted == total {
                return;
            }
            assert!(
                last_submission.elapsed() < STALL_LIMIT,
                "these jobs are stuck:\n{queue}"
            );
            let ids_with = |word: &str| -> Vec<&str> {
                let rows = queue.lines().filter(|row| row.contains(word));
                rows.filter_map(|row| row.split(' ').next()).collect()
            };
            for id in ids_with("PENDING BeginTime") {
                // This fails if the job has moved on since it was listed, as does the release below.
                _ = self
                    .cluster
                    .root(&format!("scontrol update JobId={id} StartTime=now"))
                    .result();
            }
            for id in ids_with("PENDING JobHeld") {
                _ = self
                    .cluster
                    .root(&format!("scontrol release {id}"))
                    .result();
            }
            // Slurm holds a job that needs all three nodes once n3 has sent it away.
            for id in ids_with("PENDING BadConstraints") {
                self.cluster.root(&format!("scancel {id}")).ok();
            }
            let room = QUEUE_DEPTH
                .saturating_sub(queue.lines().count())
                .min(total - self.submitted);
            if room > 0 {
                let script: String = (0..room).map(|_| sbatch_line(&mut self.rng)).collect();
                self.cluster.user(&script).ok();
                self.submitted += room;
                last_submission = Instant::now();
            }
            if let Some(name) = harm::do_some(self.cluster, &mut self.rng, &ids_with("RUNNING")) {
                *self.harms.entry(name).or_default() += 1;
            }
            std::thread::sleep(Duration::from_millis(300));
        }
    }
}

fn main() {
    let argument = |at, default: usize| {
        std::env::args()
            .nth(at)
            .map_or(default, |word| word.parse().unwrap())
    };
    let (release, total, seed) = (release_argument(), argument(2, 10_000), argument(3, 1));
    let spec = Spec::new(release)
        .nodes(&["n1", "n2", "n3"])
        .minors([2, 3, 0, 1, 6, 7, 4, 5])
        .confined();
    let spec = spec
        .set("JobCompType", "jobcomp/filetxt")
        .set("JobCompLoc", "/work/ends")
        .set("MinJobAge", "30")
        // A step that ends while the controller is away reports again after 60 seconds. At the
        // default limit, which is the same, Slurm drains its node with or without gpu-mode.
        .set("UnkillableStepTimeout", "200")
        .set("PrologFlags", "Alloc,Contain")
        .line("PartitionName=defaults Nodes=ALL")
        .config(RULES);
    let cluster = spec
        .file("/usr/local/bin/check", CHECK)
        .prepare("as-user alice touch wrong")
        .start();
    // Long enough to be caught in.
    cluster
        .nodes()
        .for_each(|node| node.switch("attach-ms", "20"));
    cluster.node("n3").switch("7.set-error", "3");

    let mut soak = Soak {
        cluster: &cluster,
        rng: Rng::with_seed(seed as u64),
        submitted: 0,
        harms: BTreeMap::new(),
    };
    let mut footprints = Vec::new();
    for target in [total / 5, total] {
        soak.run_to(target);
        cluster.wait_until_idle();
        wait_until("the last restores", || {
            cluster.nodes().all(|node| node.modes() == "EEEEEEEE")
        });
        footprints.push(footprint(cluster.node("n2")));
    }

    println!("Slurm {release}, simulated kernel module, seed {seed}: {total} jobs");
    println!("harm: {:?}", soak.harms);
    let ends = cluster.root("grep -o 'JobState=[A-Z_]*' /work/ends | sort | uniq -c | xargs");
    println!("ends of runs: {}", ends.ok().text);
    let counts = count::all(&cluster);
    for count in &counts {
        println!(
            "{}: {} of {} {:?}",
            count.name,
            count.bad.len(),
            count.total,
            count.bad
        );
    }
    println!("n2's daemon (kB, descriptors) after a fifth and at the end: {footprints:?}");
    assert!(
        counts
            .iter()
            .all(|count| count.total > 0 && count.bad.is_empty())
    );
    assert!(
        footprints[1].0 <= footprints[0].0 + MEMORY_SLACK_KB && footprints[1].1 == footprints[0].1
    );
    cluster.assert_clean();
    assert_eq!(cluster.processes("-r R,S,D,T nvidia-cuda-mps"), [""; 0]);
    cluster
        .root("find /nodes/*/run/gpu-mode-mps -mindepth 1")
        .ok()
        .is("");
    let mps_checks = cluster.read("/work/mps-checks").lines().count();
    assert!(mps_checks > 0);
    println!("checks that asked an MPS daemon: {mps_checks}");
    println!("no GPU left changed, no MPS daemon or folder left, and no node drained");
}
