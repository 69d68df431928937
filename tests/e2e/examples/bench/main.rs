//! `make bench`: each figure is a ratio of things measured side by side in this run.
//! docs/performance.md has the method.

mod controller;
mod steps;

use std::io::{BufWriter, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use e2e::{Cluster, Node, Release, Spec, host, plugin_dir, release_argument, root, staged};

use gpu_mode_core::audit::Record;

/// Some rows, and the word that chooses them on the command line.
type Part = (&'static str, fn(Release));

const ATTACH_MS: f64 = 200.0;

/// Hooks for job `$1` on GPUs `$2`: ours, and what a site would write instead.
const HOOKS: &str = r#"
    export SLURM_JOB_UID=1000 SLURMD_NODENAME=n1 SPANK_GPU_MODE=p2p
    ours() { export SLURM_JOB_ID=$1 SLURM_JOB_GPUS=$2; gpu-mode prolog && gpu-mode epilog; }
    script() { export SLURM_JOB_GPUS=$2; /etc/slurm/prolog.sh && /etc/slurm/epilog.sh; }
    many() { for gpu in {0..15}; do ours $((gpu + 1)) $gpu & done; wait; }
"#;

/// `seen` is two cells: what was measured, and what it is compared with.
fn row(measure: &str, seen: String, figure: f64, goal: Option<f64>) {
    let verdict = goal.map_or("-".into(), |goal| {
        format!("{goal}: {}", if figure <= goal { "met" } else { "MISSED" })
    });
    println!("| {measure} | {seen} | {figure:.2} | {verdict} |");
}

/// The median milliseconds of each command. They take turns, in alternating order, after one round
/// to warm up.
fn race<const N: usize>(
    node: Node<'_>,
    setup: &str,
    commands: [&str; N],
    rounds: usize,
) -> [f64; N] {
    let timed = |(at, command): (usize, &&str)| {
        format!(
            "t=$EPOCHREALTIME; {command} >/dev/null || exit; echo {at} $((${{EPOCHREALTIME/./}} \
             - ${{t/./}}))\n"
        )
    };
    let (forth, back): (String, String) = (
        commands.iter().enumerate().map(timed).collect(),
        commands.iter().enumerate().rev().map(timed).collect(),
    );
    // A script has a time limit, so a long race takes several.
    let (mut output, mut warm_up) = (String::new(), format!("{{ {forth} }} >/dev/null"));
    while let pairs_left @ 1.. = rounds / 2 - output.lines().count() / (2 * N) {
        let pairs = format!(
            "for _ in {{1..{pairs_left}}}; do {forth}{back} ((SECONDS < 20)) || break; done"
        );
        output += &node.root(&format!("{setup}\n{warm_up}\n{pairs}")).ok().text;
        output.push('\n');
        warm_up.clear();
    }
    std::array::from_fn(|at| {
        let times = output
            .lines()
            .filter_map(|line| line.strip_prefix(&format!("{at} "))?.parse().ok());
        let mut times: Vec<u64> = times.collect();
        times.sort();
        times[times.len() / 2] as f64 / 1000.0
    })
}

/// A node with these GPUs, no device file besides theirs, and the site's scripts.
fn with_scripts(spec: Spec, gpus: u32) -> Cluster {
    let script =
        |mode| format!("#!/bin/sh\n/usr/local/bin/nvidia-smi -i \"$SLURM_JOB_GPUS\" -c {mode}\n");
    spec.minors(0..gpus)
        .file("/etc/slurm/prolog.sh", &script("DEFAULT"))
        .file("/etc/slurm/epilog.sh", &script("EXCLUSIVE_PROCESS"))
        .prepare(&format!("rm -f /dev/nvidia{{{gpus}..16}}"))
        .start()
}

/// Races our hooks against the script, for a job that has the first `count` GPUs.
fn against_the_script(
    node: Node<'_>,
    measure: &str,
    count: usize,
    rounds: usize,
    goal: Option<f64>,
) -> f64 {
    let gpus = (0..count)
        .map(|gpu| gpu.to_string())
        .collect::<Vec<_>>()
        .join(",");
    // nvidia-smi can exit with 0 having set nothing, so the script's sets are counted too.
    let all_sets = || node.read("/run/nvml-sim/log").matches(" set ").count();
    let (ours_before, all_before) = (node.sets().len(), all_sets());
    let [ours, script] = race(
        node,
        HOOKS,
        [&format!("ours 1 {gpus}"), &format!("script 1 {gpus}")],
        rounds,
    );
    assert_eq!(node.sets().len() - ours_before, 2 * (rounds + 1) * count);
    assert_eq!(all_sets() - all_before, 4 * (rounds + 1) * count);
    row(
        &format!("Prolog plus epilog, {measure}"),
        format!("{ours:.1} ms | {script:.1} ms"),
        ours / script,
        goal,
    );
    ours
}

fn free_attaches(release: Release) {
    for gpus in [4, 8] {
        let cluster = with_scripts(Spec::new(release).confined(), gpus);
        against_the_script(
            cluster.n1(),
            &format!("{gpus} GPUs, free attaches"),
            gpus as usize,
            100,
            Some(1.0),
        );
    }
    let cluster = with_scripts(Spec::new(release), 4);
    against_the_script(
        cluster.n1(),
        "4 GPUs, free attaches, no device cgroup",
        4,
        100,
        Some(1.0),
    );
    let starts = "{ for _ in 1 2; do gpu-mode --version; prologd --version; done; }";
    let [starts, script] = race(cluster.n1(), HOOKS, [starts, "script 1 0,1,2,3"], 100);
    row(
        "Only starting our four processes",
        format!("{starts:.1} ms | {script:.1} ms"),
        starts / script,
        None,
    );
}

fn slow_attaches(release: Release) {
    for (gpus, goal) in [(4, 0.33), (8, 0.17)] {
        let cluster = with_scripts(Spec::new(release).confined(), gpus);
        let node = cluster.n1();
        node.switch("attach-ms", &ATTACH_MS.to_string());
        let ours = against_the_script(
            node,
            &format!("1 GPU of {gpus}, slow attaches"),
            1,
            4,
            Some(goal),
        );
        row(
            "Each of those sessions to one attach",
            format!("{:.0} ms", ours / 2.0),
            ours / 2.0 / ATTACH_MS,
            Some(1.3),
        );
    }

    let cluster = with_scripts(Spec::new(release).confined(), 4);
    let node = cluster.n1();
    node.switch("attach-ms", &ATTACH_MS.to_string());
    against_the_script(node, "all 4 GPUs, slow attaches", 4, 4, Some(1.05));
    (0..4).for_each(|minor| node.switch(&format!("{minor}.no-persistence"), ""));
    against_the_script(node, "the same with persistence mode off", 4, 4, Some(1.05));

    let cluster = with_scripts(Spec::new(release).confined(), 16);
    cluster.n1().switch("attach-ms", &ATTACH_MS.to_string());
    let [many, one] = race(cluster.n1(), HOOKS, ["many", "ours 1 0"], 10);
    assert_eq!(cluster.n1().sets().len(), 2 * 11 * 17);
    row(
        "Slow attaches, 16 jobs at once to one",
        format!("{many:.0} ms | {one:.0} ms"),
        many / one,
        Some(2.0),
    );
}

fn daemon_status(node: Node<'_>, field: &str, files: &str) -> f64 {
    let sum = format!(
        "cat /proc/$(</run/prologd.started)/{files} | awk '/{field}/ {{ sum += $2 }} END {{ \
         print sum }}'"
    );
    node.root(&sum).ok().text.parse().unwrap()
}

fn jobs(release: Release) {
    let cluster = Spec::new(release).confined().start();
    let node = cluster.n1();
    for (measure, option, goal) in [
        ("with a mode", "--gpu-mode=p2p", 2.0),
        ("with none", "", 0.0),
        ("the first with persistence mode off", "--gpu-mode=p2p", 3.0),
        (
            "a later one with persistence mode off",
            "--gpu-mode=p2p",
            2.0,
        ),
    ] {
        if measure.contains("persistence") {
            node.switch("0.no-persistence", "");
        }
        let before = node.sessions();
        cluster
            .submit(
                &format!("-n8 --gres=gpu:2 {option}"),
                "srun true && srun true",
            )
            .completes();
        row(
            &format!("NVML sessions of a job, {measure}"),
            "- | -".into(),
            (node.sessions() - before) as f64,
            Some(goal),
        );
    }

    // Configurations that differ only in the plugin. The third is the least that any plugin can
    // cost.
    let empty = "const char plugin_name[] = \"e\", plugin_type[] = \"spank\"; int \
                 slurm_spank_init() { return 0; }";
    let version = format!(
        "{}/usr/include/slurm/slurm_version.h",
        root(release).display()
    );
    let compile = format!(
        "gcc -O2 -shared -fPIC -include {version} -xc - -o {}",
        staged("empty.so").display()
    );
    host(&format!(
        "echo '{empty} const int plugin_version = SLURM_VERSION_NUMBER;' | {compile}"
    ))
    .ok();
    std::fs::copy(
        staged("empty.so"),
        cluster.path(&format!("{}/empty.so", plugin_dir())),
    )
    .unwrap();
    let lines = [
        "include /usr/share/gpu-mode/*.conf",
        "",
        "required empty.so",
    ];
    let [with, without, empty] = [0, 1, 2].map(|at| {
        cluster
            .root(&format!(
                "cp -r /etc/slurm /work/{at}; echo '{}' >/work/{at}/plugstack.conf",
                lines[at]
            ))
            .ok();
        format!("SLURM_CONF=/work/{at}/slurm.conf sbatch -H --wrap true")
    });
    let [with, without, empty] = race(node, "", [&with, &without, &empty], 600);
    row(
        "sbatch, with the plugin to without",
        format!("{with:.2} ms | {without:.2} ms"),
        with / without,
        Some(1.05),
    );
    row(
        "sbatch, with an empty C plugin to without",
        format!("{empty:.2} ms | {without:.2} ms"),
        empty / without,
        None,
    );

    row(
        "Idle daemon, resident MB",
        "- | -".into(),
        daemon_status(node, "VmRSS", "status") * 1024.0 / 1e6,
        Some(5.0),
    );
    let switches = || daemon_status(node, "ctxt_switches", "task/*/status");
    let before = switches();
    std::thread::sleep(Duration::from_secs(10));
    row(
        "Idle daemon, wake-ups in 10 s",
        "- | -".into(),
        switches() - before,
        Some(0.0),
    );
}

/// n1 has no plugin. Without Alloc, srun waits for the prolog itself instead of polling for its
/// end.
fn slurms_own_charge(release: Release) {
    let spec = Spec::new(release).two_nodes().set("PrologFlags", "");
    let cluster = spec
        .prepare("on n1 mount -t tmpfs tmpfs /usr/share/gpu-mode")
        .start();
    let rounds = 100;
    let [with, without] = race(
        cluster.n1(),
        "",
        ["srun -Q -w n2 true", "srun -Q -w n1 true"],
        rounds,
    );
    row(
        "A CPU job's srun, with a SPANK prolog to without",
        format!("{with:.1} ms | {without:.1} ms"),
        with / without,
        None,
    );
    cluster.wait_until_idle();
    let [with, without] = ["n2", "n1"].map(|name| {
        let ticks = cluster
            .node(name)
            .root("awk '{ print $14 + $15 + $16 + $17 }' /proc/$(</run/slurmd.pid)/stat")
            .ok()
            .text;
        ticks.parse::<f64>().unwrap() * 10.0 / (rounds + 1) as f64
    });
    row(
        "slurmd's CPU time for that job",
        format!("{with:.1} ms | {without:.1} ms"),
        with / without,
        None,
    );
}

/// From when prologd has the request, which leaves out the scheduler's own pauses, to the first
/// line of the job's script.
fn start_time(cluster: &Cluster, mode: &str) -> f64 {
    let job = cluster.submit(
        &format!("--gres=gpu:1 --gpu-mode={mode}"),
        "echo $EPOCHREALTIME $SLURM_JOB_GPU_MODE",
    );
    let output = job.completes().has(mode).text;
    let started: f64 = output.split(' ').next().unwrap().parse().unwrap();
    let record: Record = serde_json::from_value(cluster.n1().records_of(job.id).remove(0)).unwrap();
    started * 1000.0 - (record.time.as_millisecond() - record.duration_ms as i64) as f64
}

fn mps_start(release: Release) {
    let spec = Spec::new(release)
        .confined()
        .set("PrologFlags", "Alloc,Contain");
    let cluster = spec
        .config("[[rule]]\nallow = ['exclusive', 'mps']")
        .start();
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..21 {
        for (mode, times) in ["mps", "exclusive"].iter().zip(&mut times) {
            times.push(start_time(&cluster, mode));
        }
    }
    let [mps, exclusive] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    });
    let seen = format!("{mps:.1} ms | {exclusive:.1} ms");
    row(
        "A job's start with mps, to exclusive",
        seen.clone(),
        mps / exclusive,
        None,
    );
    row(
        "The same, as more milliseconds",
        seen,
        mps - exclusive,
        Some(50.0),
    );
}

