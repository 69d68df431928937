//! GPUs that hang or are lost, disks that fill, files that rot, and clients that misbehave.

use e2e::{Cluster, Release, Spec, wait_until};

scenarios![
    one_release: [
        a_hang_ends_at_the_deadline_and_spares_other_gpus,
        a_lost_gpu_does_not_affect_jobs_on_the_others,
        a_full_state_folder_refuses_changes_but_restores,
        a_call_that_cannot_be_killed_keeps_its_gpu_across_restarts,
        starts_that_cannot_be_killed_do_not_pile_up,
        a_full_or_read_only_log_disk_blocks_nothing,
        a_corrupt_ledger_is_kept_and_takes_the_node_out_of_service,
        a_second_daemon_and_loose_permissions_are_refused,
        users_and_bad_clients_get_nothing_and_block_nobody,
    ],
];

const P2P: &str = "--gres=gpu:2 --gpu-mode=p2p";

fn impatient(release: Release) -> Spec {
    Spec::new(release)
        .config("nvml_timeout_secs = 3")
        .plugin_args("on_node_fault=fail-job")
}

fn a_hang_ends_at_the_deadline_and_spares_other_gpus(release: Release) {
    let cluster = Spec::new(release).config("nvml_timeout_secs = 600").start();
    let node = cluster.n1();
    node.hang_at("1.hang-set", || _ = cluster.submit(P2P, "true"));
    cluster.submit(P2P, "modes -i 2,3").completes().is("DD");
    node.as_user("bob", "gpu-mode status")
        .ok()
        .has("index 1: it is being changed");
    node.unswitch("1.hang-set");
    cluster.assert_clean();

    node.reconfigure("nvml_timeout_secs = 3");
    node.switch("1.hang-set", "");
    let job = cluster.submit(P2P, "echo ran");
    node.drain_reason()
        .has("gpu-mode: gpu_hung: GPU 1")
        .has("hangs");
    wait_until("the epilog", || node.story(job.id).len() == 2);
    assert_eq!(
        node.story(job.id),
        ["apply failed 0:E>E 1:E>U", "restore ok 1:E>E"]
    );
    assert_eq!(node.modes(), "EEEE");
    job.requeued().never_ran();
}

/// Makes each hang freeze its thread, which then outlives SIGKILL as one in the real driver does.
fn make_hangs_unkillable(cluster: &Cluster) {
    cluster.need_cgroup("freezer");
    cluster
        .n1()
        .root(
            "mkdir /sys/fs/cgroup/freezer/ice && echo FROZEN \
             >/sys/fs/cgroup/freezer/ice/freezer.state",
        )
        .ok();
    cluster
        .n1()
        .switch("unkillable", "/sys/fs/cgroup/freezer/ice/tasks");
}

fn frozen(cluster: &Cluster) -> String {
    cluster
        .n1()
        .root("wc -l </sys/fs/cgroup/freezer/ice/tasks")
        .ok()
        .text
}

fn thaw(cluster: &Cluster) {
    cluster
        .n1()
        .root("echo THAWED >/sys/fs/cgroup/freezer/ice/freezer.state")
        .ok();
    wait_until("the children to die", || frozen(cluster) == "0");
}

fn a_call_that_cannot_be_killed_keeps_its_gpu_across_restarts(release: Release) {
    let cluster = impatient(release).start();
    let node = cluster.n1();
    cluster.submit(P2P, "true").completes();
    make_hangs_unkillable(&cluster);
    node.hang_at("0.hang-read", || _ = cluster.submit(P2P, "echo ran"));
    node.unswitch("0.hang-read");
    cluster.job(2).is_sent_away("GPU 0").has("hangs");
    node.stop_daemon("KILL");
    node.start_daemon();
    cluster
        .submit(P2P, "echo ran")
        .is_sent_away("still hangs in an earlier call");
    let occupier = cluster.submit("--gres=gpu:1", "hold").held();
    cluster.submit(P2P, "modes").completes().is("EDDE");
    assert_eq!(frozen(&cluster), "1");
    thaw(&cluster);
    occupier.go().completes();
    cluster.submit(P2P, "modes").completes().is("DDEE");
    cluster.assert_clean();
}

fn starts_that_cannot_be_killed_do_not_pile_up(release: Release) {
    let cluster = impatient(release).start();
    make_hangs_unkillable(&cluster);
    cluster.n1().switch("hang-init", "");
    for cause in [
        "it hangs",
        "it hangs",
        "earlier attempts still hang",
        "earlier attempts still hang",
    ] {
        cluster.submit(P2P, "echo ran").is_sent_away(cause);
    }
    // The first start, and two that were to see no GPU at all.
    assert_eq!(frozen(&cluster), "3");
    cluster.n1().unswitch("hang-init");
    thaw(&cluster);
    cluster.submit(P2P, "modes").completes().is("DDEE");
    cluster.assert_clean();
}

