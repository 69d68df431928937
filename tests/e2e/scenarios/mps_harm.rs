//! What users, admins and crashes do to a job that has an MPS daemon.

use e2e::{Cluster, Release, Spec, wait_until};

use crate::crashes::without_epilog;
use crate::mps::{
    BREAK_THE_PROGRAM, DAEMONS, MPS, TWO_RANKS, assert_nothing_of_mps_is_left, with_mps,
};
use crate::stopping::{KILL_CALLER, intercept};

scenarios![
    each_release: [
        a_later_step_gets_a_working_daemon_or_is_refused,
        a_signal_to_the_script_spares_the_daemon,
        a_cancel_a_requeue_and_restarts_leave_nothing,
    ],
    one_release: [
        a_refusal_outlives_the_helper_in_the_extern_step,
        two_users_cannot_reach_each_other,
        a_daemon_that_is_busy_with_the_user_is_left_alone,
        what_a_user_puts_in_the_folder_harms_nobody,
        a_daemon_that_hangs_costs_the_step_and_no_more,
        reconcile_removes_what_an_epilog_has_not,
    ],
];

/// For a job's script. The first waits until the daemon is gone.
const KILL: &str = "pkill -KILL -u alice nvidia-cuda-mps; while pgrep -r R,S,D nvidia-cuda-mps \
                    >/dev/null; do sleep 0.05; done";
const STOP: &str = "pkill -STOP -u alice nvidia-cuda-mps";

/// A new daemon is in the extern step too, so it outlasts the step that it was started for.
pub fn check_recovery(cluster: &Cluster) {
    let harms = [KILL, STOP, "rm -r $CUDA_MPS_PIPE_DIRECTORY"];
    let script = harms
        .map(|harm| format!("{harm}; {TWO_RANKS}; {DAEMONS} | wc -l"))
        .join("\n");
    cluster
        .submit(MPS, &script)
        .completes()
        .is("2\n1\n2\n1\n2\n1");
    assert_nothing_of_mps_is_left(cluster);
}

fn a_later_step_gets_a_working_daemon_or_is_refused(release: Release) {
    let cluster = with_mps(Spec::new(release)).start();
    check_recovery(&cluster);

    let spoil = "rm -r $CUDA_MPS_PIPE_DIRECTORY; touch $CUDA_MPS_PIPE_DIRECTORY";
    let script = format!(
        "{spoil}; srun -n4 --overcommit echo ran; rm $CUDA_MPS_PIPE_DIRECTORY; {TWO_RANKS}"
    );
    let job = cluster.submit(MPS, &script);
    assert!(
        job.completes()
            .has_once("MPS daemon cannot start")
            .lacks_line("ran")
            .text
            .ends_with("\n2")
    );
    assert_eq!(
        cluster.n1().story(job.id),
        ["apply ok 0:E>E", "refuse refused", "restore ok 0:E>E"]
    );

    assert_nothing_of_mps_is_left(&cluster);
}

fn a_signal_to_the_script_spares_the_daemon(release: Release) {
    let cluster = with_mps(Spec::new(release)).start();
    let script = "trap : USR1; hold; srun -n2 --overcommit open-gpus; hold; srun -n2 \
                  --overcommit open-gpus; true";
    let job = cluster.submit(MPS, script).held();
    // Slurm gives the extern step five seconds.
    let signal = |options: &str| {
        drop(
            cluster
                .user(&format!("scancel {options} -s USR1 {}; sleep 8", job.id))
                .ok(),
        )
    };
    signal("--batch");
    job.go().held().output().is("opened 1 GPUs\nopened 1 GPUs");
    signal("");
    let output = job.go().completes();
    if release < "25.05" {
        assert_eq!(
            output
                .has_once("extern step; signal only the script")
                .text
                .matches("opened")
                .count(),
            2
        );
    } else {
        assert_eq!(output.text.matches("opened").count(), 4);
    }
    assert_nothing_of_mps_is_left(&cluster);
}

