//! The ways in which sites name their nodes and start slurmd.

use e2e::{Cluster, Release, Spec, skip, uuid};

use crate::crashes::without_epilog;
use crate::doctor::finds;

use crate::which_gpus::TWO_TYPES;

scenarios![
    each_release: [
        a_future_node_gets_its_name_from_the_first_job,
        a_future_node_is_known_to_admins_before_any_job,
        a_dynamic_node_has_its_gres_on_the_command_line,
        a_bare_dynamic_node_detects_its_gpus,
        a_node_is_found_by_its_full_host_name,
        any_node_name_works,
        no_consume_gpus_are_refused_by_name,
        slurm_may_need_its_own_library_path,
    ],
];

const P2P: &str = "--gres=gpu:1 --gpu-mode=p2p";
const SHUFFLED: [u32; 4] = [2, 3, 0, 1];

/// Replaces slurm.conf's node lines.
fn with_nodes(spec: Spec, lines: &str) -> Spec {
    spec.file("/etc/slurm/nodes.conf", &format!("{lines}\n"))
        .prepare(
            "sed -i '/^NodeName=n[2-9]/d; /^NodeName=n1/c include nodes.conf' \
             /etc/slurm/slurm.conf",
        )
}

/// Starts the cluster, with this command in place of a plain slurmd on n1.
fn start_with(spec: &Spec, slurmd: &str) -> Cluster {
    let cluster = spec.boot();
    cluster.start_controller();
    cluster.n1().start_daemon();
    cluster.n1().root(slurmd).ok();
    cluster
        .n1()
        .wait_for_text("/var/log/slurmd.out", "started on");
    cluster.wait_until_idle();
    cluster
}

/// A job gets its mode, `reconcile` spares it and reclaims from one that is over, and doctor is
/// content.
#[track_caller]
fn jobs_and_admins_are_served(cluster: &Cluster, name: &str, modes: &str) {
    let running = cluster.submit(P2P, "hold").held();
    let dead = cluster.submit(P2P, "hold").held();
    without_epilog(cluster, || drop(dead.go().completes()));
    cluster
        .n1()
        .root("gpu-mode reconcile")
        .ok()
        .has_once("reclaim");
    assert_eq!(cluster.n1().modes(), modes);
    cluster.n1().root("gpu-mode doctor").ok().has("warnings: 0");
    assert_eq!(
        cluster.n1().root("gpu-mode status --json").ok().json()["node"],
        name
    );
    running.go().completes();
    cluster.assert_clean();
}

/// A future node is matched by its processors, so its line must have this machine's. Only `f2`
/// fits.
fn future_node(release: Release) -> Spec {
    let lines = "echo \"NodeName=f1 State=FUTURE CPUs=999 Gres=gpu:1\nNodeName=f2 State=FUTURE \
                 Gres=gpu:4 $(slurmd -C | grep -o 'CPUs=.*ThreadsPerCore=[0-9]*')\" >/work/nodes; \
                 mv /work/nodes /etc/slurm/nodes.conf";
    let gres_conf =
        "NodeName=f1 Name=gpu File=/dev/nvidia3\nNodeName=f2 Name=gpu File=/dev/nvidia[0-3]";
    let spec = Spec::new(release)
        .minors(SHUFFLED)
        .gres("gpu:4", gres_conf)
        .confined();
    with_nodes(spec, "")
        .prepare(lines)
        .line("PartitionName=all Nodes=ALL OverSubscribe=FORCE:4 Default=YES")
}

fn a_future_node_gets_its_name_from_the_first_job(release: Release) {
    let cluster = start_with(&future_node(release), "start slurmd -D -F");
    jobs_and_admins_are_served(&cluster, "f2", "EEDE");

    // Later releases do not take such a node back after a restart or a reload, with or without us.
    if release == "22.05" {
        a_step_brings_the_name_back_after_a_restart(&cluster);
    }
}

fn a_step_brings_the_name_back_after_a_restart(cluster: &Cluster) {
    let job = cluster
        .submit("--gres=gpu:1", "hold; srun --gpu-mode=p2p modes")
        .held();
    cluster
        .n1()
        .root("stop slurmd; : >/var/log/slurmd.out; start slurmd -D -F")
        .ok();
    cluster
        .n1()
        .wait_for_text("/var/log/slurmd.out", "started on");
    job.go().completes().is("D");
    cluster.assert_clean();
}

fn a_future_node_is_known_to_admins_before_any_job(release: Release) {
    let cluster = start_with(&future_node(release), "start slurmd -D -F");
    cluster
        .n1()
        .root("gpu-mode doctor")
        .ok()
        .has("warnings: 0")
        .has("3         /dev/nvidia3");
    cluster
        .n1()
        .root("gpu-mode reconcile")
        .ok()
        .is("nothing to do");
    cluster
        .root("echo '# A later edit is no longer in the way.' >>/etc/slurm/gres.conf")
        .ok();
    cluster
        .submit("--gres=gpu:1", "srun --gpu-mode=p2p modes")
        .completes()
        .is("D");
    cluster.assert_clean();
}

fn dynamic_node(spec: Spec) -> Spec {
    with_nodes(spec.set("MaxNodeCount", "4").set("TreeWidth", "65533"), "")
}

fn a_dynamic_node_has_its_gres_on_the_command_line(release: Release) {
    let spec = dynamic_node(Spec::new(release).minors(SHUFFLED).confined());
    let cluster = start_with(
        &spec,
        "start slurmd -DZ --conf 'CPUs=16 RealMemory=1000 Gres=gpu:4'",
    );
    jobs_and_admins_are_served(&cluster, "n1", "EEDE");
}

