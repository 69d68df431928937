//! Every change is undone, whichever process dies and whichever hook goes missing.

use e2e::{Cluster, Job, Release, Spec, wait_until};

use crate::doctor::NO_RIVALS;

scenarios![
    each_release: [
        a_killed_slurmstepd_and_a_restarted_slurmd_still_restore,
        a_cancel_during_the_prolog_restores,
        a_hook_that_times_out_is_undone_once_the_daemon_is_done,
        a_requeue_whose_epilog_never_ran_starts_afresh,
        a_site_prolog_that_resets_the_mode_is_mended,
    ],
    one_release: [
        a_stop_does_not_wait_for_slow_work,
        the_helper_is_killed_at_each_point_of_apply_and_restore,
        a_job_whose_epilog_never_ran_loses_its_gpus_to_the_next,
        a_job_with_no_mode_reclaims_where_the_controller_must_be_asked,
        a_reclaim_that_fails_drains_too,
        an_epilog_without_a_helper_leaves_its_mark,
        the_daemon_is_killed_at_each_point_of_apply_and_restore,
        the_nvml_child_is_killed_at_each_point_of_apply_and_restore,
        a_daemon_that_stays_away_rolls_back_when_it_returns,
        a_restart_keeps_running_jobs_and_restores_ended_ones,
    ],
];

const P2P: &str = "--gres=gpu:2 --gpu-mode=p2p";
/// Where the simulator can stop a request: before the ledger, between ledger and set, between set
/// and audit, and after.
const POINTS: [&str; 5] = [
    "hang-init",
    "1.hang-read",
    "1.hang-set",
    "1.hang-after-set",
    "hang-shutdown",
];

/// Runs a job for each point, with `kill` called there once in its prolog and once in its epilog.
fn kill_at_each_point(release: Release, points: &[&str], kill: fn(&Cluster, &str)) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    let bystander = cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "hold").held();
    for point in points {
        let mut job = None;
        let interrupt = |trigger: &mut dyn FnMut()| {
            let child = node.hang_at(point, trigger);
            // Stopped, the child stays where it is without the switch, and its successor passes.
            node.root(&format!("kill -STOP {child}")).ok();
            node.unswitch(point);
            kill(&cluster, &child);
        };
        interrupt(&mut || job = Some(cluster.submit(P2P, "modes; hold")));
        let job: Job<'_> = job.unwrap().held();
        interrupt(&mut || _ = job.go());
        job.completes().is("DDDE");
        wait_until("the restore", || !node.jobs_in_ledger().contains(&job.id));
        assert_eq!(node.modes(), "DEEE", "{point}");
        let story = node.story(job.id);
        assert!(
            story.contains(&"apply ok 1:E>D 2:E>D".into()),
            "{point}: {story:?}"
        );
        assert!(
            story.last().unwrap().ends_with(" ok 1:D>E 2:D>E"),
            "{point}: {story:?}"
        );
    }
    bystander.go().completes();
    cluster.assert_clean();
}

fn the_daemon_is_killed_at_each_point_of_apply_and_restore(release: Release) {
    kill_at_each_point(release, &POINTS, |cluster, _| {
        drop(cluster.n1().root("stop prologd KILL && start prologd").ok())
    });
}

fn the_helper_is_killed_at_each_point_of_apply_and_restore(release: Release) {
    // The helper has its answer, and is gone, before the last point.
    kill_at_each_point(release, &POINTS[..4], |cluster, child| {
        cluster
            .root(&format!(
                "kill -KILL $(pgrep -x gpu-mode-helper) && kill -CONT {child}"
            ))
            .ok();
    });
}

fn the_nvml_child_is_killed_at_each_point_of_apply_and_restore(release: Release) {
    kill_at_each_point(release, &POINTS, |cluster, child| {
        drop(cluster.root(&format!("kill -KILL {child}")).ok())
    });
}

fn a_daemon_that_stays_away_rolls_back_when_it_returns(release: Release) {
    let cluster = Spec::new(release)
        .plugin_args("on_node_fault=fail-job")
        .start();
    let node = cluster.n1();
    node.hang_at("1.hang-after-set", || _ = cluster.submit(P2P, "echo ran"));
    node.stop_daemon("KILL");
    node.unswitch("1.hang-after-set");
    cluster.job(1).is_sent_away("prologd does not answer");
    // The daemon sets GPUs side by side, so only the one that hangs is sure to have changed.
    assert!(["DDEE", "EDEE"].contains(&node.modes().as_str()));
    node.start_daemon();
    wait_until("the rollback", || node.jobs_in_ledger().is_empty());
    assert!(
        node.story(1)[0].starts_with("apply failed") && node.story(1)[0].ends_with("1:D>E"),
        "{:?}",
        node.story(1)
    );
    cluster.assert_clean();
}