/// The seconds and the peak kB of `audit --check` over a log of this length.
fn search(release: Release, records: u32) -> (f64, f64) {
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut out = BufWriter::new(&log);
    for number in 0..records {
        let (event, before, after) = if number % 2 == 0 {
            ("apply", "exclusive_process", "default")
        } else {
            ("restore", "default", "exclusive_process")
        };
        let (job, time) = (
            number / 2,
            format!(
                "2026-01-01T00:{:02}:{:02}.{:03}Z",
                number / 60_000,
                number / 1000 % 60,
                number % 1000
            ),
        );
        let gpu = serde_json::json!({"uuid": e2e::uuid("n1", job as usize % 8), "minor": job % 8, "pci": "00000000:10:00.0", "before": before, "after": after});
        let head = format!(
            r#""v":1,"time":"{time}","event":"{event}","result":"ok","node":"n1","job_id":{job}"#
        );
        writeln!(
            out,
            r#"{{{head},"uid":1000,"user":"alice","mode":"p2p","source":"option","gpus":[{gpu}]}}"#
        )
        .unwrap();
    }
    out.flush().unwrap();
    let (start, mut peak) = (Instant::now(), 0.0);
    let mut command = Command::new(staged(release).join("usr/bin/gpu-mode"));
    let mut child = command
        .args(["audit", "--check"])
        .arg(log.path())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    while child.try_wait().unwrap().is_none() {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        peak = status
            .split_once("VmHWM:")
            .and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok())
            .unwrap_or(peak);
        std::thread::sleep(Duration::from_millis(2));
    }
    assert!(child.wait().unwrap().success());
    (start.elapsed().as_secs_f64(), peak)
}

fn main() {
    let release = release_argument();
    println!(
        "Slurm {release}, NVIDIA's library on a simulated kernel module\n\n| Measure | gpu-mode | \
         Compared with | Ratio or value | Goal |\n|---|---|---|---|---|"
    );
    let parts: [Part; 8] = [
        ("free", free_attaches),
        ("slow", slow_attaches),
        ("jobs", jobs),
        ("steps", steps::launches),
        ("controller", controller::load),
        ("slurm", slurms_own_charge),
        ("mps", mps_start),
        ("audit", audit_search),
    ];
    let wanted: Vec<String> = std::env::args().skip(2).collect();
    for (name, measure) in parts {
        if wanted.is_empty() || wanted.iter().any(|word| word == name) {
            measure(release);
        }
    }
}

fn audit_search(release: Release) {
    let (small, large) = (search(release, 100_000), search(release, 1_000_000));
    row(
        "Audit search time, 1,000,000 records to 100,000",
        format!("{:.2} s | {:.2} s", large.0, small.0),
        large.0 / small.0,
        None,
    );
    row(
        "Audit search memory, the same",
        format!("{} kB | {} kB", large.1, small.1),
        large.1 / small.1,
        None,
    );
}
