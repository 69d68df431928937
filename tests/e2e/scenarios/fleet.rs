//! What a site sees of many nodes: doctor's findings, the metrics and the alerts.

use e2e::{Cluster, Release, Spec, repository, uuid};

use crate::doctor::{NO_RIVALS, finds};

scenarios![
    one_release: [
        doctor_names_a_fault_until_that_gpu_succeeds,
        doctor_follows_a_prolog_that_runs_a_folder,
        healthy_nodes_print_the_same,
        the_metrics_show_the_first_fault_and_a_dead_daemon,
        the_alerts_fire_when_they_should,
    ],
];

const P2P: &str = "--gres=gpu:2 --gpu-mode=p2p";

fn doctor_names_a_fault_until_that_gpu_succeeds(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    node.switch("1.ignore-set", "");
    let job = cluster.submit(P2P, "true");
    node.drain_reason().has("read_back");
    job.requeued().cancel().end();
    node.stop_daemon("TERM");
    node.start_daemon();
    node.root("gpu-mode selftest").ok();
    finds(&cluster, "", "error", "GPU 1", "selftest --gpu 1");
    node.root("gpu-mode doctor --quiet")
        .fails()
        .has("read_back");
    node.root("gpu-mode selftest --all")
        .fails()
        .has("GPU 3 (/dev/nvidia3")
        .has("reads back");
    node.unswitch("1.ignore-set");
    node.root("gpu-mode selftest --all && gpu-mode doctor --strict")
        .ok();
    node.resume();

    node.switch("0.set-error", "3");
    cluster
        .submit(P2P, "echo ran")
        .is_sent_away("NOT_SUPPORTED");
    finds(&cluster, "", "warning", "not_supported", "selftest --gpu 0");
    node.unswitch("0.set-error");
    cluster.submit(P2P, "true").completes();
    node.root("gpu-mode doctor --strict").ok();
    cluster.assert_clean();
}

fn doctor_follows_a_prolog_that_runs_a_folder(release: Release) {
    let runner = "#!/bin/sh\nfor part in /etc/slurm/prolog.d/*; do \"$part\"; done\n";
    let cluster = Spec::new(release)
        .set("Prolog", "/etc/slurm/prolog.sh")
        .file("/etc/slurm/prolog.sh", runner)
        .file(
            "/etc/slurm/prolog.d/50-mode.sh",
            "#!/bin/sh\nSMI=/usr/local/bin/nvidia-smi\n$SMI -c 3\n",
        )
        .start();
    cluster.submit(P2P, "modes").completes().is("EEEE");
    finds(
        &cluster,
        "",
        "warning",
        "50-mode.sh also sets compute modes",
        "gpu-mode prolog",
    );
    cluster
        .n1()
        .root(
            "ln -s /usr/libexec/gpu-mode/prolog /etc/slurm/prolog.d/90-ours; gpu-mode doctor \
             --strict",
        )
        .ok();
    cluster.submit(P2P, "modes").completes().is("DDEE");
    cluster
        .n1()
        .root("cp /usr/bin/true /etc/slurm/prolog.d/95-other; gpu-mode doctor")
        .ok()
        .has("searched are /etc/slurm/prolog.d/50-mode.sh, /etc/slurm/prolog.sh")
        .has("95-other was not read")
        .lacks(NO_RIVALS);
}

fn healthy_nodes_print_the_same(release: Release) {
    let cluster = Spec::new(release).two_nodes().start();
    cluster
        .submit("-w n1 --gres=gpu:1 --gpu-mode=p2p", "hold")
        .held();
    for node in cluster.nodes() {
        node.root("gpu-mode doctor --quiet --strict").ok().is("");
        node.write("/etc/gpu-mode/prologd.toml", "baseline = 'p2p'");
    }
    let warning = cluster
        .n1()
        .root("gpu-mode doctor --quiet")
        .ok()
        .has("has not loaded the edits")
        .has("systemctl reload prologd");
    cluster
        .node("n2")
        .root("gpu-mode doctor --quiet --strict")
        .fails()
        .is(&warning.text);
    cluster.n1().reconfigure("baseline = 'p2p'");
    cluster
        .n1()
        .root("gpu-mode doctor --quiet --strict")
        .ok()
        .is("");
    cluster
        .user("gpu-mode status")
        .fails()
        .has("no prologd belongs here")
        .lacks("systemctl");
}

#[track_caller]
fn wait_for_metric(cluster: &Cluster, line: &str) {
    cluster.wait_for_text("/work/n1.prom", &format!("\ngpu_mode_{line}\n"));
}

fn the_metrics_show_the_first_fault_and_a_dead_daemon(release: Release) {
    let cluster = Spec::new(release)
        .config("metrics_path = '/work/%n.prom'")
        .start();
    let node = cluster.n1();
    let hash = node
        .root("sha256sum </etc/gpu-mode/prologd.toml | cut -c-64")
        .ok()
        .text;
    wait_for_metric(&cluster, &format!("config_info{{sha256=\"{hash}\"}} 1"));
    for counter in [
        "faults_total{cause=\"gpu_lost\"}",
        "refusals_total{cause=\"forgotten\"}",
        "duration_seconds_count{event=\"apply\"}",
        "unanswered_hooks_total",
    ] {
        wait_for_metric(&cluster, &format!("{counter} 0"));
    }
    node.root("gpu-mode reconcile").ok();
    wait_for_metric(&cluster, "gpu_unreadable{minor=\"1\"} 0");
    // Each metric that an alert uses is one that the daemon writes.
    let alerts = std::fs::read_to_string(repository().join("docs/alerts.yml")).unwrap();
    for name in alerts
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("gpu_mode_"))
    {
        assert!(
            cluster.read("/work/n1.prom").contains(&format!("\n{name}")),
            "{name}"
        );
    }

    node.switch("1.lost", "15");
    node.root("gpu-mode reconcile").ok();
    wait_for_metric(&cluster, "gpu_unreadable{minor=\"1\"} 1");
    cluster
        .user("cat n1.prom")
        .ok()
        .has(&uuid("n1", 2))
        .lacks(&uuid("n1", 1));
    node.unswitch("1.lost");

    node.stop_daemon("KILL");
    cluster.submit(P2P, "true").requeued();
    node.drain_reason().has("daemon");
    wait_for_metric(&cluster, "unanswered_hooks_total 1");
    cluster.user("promtool check metrics <n1.prom").ok();
    node.start_daemon();
    wait_for_metric(&cluster, "unanswered_hooks_total 1");
}

fn the_alerts_fire_when_they_should(release: Release) {
    let cluster = Spec::new(release).boot();
    let read = |file| std::fs::read_to_string(repository().join(file)).unwrap();
    let (alerts, tests) = (read("docs/alerts.yml"), read("tests/e2e/alerts-test.yml"));
    for alert in alerts
        .lines()
        .filter_map(|line| line.trim().strip_prefix("- alert: "))
    {
        assert!(
            tests.contains(&format!("- alertname: {alert}\n")),
            "{alert} has no test"
        );
    }
    cluster.write("/work/alerts.yml", &alerts);
    cluster.write("/work/test.yml", &tests);
    cluster
        .user("promtool test rules test.yml")
        .ok()
        .has("SUCCESS");
}