fn a_cancel_a_requeue_and_restarts_leave_nothing(release: Release) {
    let cluster = with_mps(Spec::new(release)).start();
    let node = cluster.n1();
    let job = cluster
        .submit(
            &format!("{MPS} --requeue"),
            &format!("hold; {TWO_RANKS}; hold"),
        )
        .held();
    let daemon = cluster.root(DAEMONS).ok().text;
    node.restart_slurmd();
    node.stop_daemon("KILL");
    node.start_daemon();
    job.go().held().output().is("2");
    cluster.root(DAEMONS).ok().is(&daemon);

    cluster
        .root(&format!("scontrol requeue {0}; rm held-{0}", job.id))
        .ok();
    assert_nothing_of_mps_is_left(&cluster);
    job.start_again().held().go().held();
    assert!(job.output().text.ends_with("\n2"), "{:?}", job.output());
    job.cancel().end();
    assert_nothing_of_mps_is_left(&cluster);
}

fn a_refusal_outlives_the_helper_in_the_extern_step(release: Release) {
    let cluster = with_mps(Spec::new(release).two_nodes()).start();
    cluster.node("n2").root(BREAK_THE_PROGRAM).ok();
    intercept(&cluster, "n2", "squeue", KILL_CALLER);
    // After a second kill, the plugin runs the helper just to tell Slurm.
    for kills in ["1", "2"] {
        cluster.write("/work/kills", kills);
        cluster
            .submit(&format!("-N2 {MPS}"), "echo ran")
            .is_sent_away("n2: this job's MPS daemon does not start");
        assert_eq!(cluster.read("/work/kills"), "0\n");
        assert_nothing_of_mps_is_left(&cluster);
    }
}

/// A command that is to keep the daemon busy may be turned away, and then waits without knowing it.
/// So one is started before each poll.
fn a_daemon_that_is_busy_with_the_user_is_left_alone(release: Release) {
    let cluster = with_mps(Spec::new(release)).start();
    let script = format!(
        "before=$({DAEMONS})
        while true; do
            sleep 999 | nvidia-cuda-mps-control &
            sleep 0.1; nvidia-cuda-mps-control <<<get_server_list || break
        done >/dev/null 2>&1
        {TWO_RANKS}; [ $before = $({DAEMONS}) ]"
    );
    cluster.submit(MPS, &script).completes().is("2");
    assert_nothing_of_mps_is_left(&cluster);
}

fn two_users_cannot_reach_each_other(release: Release) {
    let cluster = with_mps(Spec::new(release)).start();
    let node = cluster.n1();
    let alices = cluster.submit(MPS, "hold").held();
    let bobs = cluster
        .submit_as("bob", MPS, &format!("hold; {TWO_RANKS}"))
        .held();
    let ask = |job_id| {
        format!(
            "echo get_server_list | CUDA_MPS_PIPE_DIRECTORY=/run/gpu-mode-mps/{job_id}/pipe \
             nvidia-cuda-mps-control"
        )
    };
    node.as_user("alice", &ask(alices.id)).ok();
    node.as_user("alice", &ask(bobs.id))
        .fails()
        .has("Cannot find MPS control daemon");
    node.as_user("alice", &format!("ls /run/gpu-mode-mps/{}", bobs.id))
        .fails()
        .has("Permission denied");
    node.as_user("alice", &format!("gpu-mode mps-env --job {}", bobs.id))
        .fails()
        .has("gpu-mode: ")
        .lacks("export");
    node.as_user("bob", "gpu-mode mps-env")
        .ok()
        .has(&format!("/{}/pipe", bobs.id));

    let other = cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "hold").held();
    let step = format!(
        "eval $(gpu-mode mps-env); env | grep -c ^CUDA_MPS; srun --jobid={} --overlap env | grep -E '^(CUDA_MPS|SLURM_JOB_GPU_MODE)'",
        other.id
    );
    node.as_user("alice", &step)
        .ok()
        .is("2\nSLURM_JOB_GPU_MODE=p2p");
    node.as_user(
        "alice",
        &format!("SLURM_JOB_ID={} gpu-mode mps-env", other.id),
    )
    .ok()
    .is("");
    other.go().completes();

    let bobs_daemon = cluster.root("pgrep -u bob nvidia-cuda-mps").ok().text;
    alices.go().completes();
    cluster.root(DAEMONS).ok().is(&bobs_daemon);
    bobs.go().completes().is("2");
    assert_nothing_of_mps_is_left(&cluster);
}