fn a_bare_dynamic_node_detects_its_gpus(release: Release) {
    if release < "26.05" {
        skip("this release's dynamic nodes do not detect their GPUs");
    }
    // Slurm's own stand-in for the driver's files in /proc.
    let fake = |(at, minor): (usize, &u32)| {
        format!(
            "sim|16|(null)|(null)|/dev/nvidia{minor}|{}|nvidia_gpu_env\n",
            uuid("n1", at)
        )
    };
    let spec = Spec::new(release)
        .minors(SHUFFLED)
        .gres("gpu:4", "AutoDetect=nvidia")
        .file(
            "/etc/slurm/fake_gpus.conf",
            &SHUFFLED.iter().enumerate().map(fake).collect::<String>(),
        )
        .confined();
    let cluster = start_with(&dynamic_node(spec), "start slurmd -D -Z");
    cluster
        .submit("--gres=gpu:3 --gpu-mode=p2p", "modes")
        .completes()
        .is("DDD");
    cluster.n1().root("gpu-mode doctor").ok();
    cluster.assert_clean();
}

fn a_node_is_found_by_its_full_host_name(release: Release) {
    let line =
        "NodeName=g1 NodeHostname=box1.example.test NodeAddr=n1 CPUs=16 RealMemory=1000 Gres=gpu:4";
    let spec = with_nodes(Spec::new(release), line).prepare("on n1 hostname box1.example.test");
    let cluster = start_with(&spec, "start slurmd -D");
    cluster.n1().reconfigure("baseline = 'exclusive'");
    cluster
        .n1()
        .root("nvidia-smi -i 3 -c DEFAULT; gpu-mode reconcile")
        .ok()
        .has("3: p2p -> exclusive");
    jobs_and_admins_are_served(&cluster, "g1", "DEEE");
}

fn any_node_name_works(release: Release) {
    for (list, first, second) in [
        (
            "gpu[20261225000001-20261225000002]",
            "gpu20261225000001",
            "gpu20261225000002",
        ),
        (
            "r[1]_n.[0000000000000000009-0000000000000000010]",
            "r1_n.0000000000000000009",
            "r1_n.0000000000000000010",
        ),
        ("n2,localhost", "n2", "localhost"),
        ("7,n.1", "7", "n.1"),
    ] {
        let line = format!(
            "NodeName={list} NodeHostname=n[1-2] Port=[6821-6822] CPUs=16 \
             Gres=gpu:a100:2,gpu:v100:2"
        );
        let cluster = with_nodes(Spec::new(release).two_nodes().gres("", TWO_TYPES), &line).start();
        let both = cluster.submit(&format!("-N2 {P2P}"), "hold").held();
        let second_only = cluster
            .submit(
                &format!("-x $(scontrol show hostnames {list} | head -1) {P2P}"),
                "hold",
            )
            .held();
        for (node, name, modes) in [("n1", first, "DEEE"), ("n2", second, "DDEE")] {
            cluster
                .node(node)
                .root("gpu-mode reconcile")
                .ok()
                .is("nothing to do");
            assert_eq!(cluster.node(node).modes(), modes, "{name}");
            assert_eq!(
                cluster
                    .node(node)
                    .root("gpu-mode status --json")
                    .ok()
                    .json()["node"],
                name
            );
        }
        both.go().completes();
        second_only.go().completes();
        cluster.assert_clean();
    }
}

fn no_consume_gpus_are_refused_by_name(release: Release) {
    let by_default = "NodeName=DEFAULT Gres=gpu:no_consume:4\nNodeName=n1 CPUs=16 RealMemory=1000";
    for (spec, slurmd) in [
        (
            with_nodes(Spec::new(release), by_default),
            "start slurmd -D",
        ),
        (
            dynamic_node(Spec::new(release)),
            "start slurmd -DZ --conf 'CPUs=16 RealMemory=1000 Gres=gpu:no_consume:4'",
        ),
    ] {
        let cluster = start_with(&spec, slurmd);
        let plain = cluster
            .submit("--gres=gpu:1", "echo ${SLURM_JOB_GPU_MODE-none}; hold")
            .held();
        cluster.n1().reconfigure("baseline = 'p2p'");
        for options in [P2P, "--gres=gpu:1"] {
            cluster
                .submit(options, "echo ran")
                .is_sent_away("take no_consume out of the node's Gres=");
        }
        finds(&cluster, "", "error", "no_consume", "take no_consume out");
        cluster
            .n1()
            .root("gpu-mode reconcile")
            .ok()
            .is("nothing to do");
        plain.go().completes().is("none");
        assert_eq!(cluster.n1().sets(), [""; 0]);
        cluster.assert_clean();
    }
}

fn slurm_may_need_its_own_library_path(release: Release) {
    let move_away = |library: &str| {
        format!("mkdir -p /opt/lib; mv /usr/lib/*-gnu/lib{library}.so* /opt/lib; ldconfig")
    };
    let cluster = Spec::new(release)
        .gres("gpu:a100:2,gpu:v100:2", TWO_TYPES)
        .prepare(&move_away("readline"))
        .boot();
    cluster.root("start slurmctld -D; ! scontrol -V").ok();
    cluster.n1().start_daemon();
    cluster
        .n1()
        .root("LD_LIBRARY_PATH=/opt/lib start slurmd -D")
        .ok();
    cluster.wait_until_idle();
    cluster.submit(P2P, "modes").completes().is("DEEE");
    cluster.n1().root("gpu-mode doctor").ok();

    // Slurm itself starts every SPANK prolog without that path, so a library that slurmstepd needs
    // must not be there.
    finds(
        &cluster,
        &move_away("hwloc"),
        "error",
        "any SPANK prolog drains this node",
        "ld.so.conf.d",
    );
    cluster.submit("", "true");
    cluster.n1().drain_reason().has("Prolog");
}
