//! The installed prologd.service under real systemd: its hardening, and how it starts and comes back.

use std::fs;
use std::time::{Duration, Instant};

use e2e::{Cluster, Release, wait_until};

use crate::packaged::{install_rpms, machine, switch_on};

scenarios![
    one_release: [
        the_unit_is_hardened_and_comes_back,
        a_daemon_that_cannot_start_does_not_hold_up_slurmd,
    ],
];

fn the_unit_is_hardened_and_comes_back(release: Release) {
    let cluster = machine(release);
    install_rpms(&cluster);
    switch_on(&cluster);
    cluster
        .root("systemd-analyze security --offline=true --threshold=30 prologd.service")
        .ok();
    let daemon = "/proc/$(systemctl show -P MainPID prologd)";
    cluster
        .root(&format!(
            "grep -E 'Seccomp:|CapEff' {daemon}/status | xargs"
        ))
        .ok()
        .is("CapEff: 0000000008200003 Seccomp: 2");
    cluster
        .root(&format!(
            "[ $(readlink {daemon}/ns/net) != $(readlink /proc/1/ns/net) ]"
        ))
        .ok();
    // The unit lets an NVML child hide the GPUs that it does not need.
    cluster
        .root("gpu-mode selftest | grep 'seeing only this GPU'")
        .ok()
        .has("passed");
    let gpus = format!("GPU={},{}", e2e::uuid("n1", 0), e2e::uuid("n1", 1));
    cluster
        .root(&format!("journalctl -o cat JOB_ID=1 {gpus}"))
        .ok()
        .has_once(r#""event":"apply""#)
        .has_once(r#""event":"restore""#);
    cluster
        .root("journalctl -t gpu-mode | gpu-mode audit --job 1 /dev/stdin")
        .ok()
        .has("0,1: p2p -> exclusive");

    cluster
        .root("echo junk >/etc/gpu-mode/prologd.toml; systemctl reload prologd")
        .fails()
        .has("prologd.service");
    cluster
        .root(
            "echo 'metrics_path = \"/var/lib/m/gpu.prom\"' >/etc/gpu-mode/prologd.toml; install \
             -d -o bob /var/lib/m",
        )
        .ok();
    cluster
        .root("systemctl reload prologd && systemctl is-active gpu-mode-reconcile.timer")
        .ok();
    wait_until("the metrics", || {
        cluster
            .root("systemctl start gpu-mode-reconcile && grep -q compute_mode /var/lib/m/gpu.prom")
            .succeeded()
    });

    // The ledger outlasts a stop, the socket starts the daemon, and a daemon that dies or freezes
    // is replaced.
    let job = cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "hold").held();
    cluster
        .root("systemctl stop prologd.socket prologd && systemctl start prologd.socket")
        .ok();
    cluster.user("gpu-mode status").ok().has("(yours)");
    let quick = "mkdir /run/systemd/system/prologd.service.d; cd $_; printf \
                 '[Service]\\nWatchdogSec=3\\nWatchdogSignal=KILL' >a.conf";
    cluster
        .root(&format!(
            "{quick}; systemctl daemon-reload; systemctl restart prologd; sleep 7"
        ))
        .ok();
    let restarts = || {
        cluster
            .root("! systemctl is-active -q prologd || systemctl show -P NRestarts prologd")
            .ok()
            .text
    };
    assert_eq!(restarts(), "0");
    for (signal, count) in [("KILL", "1"), ("STOP", "2")] {
        cluster
            .root(&format!(
                "kill -{signal} $(systemctl show -P MainPID prologd)"
            ))
            .ok();
        wait_until("the restart", || restarts() == count);
    }
    job.go().completes();
    cluster.assert_clean();
}

/// Starts a command only after `nsenter` has left the machine. A reboot stops every process, and an
/// `nsenter` whose command was stopped never goes on.
fn run_detached(cluster: &Cluster, command: &str) {
    let script = format!("until rm /work/go 2>/dev/null; do sleep 0.1; done; {command}");
    cluster.root(&format!("systemd-run sh -c '{script}'")).ok();
    cluster.write("/work/go", "");
}

/// Looks from outside the machine, which may be rebooting.
fn has_process(cluster: &Cluster, name: &str) -> bool {
    let entries = fs::read_dir(cluster.path("/proc")).into_iter().flatten();
    entries
        .flatten()
        .filter_map(|entry| fs::read_to_string(entry.path().join("comm")).ok())
        .any(|comm| comm.trim_end() == name)
}

/// prologd is ordered before slurmd, and is restarted without end.
fn a_daemon_that_cannot_start_does_not_hold_up_slurmd(release: Release) {
    /// Under the 90 seconds after which systemd gives up on a unit's start.
    const PROMPTLY: Duration = Duration::from_secs(60);
    let cluster = machine(release);
    install_rpms(&cluster);
    switch_on(&cluster);
    cluster
        .root("echo junk >/etc/gpu-mode/prologd.toml; systemctl enable munge slurmctld slurmd")
        .ok();
    let assert_slurmd_starts = |command: &str| {
        cluster.root("systemctl stop slurmd prologd").ok();
        let start = Instant::now();
        run_detached(&cluster, command);
        wait_until("slurmd's process", || has_process(&cluster, "slurmd"));
        wait_until("slurmd", || {
            cluster.root("systemctl is-active slurmd").succeeded()
        });
        assert!(
            start.elapsed() < PROMPTLY,
            "slurmd took {:?} after `{command}`",
            start.elapsed()
        );
        wait_until("prologd to fail again", || {
            cluster
                .root("[ $(systemctl show -P NRestarts prologd) -ge 2 ]")
                .succeeded()
        });
        cluster.root("systemctl restart slurmd").ok();
        cluster.wait_until_idle();
        cluster.user("srun echo ran").ok().has("ran");
    };
    assert_slurmd_starts("systemctl start prologd slurmd");
    assert_slurmd_starts("systemctl soft-reboot");
    cluster
        .root("systemctl show -P SoftRebootsCount")
        .ok()
        .is("1");

    cluster.root(": >/etc/gpu-mode/prologd.toml").ok();
    wait_until("prologd", || {
        cluster.root("systemctl is-active prologd").succeeded()
    });
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", "modes")
        .completes()
        .is("DEEE");
}
