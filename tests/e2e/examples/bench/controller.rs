//! What a node and a job cost the controller.

use e2e::{Cluster, Meter, Release, Spec, Traffic};

use crate::row;

/// The timer runs `reconcile` at most this often.
const RECONCILES_AN_HOUR: u64 = 12;
const JOBS_OF_A_KIND: u64 = 10;
const P2P: &str = "--gres=gpu:1 --gpu-mode=p2p";
const SLOW_PROLOG: &str = "#!/bin/sh\n[ ! -e /work/slow-$SLURMD_NODENAME ] || /usr/bin/sleep 4\n";

pub fn load(release: Release) {
    between_jobs(release);
    for_each_job(release);
    with_two_types(release);
}

/// Updating only some elements of an array gives each a record of its own, as a job has.
fn queue(cluster: &Cluster, jobs: u32) {
    let last = jobs - 1;
    cluster
        .root(&format!(
            "id=$(sbatch --parsable -H -w n2 --array=1-{jobs} --wrap true)
             scontrol update JobId=${{id}}_[1-{last}] Comment=alone"
        ))
        .ok();
}

fn an_hour(traffic: Traffic) -> String {
    let [calls, bytes] = [traffic.calls, traffic.bytes].map(|it| it * RECONCILES_AN_HOUR);
    format!("{calls} calls, {bytes} bytes")
}

/// n1 runs jobs, n2 is idle, and n3 has a job with a mode and no process.
fn between_jobs(release: Release) {
    let cluster = Spec::new(release)
        .nodes(&["n1", "n2", "n3"])
        .set("MaxJobCount", "20000")
        .set("MaxArraySize", "20000")
        .config("baseline = 'exclusive'")
        .start();
    let meter = Meter::on(&cluster);
    for options in [P2P, "--gres=gpu:1", ""] {
        cluster.submit(&format!("-w n1 {options}"), "hold").held();
    }
    let allocate = format!("salloc --no-shell -w n3 {P2P}");
    cluster.user(&allocate).ok();
    let cases = [
        (
            "An hour of an idle node",
            "n2",
            "gpu-mode reconcile",
            Some(0.0),
        ),
        (
            "An hour of a node with three jobs",
            "n1",
            "gpu-mode reconcile",
            Some(0.0),
        ),
        (
            "An hour of a job with no process on the node",
            "n3",
            "gpu-mode reconcile",
            Some(1.01),
        ),
        (
            "As many listings of the whole queue",
            "n2",
            "squeue --all >/dev/null",
            None,
        ),
    ];
    let measure = || {
        cases.map(|(_, node, command, _)| {
            meter.during(|| drop(cluster.node(node).root(command).ok()))
        })
    };
    queue(&cluster, 100);
    let short = measure();
    queue(&cluster, 9900);
    let long = measure();
    for (((name, _, _, goal), short), long) in cases.into_iter().zip(short).zip(long) {
        row(
            &format!("{name}, bytes with 10,000 queued jobs to 100"),
            format!("{} | {}", an_hour(long), an_hour(short)),
            long.bytes as f64 / short.bytes.max(1) as f64,
            goal,
        );
    }
}

fn calls_for(cluster: &Cluster, meter: &Meter<'_>, kind: &str, options: &str, goal: Option<f64>) {
    let traffic = meter.during(|| {
        for _ in 0..JOBS_OF_A_KIND {
            cluster.submit(options, "true").end();
            cluster.wait_until_idle();
        }
    });
    row(
        &format!("Controller calls for {kind}"),
        format!("{} bytes | -", traffic.bytes / JOBS_OF_A_KIND),
        traffic.calls as f64 / JOBS_OF_A_KIND as f64,
        goal,
    );
}

fn for_each_job(release: Release) {
    let cluster = Spec::new(release)
        .nodes(&["n1", "n2", "n3", "n4"])
        .without_gpus(&["n3", "n4"])
        .set("Prolog", "/etc/slurm/prolog.sh")
        .file("/etc/slurm/prolog.sh", SLOW_PROLOG)
        .start();
    let meter = Meter::on(&cluster);
    let two_nodes = format!("-N2 {P2P}");
    for (kind, options, goal) in [
        ("a CPU job on two nodes", "-N2", Some(0.0)),
        ("a mode on one node", P2P, Some(0.0)),
        (
            "GPUs and no mode on two nodes",
            "-N2 --gres=gpu:1",
            Some(0.0),
        ),
        ("a mode on two nodes", &two_nodes, Some(1.0)),
        (
            "a heterogeneous job with a mode",
            &format!("{P2P} : -w n3"),
            Some(1.0),
        ),
        (
            "the same with a CPU part first",
            &format!("-w n3 : {P2P}"),
            Some(1.0),
        ),
        (
            "a heterogeneous CPU job on CPU nodes",
            "-w n3 : -w n4",
            Some(0.0),
        ),
        ("the same on GPU nodes", "-w n1 : -w n2", None),
        ("a refused job", "--gres=gpu:1 --gpu-mode=prohibited", None),
    ] {
        calls_for(&cluster, &meter, kind, options, goal);
    }
    cluster.write("/work/slow-n2", "");
    let slow = "a mode on two nodes, with a prolog of 4 s on the second";
    calls_for(&cluster, &meter, slow, &two_nodes, None);
}

fn with_two_types(release: Release) {
    let gres_conf = "Name=gpu Type=a File=/dev/nvidia[0-1]\nName=gpu Type=b File=/dev/nvidia[2-3]";
    let spec = Spec::new(release).gres("gpu:a:2,gpu:b:2", gres_conf);
    let cluster = spec.confined().start();
    let kind = "a mode on a node with two GPU types";
    calls_for(&cluster, &Meter::on(&cluster), kind, P2P, None);
}
