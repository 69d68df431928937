//! What users, admins and crashes do to a job that has an MPS daemon.

use e2e::{Cluster, Release, Spec, wait_until};

use crate::crashes::without_epilog;
use crate::mps::{
    BREAK_THE_DAEMON, DAEMONS, MPS, TWO_RANKS, assert_nothing_of_mps_is_left, with_mps,
};

scenarios![
    each_release: [
        the_daemon_outlives_every_signal_to_the_job,
        the_daemon_lasts_through_a_grace_time,
        the_daemon_outlives_the_warning_before_a_time_limit,
        a_cancel_a_requeue_and_restarts_leave_nothing,
    ],
    one_release: [
        a_daemon_that_dies_is_replaced_with_no_step,
        a_job_that_cannot_get_a_new_daemon_is_stopped,
        a_keeper_that_is_killed_takes_its_daemon_along,
        no_server_outlives_its_job,
        two_users_cannot_reach_each_other,
        a_daemon_that_is_busy_with_the_user_is_left_alone,
        what_users_put_in_dev_shm_harms_nobody,
        a_skipped_epilog_is_made_up_for,
    ],
];

/// For a job's script. It waits until a daemon answers.
const ANSWERS: &str =
    "until nvidia-cuda-mps-control <<<get_server_list &>/dev/null; do sleep 0.05; done";
const OPENED_TWICE: &str = "opened 1 GPUs\nopened 1 GPUs";

pub fn check_recovery(cluster: &Cluster) {
    let harms = [
        "kill -KILL $old",
        "kill -TERM $old",
        "rm -r $CUDA_MPS_PIPE_DIRECTORY",
        "rm -r /dev/shm/gpu-mode-mps-*",
    ];
    let script = harms.map(|harm| {
        format!(
            "old=$({DAEMONS}); {harm}; while [ -e /proc/$old ]; do sleep 0.05; done; {ANSWERS}
            open-gpus --twice | grep -c ^opened; {DAEMONS} | wc -l"
        )
    });
    let stopped = format!("kill -STOP $({DAEMONS}); open-gpus --twice | grep -c ^opened");
    cluster
        .submit(MPS, &format!("{}\n{stopped}", script.join("\n")))
        .completes()
        .is(&format!("{}2", "2\n1\n".repeat(harms.len())));
    assert_nothing_of_mps_is_left(cluster);
}

fn a_daemon_that_dies_is_replaced_with_no_step(release: Release) {
    check_recovery(&with_mps(Spec::new(release)).start());
}

fn a_job_that_cannot_get_a_new_daemon_is_stopped(release: Release) {
    let cluster = with_mps(Spec::new(release)).start();
    let job = cluster.submit(MPS, "hold; echo ran").held();
    let harm = format!("{BREAK_THE_DAEMON}; kill -KILL $({DAEMONS})");
    cluster.n1().root(&harm).ok();
    assert_eq!(job.end(), "CANCELLED");
    job.output()
        .has("MPS daemon does not start: out of luck")
        .lacks_line("ran");
    assert_nothing_of_mps_is_left(&cluster);
    assert_eq!(
        cluster.n1().story(job.id),
        ["apply ok 0:E>E", "refuse refused", "restore ok 0:E>E"]
    );
}

fn a_keeper_that_is_killed_takes_its_daemon_along(release: Release) {
    let cluster = with_mps(Spec::new(release)).start();
    let job = cluster.submit(MPS, &format!("hold; {TWO_RANKS}")).held();
    let keeper = format!("$(ps -o ppid= -p $({DAEMONS}))");
    cluster
        .user(&format!("kill -KILL {keeper}"))
        .fails()
        .has("not permitted");
    cluster.root(&format!("kill -KILL {keeper}")).ok();
    wait_until("the daemon to end", || !cluster.root(DAEMONS).succeeded());
    job.go().completes().is("2");
    assert_nothing_of_mps_is_left(&cluster);
}