fn a_restart_keeps_running_jobs_and_restores_ended_ones(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    let [ending, running] =
        ["hold", "hold; srun modes"].map(|script| cluster.submit(P2P, script).held());
    node.stop_daemon("TERM");
    ending.go().completes();
    assert_eq!(node.modes(), "DDDD");
    node.start_daemon();
    wait_until("the reclaim", || node.story(ending.id).len() == 2);
    assert_eq!(node.story(ending.id)[1], "reclaim ok 0:D>E 1:D>E");
    running.go().completes().is("EEDD");
    cluster.assert_clean();
    node.root("ls -A /run/gpu-mode/jobs").ok().is("");
}

fn a_killed_slurmstepd_and_a_restarted_slurmd_still_restore(release: Release) {
    let cluster = Spec::new(release).start();
    let job = cluster.submit(P2P, "hold; srun modes").held();
    cluster.n1().restart_slurmd();
    job.go().completes().is("DDEE");

    let job = cluster.submit(P2P, "echo $PPID; hold").held();
    cluster
        .root(&format!("kill -KILL {}", job.output().text))
        .ok();
    job.go().cancel().end();
    cluster.assert_clean();
}

fn a_cancel_during_the_prolog_restores(release: Release) {
    let cluster = Spec::new(release).start();
    cluster
        .n1()
        .hang_at("1.hang-after-set", || _ = cluster.submit(P2P, "echo ran"));
    let job = cluster.job(1).cancel();
    cluster.n1().unswitch("1.hang-after-set");
    assert_eq!(job.end(), "CANCELLED");
    wait_until("the restore", || cluster.n1().story(job.id).len() == 2);
    cluster.assert_clean();
}

fn a_hook_that_times_out_is_undone_once_the_daemon_is_done(release: Release) {
    let cluster = Spec::new(release).set("PrologEpilogTimeout", "3").start();
    let node = cluster.n1();
    node.hang_at("1.hang-set", || _ = cluster.submit(P2P, "echo ran"));
    node.drain_reason();
    wait_until("the epilog", || node.has_file("/run/gpu-mode/jobs/1.ended"));
    node.unswitch("1.hang-set");
    wait_until("the restore", || node.story(1).len() == 2);
    assert_eq!(
        node.story(1),
        ["apply ok 0:E>D 1:E>D", "restore ok 0:D>E 1:D>E"]
    );
    assert_eq!(node.modes(), "EEEE");
    cluster.job(1).requeued().never_ran();
}

/// Runs `end` with the plugin switched off, so that no epilog of ours runs for the jobs that it
/// ends.
pub fn without_epilog(cluster: &Cluster, end: impl FnOnce()) {
    let plugstack = cluster.read("/etc/slurm/plugstack.conf");
    cluster.write("/etc/slurm/plugstack.conf", "");
    end();
    cluster.write("/etc/slurm/plugstack.conf", &plugstack);
}

fn a_job_whose_epilog_never_ran_loses_its_gpus_to_the_next(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    let epilog = |id: u32| {
        drop(
            node.root(&format!(
                "SLURM_JOB_ID={id} SLURM_JOB_UID=1000 SLURM_JOB_GPUS=0,1,2,3 gpu-mode epilog"
            ))
            .ok(),
        )
    };
    for (options, during) in [("--gpu-mode=p2p", "DEEE"), ("", "EEEE")] {
        let dead = cluster.submit(P2P, "hold").held();
        without_epilog(&cluster, || drop(dead.go().completes()));
        assert_eq!(node.modes(), "DDEE");
        let heir = cluster
            .submit(&format!("--gres=gpu:1 {options}"), "hold")
            .held();
        wait_until("the reclaim", || node.story(dead.id).len() == 3);
        assert_eq!(
            node.story(dead.id)[1..],
            ["reclaim ok 0:D>E", "reclaim ok 1:D>E"]
        );
        // Late, twice, and for a job that had no prolog.
        [dead.id, dead.id, 999].into_iter().for_each(epilog);
        assert_eq!(node.modes(), during);
        heir.go().completes();
    }
    cluster.assert_clean();
}

