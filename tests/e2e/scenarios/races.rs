//! What is owed is done, and no task is told of a wrong mode, when processes die or overlap at the
//! worst moment.

use e2e::{Cluster, Release, Spec, wait_until};

use crate::crashes::without_epilog;
use crate::stopping::KILL_CALLER;

scenarios![
    each_release: [
        a_refusal_waits_for_a_controller_that_is_away,
        a_cancel_that_was_lost_is_made_by_reconcile_or_the_next_step,
        a_reused_job_id_inherits_no_refusal,
    ],
    one_release: [
        a_helper_that_is_killed_before_it_tells_slurm_is_finished_by_the_next,
        a_forced_restore_overtakes_a_prolog_and_a_step,
        drift_that_cannot_be_mended_costs_the_mode_and_drains,
        a_failed_reclaim_drains_although_nvml_does_not_load,
        refused_steps_side_by_side_ask_once_each,
        a_wiped_run_folder_loses_no_restore,
    ],
];

const P2P: &str = "--gres=gpu:1 --gpu-mode=p2p";
const SHOW: &str = "sh -c 'echo ${SLURM_JOB_GPU_MODE-none} $(modes)'";

fn a_helper_that_is_killed_before_it_tells_slurm_is_finished_by_the_next(release: Release) {
    let cluster = Spec::new(release).two_nodes().start();
    let n2 = cluster.node("n2");
    for command in ["squeue", "sinfo"] {
        cluster.node("n2").intercept(command, KILL_CALLER);
    }
    // After a second kill, the plugin runs the helper just to tell Slurm.
    for kills in ["1", "2"] {
        n2.switch("0.set-error", "3");
        cluster.write("/work/kills", kills);
        cluster
            .submit(&format!("-N2 {P2P}"), "echo ran")
            .is_sent_away("gpu-mode: n2: GPU 0");
        assert_eq!(cluster.read("/work/kills"), "0\n");
        n2.unswitch("0.set-error");

        n2.switch("0.ignore-set", "");
        cluster.write("/work/kills", kills);
        let job = cluster.submit(&format!("-N2 {P2P}"), "echo ran");
        n2.drain_reason().has("gpu-mode: read_back: GPU 0");
        job.requeued().cancel().never_ran();
        n2.unswitch("0.ignore-set");
        n2.resume();
        cluster.assert_clean();
    }
}

fn a_refusal_waits_for_a_controller_that_is_away(release: Release) {
    let cluster = Spec::new(release)
        .two_nodes()
        .set("MessageTimeout", "2")
        .start();
    let n2 = cluster.node("n2");
    cluster
        .node("n2")
        .intercept("squeue", "echo squeue >>/work/calls");
    cluster.write("/work/calls", "");
    n2.switch("0.set-error", "3");
    n2.hang_at("0.hang-read", || {
        _ = cluster.submit(&format!("-N2 --no-requeue {P2P}"), "echo ran")
    });
    cluster.root("stop slurmctld").ok();
    n2.unswitch("0.hang-read");
    // This is more often than a command is tried while the controller is up.
    wait_until("the attempts", || {
        cluster.read("/work/calls").lines().count() > 5
    });
    cluster.start_controller();
    let job = cluster.job(1);
    // The cancel races with the batch step, which fails as soon as the prolog has ended.
    assert_ne!(job.end(), "COMPLETED");
    assert!(job.field("admin_comment").contains("gpu-mode: n2: GPU 0"));
    job.never_ran();
    cluster.assert_clean();
}

