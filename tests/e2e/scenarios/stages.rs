//! A job that named no mode, whose steps name one after another.

use e2e::{Release, Spec};

scenarios![
    each_release: [
        steps_in_turn_each_get_their_mode,
        steps_that_overlap_cannot_differ,
    ],
    one_release: [
        a_stage_ends_on_each_node_by_itself,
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