/// Here the prolog's environment does not tell a job's GPUs, and this job has no other use for them.
fn a_job_with_no_mode_reclaims_where_the_controller_must_be_asked(release: Release) {
    let cluster = Spec::new(release).set("PrologFlags", "").start();
    let dead = cluster.submit(P2P, "hold").held();
    without_epilog(&cluster, || drop(dead.go().completes()));
    assert_eq!(cluster.n1().modes(), "DDEE");
    cluster
        .submit("--gres=gpu:2", "modes")
        .completes()
        .is("EEEE");

    // Without the controller, a job cannot be told apart from the heir of a running job's GPUs.
    let neighbour = cluster.submit(P2P, "hold").held();
    cluster
        .n1()
        .intercept("scontrol", "[[ $2 != --details ]] || exit 1");
    cluster
        .submit("--gres=gpu:2", "echo ran")
        .is_sent_away("the controller did not tell");
    neighbour.go().completes();
    cluster
        .submit("--gres=gpu:2", "echo ran")
        .completes()
        .is("ran");
    cluster.assert_clean();
}

fn a_requeue_whose_epilog_never_ran_starts_afresh(release: Release) {
    let cluster = Spec::new(release).start();
    let job = cluster
        .submit(
            "--gres=gpu:1 --requeue",
            "[ $SLURM_RESTART_COUNT ] || srun --gpu-mode=p2p true; hold",
        )
        .held();
    without_epilog(&cluster, || {
        cluster.root("scontrol requeue 1; rm /work/held-1").ok();
        job.requeued();
    });
    assert_eq!(cluster.n1().modes(), "DEEE");
    job.start_again().held();
    assert_eq!(cluster.n1().modes(), "EEEE");
    job.go().completes();
    cluster.assert_clean();
}

fn a_reclaim_that_fails_drains_too(release: Release) {
    let cluster = Spec::new(release)
        .plugin_args("on_node_fault=fail-job")
        .start();
    let node = cluster.n1();
    let dead = cluster.submit(P2P, "hold").held();
    without_epilog(&cluster, || drop(dead.go().completes()));
    node.switch("0.ignore-set", "");
    node.root("gpu-mode reconcile")
        .fails()
        .has("cannot restore GPU 0");
    node.drain_reason()
        .has("gpu-mode: restore_failed: cannot restore GPU 0");
    node.resume();
    let heir = cluster.submit("--gres=gpu:1", "echo ran");
    node.drain_reason()
        .has("gpu-mode: restore_failed: cannot restore GPU 0");
    heir.requeued().never_ran();
}

fn an_epilog_without_a_helper_leaves_its_mark(release: Release) {
    let cluster = Spec::new(release)
        .plugin_args("helper=/usr/bin/gpu-mode")
        .start();
    let job = cluster.submit(P2P, "hold").held();
    cluster.root("mv /usr/bin/gpu-mode /work").ok();
    job.go().completes();
    cluster.wait_for_syslog("restore left to the daemon");
    cluster
        .n1()
        .root("mv /work/gpu-mode /usr/bin; gpu-mode reconcile")
        .ok()
        .has("reclaim");
    cluster.assert_clean();
}

fn a_site_prolog_that_resets_the_mode_is_mended(release: Release) {
    let script = "#!/bin/sh\n/usr/local/bin/nvidia-smi -i 1 -c \
                  EXCLUSIVE_PROCESS\n/usr/bin/gpu-mode prolog\n";
    let cluster = Spec::new(release)
        .set("Prolog", "/etc/slurm/prolog.sh")
        .file("/etc/slurm/prolog.sh", script)
        .start();
    cluster.submit(P2P, "modes").completes().is("DDEE");
    assert_eq!(
        cluster.n1().story(1),
        [
            "apply ok 0:E>D 1:E>D",
            "drift ok 0:D>D 1:E>D",
            "restore ok 0:D>E 1:D>E"
        ]
    );
    cluster
        .n1()
        .root("gpu-mode doctor")
        .ok()
        .has(NO_RIVALS)
        .lacks("also sets");
    cluster.assert_clean();
}

fn a_stop_does_not_wait_for_slow_work(release: Release) {
    let cluster = Spec::new(release).config("nvml_timeout_secs = 600").start();
    let node = cluster.n1();
    node.hang_at("0.hang-set", || _ = cluster.submit(P2P, "modes -i 0,1"));
    node.stop_daemon("TERM");
    node.start_daemon();
    cluster.submit(P2P, "modes -i 2,3").completes().is("DD");
    node.unswitch("0.hang-set");
    cluster.job(1).completes().is("DD");
    cluster.assert_clean();
}