/// No hook may fail here, and nothing but its prologs holds `salloc` back.
fn a_cancel_that_was_lost_is_made_by_reconcile_or_the_next_step(release: Release) {
    let cluster = Spec::new(release)
        .two_nodes()
        .plugin_args("on_node_fault=fail-job")
        .set("PrologEpilogTimeout", "12")
        .start();
    let n2 = cluster.node("n2");
    cluster
        .node("n2")
        .intercept("squeue", "[[ ! -e /work/broken ]] || exit 1");
    n2.switch("0.set-error", "3");
    let start_unstopped = |job_id: u32| {
        cluster.write("/work/broken", "");
        cluster.user(&format!("salloc --no-shell -N2 {P2P}")).ok();
        let job = cluster.job(job_id);
        wait_until("the prologs", || job.field("Reason") == "None");
        cluster.wait_for_syslog(&format!("job {job_id}: cannot stop the refused job yet"));
        cluster.root("rm /work/broken").ok();
        job
    };

    let job = start_unstopped(1);
    n2.root("gpu-mode reconcile")
        .ok()
        .has("job 1 was refused and still ran, so it was cancelled");
    assert_eq!(job.end(), "CANCELLED");

    let job = start_unstopped(2);
    cluster
        .user("srun --jobid=2 -N2 true")
        .fails()
        .has("gpu-mode: n2: GPU 0");
    assert_eq!(job.end(), "CANCELLED");
    assert!(job.field("admin_comment").contains("gpu-mode: n2: GPU 0"));
    cluster.assert_clean();
}

fn a_reused_job_id_inherits_no_refusal(release: Release) {
    let cluster = Spec::new(release).two_nodes().start();
    let n2 = cluster.node("n2");
    let keep_verdict = "cp /run/gpu-mode/jobs/1 /work/stale";
    cluster.node("n2").intercept("squeue", keep_verdict);
    n2.switch("0.set-error", "3");
    cluster
        .submit(&format!("-N2 {P2P}"), "echo ran")
        .is_sent_away("NOT_SUPPORTED");
    cluster.wait_until_idle();
    n2.unswitch("0.set-error");

    // As if that job's epilog had never run.
    n2.root(
        "grep -q outcome=refused /work/stale && install -m 600 /work/stale /run/gpu-mode/jobs/1",
    )
    .ok();
    cluster
        .root("stop slurmctld; rm -rf /work/1.out /var/spool/slurmctld/*; start slurmctld -D -c")
        .ok();
    for node in cluster.nodes() {
        node.root("stop slurmd && start slurmd -D -c").ok();
    }
    cluster.wait_until_idle();
    let job = cluster.submit(&format!("-N2 {P2P}"), "ssh n2 modes; srun modes");
    assert_eq!(job.id, 1);
    job.completes().is("DEEE\nDEEE\nDEEE");
    cluster.assert_clean();
}

/// Has `restore --all --force` finish between the daemon's answer to a helper and that helper's
/// next move.
fn restore_under(cluster: &Cluster, hook: &str, trigger: impl FnOnce()) {
    let node = cluster.n1();
    node.hang_at("0.hang-after-set", trigger);
    let helper = node
        .root(&format!("pgrep -f '^/.*/gpu-mode-helper {hook}'"))
        .ok()
        .text;
    node.root(&format!("kill -STOP {helper}")).ok();
    node.unswitch("0.hang-after-set");
    node.root("gpu-mode restore --all --force")
        .ok()
        .has("0: p2p -> exclusive");
    node.root(&format!("kill -CONT {helper}")).ok();
}

fn a_forced_restore_overtakes_a_prolog_and_a_step(release: Release) {
    let cluster = Spec::new(release).start();
    restore_under(&cluster, "prolog", || _ = cluster.submit(P2P, "echo ran"));
    cluster.job(1).is_sent_away("were put back, by an admin");

    let script = format!("srun --gpu-mode=p2p echo ran; srun {SHOW}");
    restore_under(&cluster, "step", || {
        _ = cluster.submit("--gres=gpu:1", &script)
    });
    cluster
        .job(2)
        .completes()
        .has("were put back, by an admin")
        .has("none EEEE")
        .lacks_line("ran");
    cluster.assert_clean();
}

