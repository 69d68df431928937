//! A job that named no mode, whose steps name one after another.

use e2e::{Release, Spec};

scenarios![
    each_release: [
        steps_in_turn_each_get_their_mode,
        steps_that_overlap_cannot_differ,
    ],
    one_release: [
        a_stage_ends_on_each_node_by_itself,
        steps_that_start_together_share_one_set,
        a_step_on_a_gpu_that_hangs_is_given_up_before_slurm_drains_the_node,
    ],
];

const SHOW: &str = "sh -c 'echo $SLURM_JOB_GPU_MODE $(modes)'";

fn steps_in_turn_each_get_their_mode(release: Release) {
    let cluster = Spec::new(release).start();
    let script = format!(
        "for mode in p2p exclusive p2p; do srun --gpu-mode=$mode {SHOW}; done
        srun --gpu-mode=prohibited echo ran 2>/dev/null; srun {SHOW}
        srun --gpu-mode=exclusive sh -c 'kill -KILL $$' 2>/dev/null; srun --gpu-mode=p2p {SHOW}"
    );
    let job = cluster.submit("--gres=gpu:1", &script);
    job.completes()
        .is("p2p DEEE\nexclusive EEEE\np2p DEEE\np2p DEEE\np2p DEEE");
    let (on, off) = ("apply ok 0:E>D", "apply ok 0:D>E");
    assert_eq!(
        cluster.n1().story(job.id),
        [on, off, on, "refuse refused", off, on, "restore ok 0:D>E"]
    );

    let own = "srun --gpu-mode=p2p true; srun --gpu-mode=exclusive echo ran; modes";
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", own)
        .completes()
        .has("in p2p mode until it ends")
        .lacks_line("ran")
        .has("DEEE");
    cluster.n1().root("ls /run/gpu-mode/jobs").ok().is("");
    cluster.assert_clean();
}

fn steps_that_overlap_cannot_differ(release: Release) {
    let cluster = Spec::new(release).start();
    // The step that is still running is not the one that set the mode.
    let script = format!(
        "srun --gpu-mode=p2p true
        srun --overlap --gpu-mode=p2p sh -c 'touch began; until [ -e end ]; do sleep 0.1; done; modes' &
        until [ -e began ]; do sleep 0.1; done; hold
        srun --overlap --gpu-mode=exclusive echo ran
        touch end; wait; srun --gpu-mode=exclusive {SHOW}"
    );
    let job = cluster.submit("--gres=gpu:1", &script).held();
    cluster.n1().restart_slurmd();
    cluster.n1().stop_daemon("KILL");
    cluster.n1().start_daemon();
    job.go()
        .completes()
        .has_once("in p2p mode for a step that is still running here")
        .lacks_line("ran")
        .has("DEEE\nexclusive EEEE");
    cluster.assert_clean();
}

fn a_stage_ends_on_each_node_by_itself(release: Release) {
    let cluster = Spec::new(release).two_nodes().start();
    let script = format!(
        "srun --overlap --wait=0 --gpu-mode=p2p sh -c 'touch $SLURMD_NODENAME; until [ $SLURMD_NODENAME = n1 -o -e end ]; do sleep 0.1; done' &
        until [ -e n1 -a -e n2 ]; do sleep 0.1; done
        srun --overlap -N1 -n1 -w n1 --gpu-mode=exclusive {SHOW}
        srun --overlap -N1 -n1 -w n2 --gpu-mode=exclusive echo ran
        touch end; wait"
    );
    cluster
        .submit("-N2 --gres=gpu:1", &script)
        .completes()
        .has("exclusive EEEE")
        .has("n2: this job's GPUs are in p2p mode")
        .lacks_line("ran");
    cluster.assert_clean();
}

fn steps_that_start_together_share_one_set(release: Release) {
    let cluster = Spec::new(release).start();
    let step = "srun --overlap -n4 --overcommit --gpu-mode=p2p printenv SLURM_JOB_GPU_MODE";
    let job = cluster.submit(
        "--gres=gpu:1",
        &format!("(for _ in 1 2 3 4 5 6; do {step} & done; wait) | uniq -c"),
    );
    job.completes().is("24 p2p");
    assert_eq!(
        cluster.n1().story(job.id),
        ["apply ok 0:E>D", "restore ok 0:D>E"]
    );
    cluster.assert_clean();
}

/// Slurm cannot end a step while it is being decided, and gives a cancel 60 seconds.
fn a_step_on_a_gpu_that_hangs_is_given_up_before_slurm_drains_the_node(release: Release) {
    let cluster = Spec::new(release)
        .set("KillWait", "1")
        .config("nvml_timeout_secs = 600")
        .start();
    let node = cluster.n1();
    node.hang_at("0.hang-read", || {
        _ = cluster.submit("--gres=gpu:1", "srun --gpu-mode=p2p echo ran")
    });
    let job = cluster.job(1).cancel();
    cluster.wait_for_syslog("no answer in 45 s");
    node.unswitch("0.hang-read");
    assert_eq!(job.end(), "CANCELLED");
    job.never_ran();
    cluster.assert_clean();
}