fn what_a_user_puts_in_the_folder_harms_nobody(release: Release) {
    let cluster = with_mps(Spec::new(release))
        .prepare("install -d -m 700 /precious; echo kept >/precious/file")
        .start();
    let node = cluster.n1();
    let used = || {
        node.root("df --output=used /run | tail -n 1")
            .ok()
            .text
            .parse::<u32>()
            .unwrap()
    };
    let before = used();
    let script =
        "cd $CUDA_MPS_LOG_DIRECTORY; ln -s /precious link; ln -sf /precious/file control.log
        echo 1 >../pipe/nvidia-cuda-mps-control.pid; head -c 100M /dev/zero >big
        mkdir -p $(printf 'd/%.0s' {1..1500}); hold";
    let filler = cluster.submit(MPS, script).held();
    assert_eq!(filler.output().text.matches("No space left").count(), 2);
    assert!(used() < before + 1000);
    cluster.submit_as("bob", MPS, TWO_RANKS).completes().is("2");
    filler.go().completes();

    let script = format!(
        "{KILL}; rm -r $CUDA_MPS_PIPE_DIRECTORY; ln -s /precious $CUDA_MPS_PIPE_DIRECTORY; srun \
         echo ran; true"
    );
    cluster
        .submit(MPS, &script)
        .completes()
        .has("this job's MPS daemon")
        .lacks_line("ran");
    cluster
        .root("ls /precious; cat /precious/file")
        .ok()
        .is("file\nkept");
    assert_nothing_of_mps_is_left(&cluster);
}

fn a_daemon_that_hangs_costs_the_step_and_no_more(release: Release) {
    let cluster = with_mps(Spec::new(release)).start();
    let node = cluster.n1();
    let job = cluster
        .submit(
            MPS,
            &format!("hold; srun -n2 --overcommit echo ran; hold; {TWO_RANKS}"),
        )
        .held();
    // Root freezes the daemon, which no signal undoes. That takes a cgroup of its own, so a process
    // with its name stays behind for it.
    let step = node
        .root("find /sys/fs/cgroup/freezer -name step_extern")
        .ok()
        .text;
    node.root(&format!(
        "cd {step}; mkdir frozen; {DAEMONS} >frozen/cgroup.procs; echo FROZEN >frozen/freezer.state
        cp /usr/bin/sleep /work/nvidia-cuda-mps; /work/nvidia-cuda-mps 999 &>/dev/null & echo $! >cgroup.procs"
    )).ok();
    job.go()
        .held()
        .output()
        .has_once("MPS daemon does not answer")
        .lacks_line("ran");
    node.root(&format!(
        "cd {step}; echo THAWED >frozen/freezer.state; {DAEMONS} >cgroup.procs; rmdir frozen"
    ))
    .ok();
    assert!(job.go().completes().text.ends_with("\n2"));
    assert_nothing_of_mps_is_left(&cluster);
}

fn reconcile_removes_what_an_epilog_has_not(release: Release) {
    let cluster = with_mps(Spec::new(release)).start();
    let running = cluster.submit(MPS, &format!("hold; {TWO_RANKS}")).held();
    let job = cluster.submit(MPS, "hold").held();
    without_epilog(&cluster, || drop(job.go().completes()));
    wait_until("Slurm to end the daemon", || {
        cluster.root(DAEMONS).ok().text.lines().count() == 1
    });
    cluster.n1().root("gpu-mode reconcile").ok().has(&format!(
        "job {} is over, so its MPS folder was removed",
        job.id
    ));
    running.go().completes().is("2");
    assert_nothing_of_mps_is_left(&cluster);
}