fn a_lost_gpu_does_not_affect_jobs_on_the_others(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    // Without device cgroups, the daemon must have seen where each GPU stands.
    node.root("gpu-mode status").ok();
    node.switch("2.lost", "999");
    let job = cluster
        .submit(P2P, "printenv SLURM_JOB_GPU_MODE; hold")
        .held();
    node.root("gpu-mode status")
        .ok()
        .has("GPU 2 (/dev/nvidia2) is lost")
        .has("job 1, alice");
    cluster.submit(P2P, "echo ran");
    node.drain_reason()
        .has("gpu-mode: gpu_lost: GPU 2 (/dev/nvidia2) is lost");
    job.go().completes().is("p2p");
    assert_eq!(node.sets(), ["set 0 0", "set 0 3", "set 1 0", "set 1 3"]);
}

fn a_full_or_read_only_log_disk_blocks_nothing(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    let fill = "cd /var/log/gpu-mode; head -c 4090 /dev/zero | tr '\\0' x >audit.jsonl; echo \
                >>audit.jsonl; ! cat /dev/zero >filler";
    let read_only = "mount -o remount,ro /var/log/gpu-mode";
    node.root("mount -t tmpfs -o size=16k,mode=750 tmpfs /var/log/gpu-mode")
        .ok();
    for damage in [fill, read_only] {
        let job = cluster.submit(P2P, "hold").held();
        node.root(damage).ok();
        job.go().completes();
        assert_eq!(node.modes(), "EEEE");
        cluster.wait_for_syslog(&format!(
            r#""event":"restore","result":"ok","cluster":"sim","node":"n1","job_id":{}"#,
            job.id
        ));
        node.root("gpu-mode doctor")
            .fails()
            .has("full or read-only");
        node.root("mount -o remount,rw /var/log/gpu-mode; rm -f /var/log/gpu-mode/filler")
            .ok();
    }
    // The full disk tore the first restore's line after five bytes.
    node.root("gpu-mode audit")
        .ok()
        .has("line 2 is damaged")
        .has("apply")
        .lacks("line 3");
    cluster.wait_until_idle();
}

fn a_full_state_folder_refuses_changes_but_restores(release: Release) {
    let small = "on n1 sh -c 'mkdir /run/gpu-mode && mount -t tmpfs -o size=64k,mode=755 tmpfs \
                 /run/gpu-mode'";
    let cluster = Spec::new(release).prepare(small).start();
    let fill = || {
        drop(
            cluster
                .n1()
                .root("cat /dev/zero >>/run/gpu-mode/filler")
                .fails()
                .has("No space left"),
        )
    };
    let job = cluster.submit(P2P, "hold").held();
    fill();
    cluster
        .submit(P2P, "echo ran")
        .is_sent_away("No space left");
    cluster
        .submit("--gres=gpu:1", "echo ran")
        .completes()
        .is("ran");
    job.go().completes();
    assert_eq!(
        cluster.n1().sets(),
        ["set 0 0", "set 0 3", "set 1 0", "set 1 3"]
    );
    cluster.wait_until_idle();
}

fn a_corrupt_ledger_is_kept_and_takes_the_node_out_of_service(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    let job = cluster.submit(P2P, "hold").held();
    node.stop_daemon("KILL");
    node.root(
        "truncate -s 50 /run/gpu-mode/ledger.json; cp /run/gpu-mode/ledger.json /work/damaged",
    )
    .ok();
    node.start_daemon();
    job.go().completes();
    let next = cluster.submit("--gres=gpu:1", "echo ran; modes");
    let reason = node
        .drain_reason()
        .has("gpu-mode: ledger: ")
        .has("`gpu-mode audit --check`")
        .text;
    next.requeued().never_ran();
    node.resume();
    node.root("gpu-mode reconcile")
        .fails()
        .has("the ledger was corrupt");
    node.drain_reason().is(&reason);
    node.root("cmp /work/damaged /run/gpu-mode/ledger.json.corrupt-*")
        .ok();
    node.root("gpu-mode audit --failed")
        .ok()
        .has("the ledger is corrupt");
    node.root("gpu-mode doctor")
        .fails()
        .has("the ledger was corrupt");
    node.root("gpu-mode audit --check")
        .fails()
        .has("0,1: exclusive -> p2p");

    let remove = reason.rsplit('`').nth(1).unwrap();
    node.root(&format!("nvidia-smi -i 0,1 -c EXCLUSIVE_PROCESS; {remove}"))
        .ok();
    node.resume();
    next.start_again().completes().has("ran\nEEEE");
    cluster.wait_until_idle();
}