fn drift_that_cannot_be_mended_costs_the_mode_and_drains(release: Release) {
    let cluster = Spec::new(release)
        .config("[[rule]]\ndefault = 'p2p'")
        .start();
    let node = cluster.n1();
    let script = format!("hold; srun {SHOW}");
    let [named, default] =
        [P2P, "--gres=gpu:1"].map(|options| cluster.submit(options, &script).held());
    node.root("nvidia-smi -c EXCLUSIVE_PROCESS").ok();
    node.switch("0.ignore-set", "");
    node.switch("1.set-error", "3");
    node.root("gpu-mode reconcile").fails().has("GPU 0");
    node.drain_reason().has("gpu-mode: read_back: GPU 0");
    named
        .go()
        .is_refused("have lost their mode: GPU 0")
        .lacks("p2p EEEE");
    default.go().is_refused("have lost their mode: GPU 1");
}

fn a_failed_reclaim_drains_although_nvml_does_not_load(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    let dead = cluster.submit(P2P, "hold").held();
    without_epilog(&cluster, || drop(dead.go().completes()));
    node.switch("init-error", "9");
    for config in ["baseline = 'exclusive'", "metrics_path = '/work/%n.prom'"] {
        node.reconfigure(config);
        node.root("gpu-mode reconcile")
            .fails()
            .has("cannot restore GPU 0")
            .lacks("cannot drain");
        node.drain_reason()
            .has("gpu-mode: restore_failed: cannot restore GPU 0");
        node.resume();
    }
}

fn refused_steps_side_by_side_ask_once_each(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    node.switch("0.set-error", "3");
    node.switch("init-ms", "100");
    let step = "srun --overlap --overcommit -K0 -n100 --gpu-mode=p2p echo ran";
    let job = cluster.submit("--gres=gpu:1", &format!("{step} & {step}; wait"));
    job.completes().has("NOT_SUPPORTED").lacks_line("ran");
    // The first step sees all GPUs. The second has some hidden, and so tries the set once more.
    assert_eq!(node.records_of(job.id).len(), 2);
    assert_eq!(node.sessions(), 3);
    cluster.assert_clean();
}

/// Also for a node under systemd.
/// `start_daemon` is for a node whose daemon systemd does not start again.
pub fn check_wiped_run_folder(cluster: &Cluster, start_daemon: &dyn Fn()) {
    let node = cluster.n1();
    let job = cluster
        .submit(P2P, "hold; srun echo ran; gpu-mode status | grep yours")
        .held();
    // On a slow machine, the daemon would save its ledger before rm had finished with the folder.
    node.root("pkill -STOP -x prologd; rm -r /run/gpu-mode; pkill -CONT -x prologd")
        .ok();
    wait_until("the ledger", || {
        node.root("test -s /run/gpu-mode/ledger.json").succeeded()
    });
    start_daemon();
    wait_until("the next daemon", || {
        node.as_user("alice", "gpu-mode status | grep yours")
            .succeeded()
    });
    job.go()
        .completes()
        .has("has lost its record")
        .has(" p2p ")
        .lacks_line("ran");
    cluster
        .submit(P2P, "printenv SLURM_JOB_GPU_MODE")
        .completes()
        .is("p2p");
    cluster.assert_clean();
}

fn a_wiped_run_folder_loses_no_restore(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    let start_daemon = || {
        wait_until("the daemon to stop", || {
            cluster.processes("-r R,S,D,T -x prologd").is_empty()
        });
        node.start_daemon();
    };
    check_wiped_run_folder(&cluster, &start_daemon);
    cluster.wait_for_syslog("files were removed from /run/gpu-mode");

    // While the daemon is away, the saved ledger keeps the next job off a GPU that has not gone back.
    let job = cluster.submit(P2P, "hold").held();
    node.root("rm -r /run/gpu-mode").ok();
    node.wait_for_text("/run/gpu-mode/ledger.json", "job_id");
    job.go().completes();
    let next = cluster.submit("--gres=gpu:1", "echo ran");
    node.drain_reason().has("gpu-mode: daemon: ");
    next.requeued().cancel().never_ran();
    start_daemon();
    node.resume();
    node.root("gpu-mode reconcile").ok();
    cluster.assert_clean();
}