/// NVIDIA's server ends at once without a GPU, so the real daemon starts one that only waits.
fn no_server_outlives_its_job(release: Release) {
    let server = "#!/bin/bash\nexec -a mps-server-stand-in sleep 999";
    let cluster = with_mps(Spec::new(release))
        .file("/usr/local/bin/nvidia-cuda-mps-server", server)
        .start();
    let servers = || cluster.processes("-r R,S,D,T -f ^mps-server-stand-in");
    let start = "nvidia-cuda-mps-control <<<\"start_server -uid $UID\" &>/dev/null &";
    let with_server = |then: &str| {
        let job = cluster.submit(MPS, &format!("{start} hold; {then}")).held();
        wait_until("the server", || servers().len() == 1);
        job
    };
    let assert_nothing_is_left = || {
        assert_nothing_of_mps_is_left(&cluster);
        assert_eq!(servers(), [""; 0]);
    };
    with_server("true").go().completes();
    assert_nothing_is_left();

    let job = with_server(&format!("kill -KILL $({DAEMONS}); srun echo ran; hold"))
        .go()
        .held();
    job.output()
        .has("server still has the GPUs")
        .lacks_line("ran");
    assert_eq!(servers().len(), 1);
    job.go().completes();
    assert_nothing_is_left();

    let job = with_server("true");
    cluster
        .root(&format!("kill -KILL $(ps -o ppid= -p $({DAEMONS}))"))
        .ok();
    job.go().completes();
    assert_nothing_is_left();
}

fn the_daemon_lasts_through_a_grace_time(release: Release) {
    let cluster = with_mps(Spec::new(release))
        .set("PreemptType", "preempt/partition_prio")
        .set("PreemptMode", "cancel")
        .set("KillWait", "1")
        .line("PartitionName=low Nodes=ALL PriorityTier=1 GraceTime=120")
        .line("PartitionName=high Nodes=ALL PriorityTier=9")
        .start();
    let step = "trap 'touch warned' TERM; touch ready; until [ -e warned ]; do sleep 0.1; done
        sleep 7; open-gpus --twice";
    cluster.write("/work/step", step);
    let job = cluster.submit(
        "-p low --gres=gpu:4 --gpu-mode=mps",
        "trap : TERM; srun bash step",
    );
    wait_until("the step", || cluster.has_file("/work/ready"));
    let urgent = cluster.submit("-p high --gres=gpu:4", "true");
    urgent.completes();
    job.output().has("opened 4 GPUs\nopened 4 GPUs");
    assert_nothing_of_mps_is_left(&cluster);
}

/// The limit is shortened once the step is ready. The controller looks at it every 30 seconds.
fn the_daemon_outlives_the_warning_before_a_time_limit(release: Release) {
    let cluster = with_mps(Spec::new(release)).start();
    let step = "trap 'touch warned' USR2; touch ready; until [ -e warned ]; do sleep 0.1; done
        sleep 7; open-gpus --twice; hold";
    cluster.write("/work/step", step);
    let job = cluster.submit(&format!("{MPS} -t 60 --signal=USR2@600"), "srun bash step");
    wait_until("the step", || cluster.has_file("/work/ready"));
    let daemon = cluster.root(DAEMONS).ok().text;
    let shorten = format!("scontrol update JobId={} TimeLimit=9", job.id);
    cluster.root(&shorten).ok();
    wait_until("the warning", || cluster.has_file("/work/warned"));
    job.held();
    cluster.root(DAEMONS).ok().is(&daemon);
    job.go().completes().has(OPENED_TWICE);
    assert_nothing_of_mps_is_left(&cluster);
}

/// Slurm ends the extern step after a signal, at once or after five seconds or `KillWait`.
pub fn check_signals(cluster: &Cluster) {
    let script = "trap '' USR1 USR2 TERM; hold; open-gpus --twice
        touch waits; until [ -e cancelled ]; do sleep 0.1; done; open-gpus --twice";
    let job = cluster.submit(MPS, script).held();
    let daemon = cluster.root(DAEMONS).ok().text;
    cluster
        .user(&format!(
            "scancel -s USR1 {0}; scancel --full -s USR2 {0}; sleep 8",
            job.id
        ))
        .ok();
    job.go();
    wait_until("the script", || cluster.has_file("/work/waits"));
    cluster.user(&format!("scancel {}; sleep 1", job.id)).ok();
    cluster.root(DAEMONS).ok().is(&daemon);
    cluster.user("touch cancelled").ok();
    assert_nothing_of_mps_is_left(cluster);
    let output = job.output().text;
    assert_eq!(output.matches(OPENED_TWICE).count(), 2, "{output}");
}

