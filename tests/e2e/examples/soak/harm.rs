//! What is done to the cluster while its jobs run. None of it is a reason to drain a node.

use e2e::{Cluster, wait_until};
use fastrand::Rng;

/// A check can fall into the moment before the new daemon listens, so the job's id is noted first.
const KILL_MPS: &str = r"pid=$(pgrep -nf '^/usr/bin/nvidia-cuda-mps-control -f') &&
    sed -n 's,.*:freezer:.*/job_\([0-9]*\)$,\1,p' /proc/$pid/cgroup >>/work/mps-killed && kill -KILL $pid";

/// Lies in wait for a job whose prologs are running, holds it, and now and then releases it at once.
const HOLD_IN_PROLOG: &str = r#"for _ in {1..20}; do
        id=$(squeue -h -t running -o '%A %r %D' | awk '$2 == "Prolog" && $3 > 1 { id = $1 } END { print id }')
        [ -z "$id" ] || break
    done
    [ "$id" ] && scontrol hold $id && { ((id % 2)) || scontrol release $id; }"#;

/// Hooks last milliseconds, so this lies in wait for one of n1's processes.
fn catch(pattern: &str) -> String {
    format!(
        "for _ in {{1..20}}; do pid=$(pgrep --ns $$ --nslist uts -n {pattern}) && break; done; [ \
         \"$pid\" ]"
    )
}

/// These end the job's extern step, and perhaps a task. Its script goes on to its last check.
fn signal_job_with_mps(rng: &mut Rng) -> String {
    let options = ["-s USR1", "-s USR2 --full"][rng.usize(..2)];
    format!(
        "for _ in {{1..40}}; do id=$(ls /run/gpu-mode-mps | sed -n 's/.socket$//p' | tail -n 1); \
         [ \"$id\" ] && break; sleep 0.02; done; [ \"$id\" ] && scancel {options} $id"
    )
}

fn stop_the_controller(cluster: &Cluster, seconds: u8) {
    cluster
        .root(&format!(
            "stop slurmctld; sleep {seconds}; start slurmctld -D"
        ))
        .ok();
    wait_until("the controller", || cluster.root("squeue").succeeded());
}

/// Does some harm, and returns its name if it found a target.
pub fn do_some(cluster: &Cluster, rng: &mut Rng, running: &[&str]) -> Option<&'static str> {
    if rng.u16(..300) == 0 {
        stop_the_controller(cluster, rng.u8(1..12));
        return Some("controller outage");
    }
    let (nvml_child, helper) = (catch("-x prologd-nvml"), catch("-x gpu-mode-helper"));
    let (name, script) = match (rng.u8(..24), rng.choice(running)) {
        (0, _) => (
            "daemon killed",
            format!("{nvml_child} || true; stop prologd KILL; start prologd"),
        ),
        (1 | 2, _) => ("helper killed", format!("{helper} && kill -KILL $pid")),
        (3, _) => (
            "NVML child killed",
            format!("{nvml_child} && kill -KILL $pid"),
        ),
        (4, Some(id)) => ("cancelled", format!("scancel {id}")),
        (5, Some(id)) => ("requeued", format!("scontrol requeue incomplete {id}")),
        (6, _) => ("reconcile", "gpu-mode reconcile".to_owned()),
        (7, _) => (
            "restore",
            "gpu-mode restore --all || [ $? = 1 ]; gpu-mode status".to_owned(),
        ),
        (8, Some(id)) => (
            "forced restore",
            format!("gpu-mode restore --job {id} --force | grep restore.*ok"),
        ),
        (9, _) => ("MPS daemon killed", KILL_MPS.to_owned()),
        (14..=16, _) => ("job with mps signalled", signal_job_with_mps(rng)),
        (10..=13, _) => ("held in its prolog", HOLD_IN_PROLOG.to_owned()),
        _ => return None,
    };
    let is_admins = script.starts_with("gpu-mode");
    let node = if is_admins {
        rng.choice(["n1", "n2", "n3"])?
    } else {
        "n1"
    };
    (cluster.node(node).root(&script).succeeded()).then_some(name)
}