fn a_second_daemon_and_loose_permissions_are_refused(release: Release) {
    let cluster = Spec::new(release).config("").start();
    let node = cluster.n1();
    node.root("prologd")
        .fails()
        .has("another prologd is running");
    node.as_user("alice", "prologd")
        .fails()
        .has("must run as root");
    node.root("gpu-mode status").ok();
    node.stop_daemon("KILL");
    node.root("test -S /run/gpu-mode/control.sock && gpu-mode status")
        .fails()
        .has("prologd does not answer");

    for path in [
        "/etc/gpu-mode/prologd.toml",
        "/etc/gpu-mode",
        "/run/gpu-mode/jobs",
        "/run/gpu-mode",
    ] {
        node.root(&format!("chmod o+w {path}; prologd"))
            .fails()
            .has(&format!("{path} can be written by others"));
        node.root("gpu-mode doctor")
            .fails()
            .has(&format!("chmod go-w {path}"));
        if path.starts_with("/run") {
            cluster
                .submit(P2P, "echo ran")
                .is_sent_away("can be written by others");
        }
        node.root(&format!("chmod o-w {path}; chown alice {path}; prologd"))
            .fails()
            .has("is not owned by root");
        node.root(&format!("chown root {path}")).ok();
    }
    node.start_daemon();
    cluster.submit(P2P, "modes").completes().is("DDEE");
    cluster.assert_clean();
}

fn users_and_bad_clients_get_nothing_and_block_nobody(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    let job = cluster.submit(P2P, "hold").held();
    let control = "socat -t 9 - UNIX-CONNECT:/run/gpu-mode/control.sock";
    let restore = format!(
        r#"echo '{{"version":"{}","body":{{"restore":{{"job_id":1,"admin":"x"}}}}}}'"#,
        env!("CARGO_PKG_VERSION")
    );
    node.as_user("bob", &format!("{restore} | {control}"))
        .fails()
        .has("Permission denied");
    node.root("chmod 666 /run/gpu-mode/control.sock").ok();
    node.as_user("bob", control).ok().has("only root may");
    // The daemon hangs up on these without reading, which socat may take for an error.
    let status = control.replace("control", "status");
    for (socket, answer) in [(control, "only root may"), (&status, "gpus")] {
        node.as_user(
            "bob",
            &format!("{restore} | {} || true", socket.replace("-t 9", "-s -t 9")),
        )
        .ok()
        .has(answer);
    }
    for command in ["restore --all --force", "reconcile", "selftest"] {
        node.as_user("bob", &format!("gpu-mode {command}"))
            .fails()
            .has("only root");
    }
    node.as_user("bob", "SLURM_JOB_ID=1 SLURM_JOB_UID=1000 gpu-mode epilog")
        .ok()
        .has("not run as root");
    for locked in [
        "prologd.lock",
        "ledger.json",
        "jobs/1",
        "jobs/1.lock",
        "busy/Change-0",
    ] {
        node.as_user("bob", &format!("flock -n /run/gpu-mode/{locked} true"))
            .fails()
            .has("Permission denied");
    }
    assert_eq!(node.modes(), "DDEE");

    node.root("socat -u UNIX-CONNECT:/run/gpu-mode/control.sock -")
        .ok()
        .has("bad request: timed out");
    node.root(&format!(
        "head -c 17M /dev/zero | {} || true",
        control.replace("-t 9", "-s -t 9")
    ))
    .ok()
    .has("longer than");
    let of_other_version = restore.replace(env!("CARGO_PKG_VERSION"), "0.0.1");
    node.root(&format!("{of_other_version} | {control}"))
        .ok()
        .has("it is not from gpu-mode");
    assert_eq!(node.modes(), "DDEE");

    // While one user's look hangs in the driver, root's job goes on.
    node.hang_at("3.hang-read", || {
        drop(
            node.as_user("bob", "setsid gpu-mode status >/dev/null 2>&1 &")
                .ok(),
        )
    });
    job.go().completes();
    node.unswitch("3.hang-read");

    let before = node.sessions();
    node.switch("init-ms", "500");
    let flood = "for i in {1..400}; do socat -u UNIX-CONNECT:/run/gpu-mode/status.sock - & done \
                 >/work/flood 2>&1; wait";
    node.root("kill -STOP $(</run/prologd.started)").ok();
    std::thread::scope(|scope| {
        scope.spawn(|| node.as_user("bob", flood).ok());
        wait_until("the flood", || cluster.processes("-x socat").len() == 400);
        node.root("kill -CONT $(</run/prologd.started)").ok();
    });
    assert!(
        cluster
            .read("/work/flood")
            .contains("too many status requests")
    );
    assert!(node.sessions() - before < 40);
    node.as_user("alice", "gpu-mode status").ok();
    cluster.assert_clean();
}