fn the_daemon_outlives_every_signal_to_the_job(release: Release) {
    let spec = with_mps(Spec::new(release)).set("KillWait", "6");
    check_signals(&spec.start());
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
    node.as_user("alice", &format!("ls /run/gpu-mode-mps/{}/", bobs.id))
        .fails()
        .has("Permission denied");
    node.as_user("alice", &format!("gpu-mode mps-env --job {}", bobs.id))
        .fails()
        .has("gpu-mode: ")
        .lacks("export");
    node.as_user("bob", "gpu-mode mps-env")
        .ok()
        .has(&format!("-{}/pipe", bobs.id));

    let other = cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "hold").held();
    let step = format!(
        "eval $(gpu-mode mps-env); env | grep -c ^CUDA_MPS; srun --jobid={} --overlap env | grep -E '^(APPTAINER|CUDA_MPS|SLURM_JOB_GPU_MODE)'",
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

fn what_users_put_in_dev_shm_harms_nobody(release: Release) {
    let cluster = with_mps(Spec::new(release))
        .prepare("install -d -m 700 /precious; echo kept >/precious/control.log")
        .start();
    let node = cluster.n1();
    node.as_user(
        "bob",
        "mkdir -m 777 /dev/shm/gpu-mode-mps-1; ln -s /precious /dev/shm/gpu-mode-mps-2",
    )
    .ok();
    let owner = "stat -c %U $CUDA_MPS_PIPE_DIRECTORY/..";
    for _ in 1..=2 {
        let job = cluster.submit(MPS, &format!("{owner}; {TWO_RANKS}"));
        job.completes().is("alice\n2");
    }

    let script = "cd $CUDA_MPS_LOG_DIRECTORY; ln -s /precious link; mkdir -p $(printf 'd/%.0s' {1..1500})
        chmod 0 d; cd /work; nvidia-cuda-mps-control <<<'quit'; while pgrep -u alice nvidia-cuda-mps; do sleep 0.05; done >/dev/null
        ln -sf /precious/control.log $CUDA_MPS_LOG_DIRECTORY; srun echo ran
        rm $CUDA_MPS_LOG_DIRECTORY/control.log; rm -r $CUDA_MPS_PIPE_DIRECTORY; touch $CUDA_MPS_PIPE_DIRECTORY; srun echo ran
        true";
    cluster
        .submit(MPS, script)
        .completes()
        .has("control.log: Permission denied")
        .has("does not start: Cannot access CUDA_MPS_PIPE_DIRECTORY")
        .lacks_line("ran");
    cluster
        .root("ls /precious; cat /precious/control.log")
        .ok()
        .is("control.log\nkept");
    assert_nothing_of_mps_is_left(&cluster);
}

fn a_skipped_epilog_is_made_up_for(release: Release) {
    let cluster = with_mps(Spec::new(release)).start();
    let running = cluster.submit(MPS, &format!("hold; {TWO_RANKS}")).held();
    let daemon = cluster.root(DAEMONS).ok().text;
    let end_without_epilog = || {
        let job = cluster.submit(MPS, "hold").held();
        without_epilog(&cluster, || drop(job.go().completes()));
        cluster.root(&format!("{DAEMONS} | wc -l")).ok().is("2");
        job.id
    };
    let job_id = end_without_epilog();
    let remark = format!("job {job_id} is over, so its MPS folder was removed");
    cluster.n1().root("gpu-mode reconcile").ok().has(&remark);
    cluster.root(DAEMONS).ok().is(&daemon);

    // The old job's server would keep the next one off the GPU.
    end_without_epilog();
    cluster
        .submit("--gres=gpu:1", DAEMONS)
        .completes()
        .is(&daemon);
    running.go().completes().is("2");
    assert_nothing_of_mps_is_left(&cluster);
}
