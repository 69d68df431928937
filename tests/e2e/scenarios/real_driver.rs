//! What follows from how NVIDIA's real library treats the GPUs that a job does not have, and those
//! that fail.

use e2e::{Cluster, Node, Release, Spec, wait_until};

scenarios![
    each_release: [
        a_job_attaches_only_its_own_gpu,
    ],
    one_release: [
        without_a_cgroup_only_earlier_gpus_are_attached_too,
        all_gpus_are_seen_if_the_site_says_so_or_none_can_be_hidden,
        another_gpu_that_hangs_on_open_holds_up_no_job,
        a_hanging_gpu_that_was_never_seen_is_not_counted_past,
        a_gpu_that_hangs_on_open_is_named_and_its_sibling_restored,
        a_hook_does_not_wait_for_nvml_to_shut_down,
        a_gpu_that_has_vanished_is_named_and_selftest_takes_another,
        a_gpu_that_drops_out_is_lost_with_a_cgroup,
        a_gpu_that_drops_out_is_lost_without_a_cgroup,
        a_passing_time_out_is_tried_again_but_not_for_ever,
        a_gpu_that_refuses_a_read_affects_only_its_jobs,
        whether_the_mode_survives_is_learned_once,
    ],
];

const P2P: &str = "--gres=gpu:1 --gpu-mode=p2p";
const SHUFFLED: [u32; 4] = [2, 3, 0, 1];
const EIO: &str = "5";
/// Reads no GPU, so that the job itself does not meet the one that fails.
const TOLD: &str = "printenv SLURM_JOB_GPU_MODE";

/// The minor numbers that the daemon attaches for one job, in the order of time.
fn attaches(cluster: &Cluster, options: &str) -> String {
    let node = cluster.n1();
    let before = node.driver_events("attach").len();
    cluster.submit(options, TOLD).completes().is("p2p");
    node.driver_events("attach")[before..]
        .iter()
        .map(|(_, event)| event.replace("attach ", ""))
        .collect()
}

fn a_job_attaches_only_its_own_gpu(release: Release) {
    let cluster = Spec::new(release).minors(SHUFFLED).confined().start();
    cluster.submit("--gres=gpu:1", "hold").held();
    assert_eq!(attaches(&cluster, P2P), "11");
    assert_eq!(cluster.n1().sets(), ["set 1 0", "set 1 3"]);
    cluster
        .n1()
        .root("grep -c /dev/nvidia /proc/$(</run/prologd.started)/mountinfo")
        .exits(1)
        .is("0");
}

fn without_a_cgroup_only_earlier_gpus_are_attached_too(release: Release) {
    let cluster = Spec::new(release).minors(SHUFFLED).start();
    assert_eq!(attaches(&cluster, P2P), "23012");
    assert_eq!(attaches(&cluster, P2P), "22");
    cluster.submit("--gres=gpu:1", "hold").held();
    assert_eq!(attaches(&cluster, P2P), "233");
}

fn all_gpus_are_seen_if_the_site_says_so_or_none_can_be_hidden(release: Release) {
    let cluster = Spec::new(release)
        .confined()
        .config("nvml_sees = 'all'")
        .start();
    assert_eq!(attaches(&cluster, P2P), "01230123");
    cluster.n1().reconfigure("nvml_sees = 'own'");
    assert_eq!(attaches(&cluster, P2P), "00");

    // A daemon whose /dev is a plain folder cannot keep its mounts to itself.
    cluster.n1().stop_daemon("TERM");
    let plain_dev =
        "cp -a /dev/{null,nvidia*} /work/dev; umount -l /dev; mv /work/dev/* /dev; exec prologd";
    cluster.write(
        "/work/prologd",
        &format!("#!/bin/sh\nexec unshare --mount bash -c '{plain_dev}'\n"),
    );
    cluster
        .n1()
        .root("mkdir /work/dev; chmod +x /work/prologd; start /work/prologd")
        .ok();
    wait_until("prologd", || {
        cluster.n1().root("gpu-mode status").succeeded()
    });
    assert_eq!(attaches(&cluster, P2P), "01230123");
    cluster
        .n1()
        .root("gpu-mode selftest")
        .fails()
        .has("NVML cannot be kept to one GPU");
    cluster.n1().reconfigure("nvml_sees = 'all'");
    cluster
        .n1()
        .root("gpu-mode selftest")
        .ok()
        .has("not in use here");
    cluster.assert_clean();
}

/// Checks that `status` has this to say of one GPU, and a mode for each of the others.
#[track_caller]
fn status_names(node: Node<'_>, minor: u32, fault: &str) {
    node.root("gpu-mode status")
        .ok()
        .has(&format!("GPU {minor} (/dev/nvidia{minor}) {fault}"));
    let status = node.root("gpu-mode status --json").ok().json();
    let gpus = status["gpus"].as_array().unwrap();
    assert_eq!(gpus.len(), 4, "{status}");
    assert!(
        gpus.iter()
            .all(|gpu| gpu["mode"].is_null() == (gpu["minor"] == minor)),
        "{status}"
    );
}

fn another_gpu_that_hangs_on_open_holds_up_no_job(release: Release) {
    let spec = Spec::new(release).config("nvml_timeout_secs = 4");
    for spec in [spec.clone().confined(), spec] {
        let cluster = spec.start();
        let node = cluster.n1();
        let running = cluster.submit(P2P, "hold").held();
        node.switch("3.hang-open", "");
        cluster.submit(P2P, TOLD).completes().is("p2p");
        running.go().completes();
        status_names(node, 3, "hangs");
        assert_eq!(node.sets(), ["set 0 0", "set 0 3", "set 1 0", "set 1 3"]);
        node.unswitch("3.hang-open");
        cluster.assert_clean();
    }
}

fn a_hanging_gpu_that_was_never_seen_is_not_counted_past(release: Release) {
    // CUDA's first GPU is the one that hangs, although the first that answers has the job's device
    // file.
    let spec = Spec::new(release).config("nvml_timeout_secs = 4");
    let cluster = spec.minors([1, 0, 2, 3]).start();
    cluster.n1().switch("1.hang-open", "");
    let job = cluster.submit(P2P, "echo ran");
    cluster
        .n1()
        .drain_reason()
        .has("gpu-mode: gpu_hung: GPU 1 (/dev/nvidia1)");
    job.requeued().never_ran();
    assert_eq!(cluster.n1().sets(), [""; 0]);
}

fn a_hook_does_not_wait_for_nvml_to_shut_down(release: Release) {
    let cluster = Spec::new(release).confined().start();
    cluster.n1().switch("hang-shutdown", "");
    let hooks = "export SLURM_JOB_ID=9 SLURM_JOB_UID=0 SLURMD_NODENAME=n1 SLURM_JOB_GPUS=0 SPANK_GPU_MODE=p2p
        gpu-mode prolog; pgrep -cx prologd-nvml; gpu-mode epilog; pgrep -x prologd-nvml >/dev/null; echo open";
    cluster.n1().root(hooks).ok().is("1\nopen");
    assert_eq!(cluster.n1().sets(), ["set 0 0", "set 0 3"]);
}

fn a_gpu_that_has_vanished_is_named_and_selftest_takes_another(release: Release) {
    let cluster = Spec::new(release).confined().start();
    let node = cluster.n1();
    node.switch("0.open-error", EIO);
    node.root("gpu-mode selftest --gpu 2").ok();
    node.unswitch("0.open-error");
    node.root("gpu-mode status; sed -i 2d /run/nvml-sim/gpus")
        .ok();
    status_names(node, 1, "is gone");
}

fn a_gpu_that_hangs_on_open_is_named_and_its_sibling_restored(release: Release) {
    let cluster = Spec::new(release)
        .confined()
        .config("nvml_timeout_secs = 4")
        .start();
    let node = cluster.n1();
    let job = cluster.submit("--gres=gpu:2 --gpu-mode=p2p", "hold").held();
    node.switch("0.hang-open", "");
    job.go().end();
    node.drain_reason().has("cannot restore GPU 0").has("hangs");
    assert_eq!(node.story(job.id)[1], "restore failed 0:U>U 1:D>E");
}

fn a_gpu_that_drops_out_is_lost_with_a_cgroup(release: Release) {
    let cluster = Spec::new(release).minors(SHUFFLED).confined().start();
    let node = cluster.n1();
    node.switch("1.open-error", EIO);
    let healthy = cluster.submit(P2P, &format!("{TOLD}; hold")).held();
    status_names(node, 1, "is lost");
    let unlucky = cluster.submit(P2P, "echo ran");
    node.drain_reason()
        .has("gpu-mode: gpu_lost: GPU 1 (/dev/nvidia1) is lost");
    assert_eq!(node.records_of(unlucky.id)[0]["cause"], "gpu_lost");
    healthy.go().completes().is("p2p");
    assert_eq!(node.sets(), ["set 0 0", "set 0 3"]);
}

fn a_gpu_that_drops_out_is_lost_without_a_cgroup(release: Release) {
    for (minors, lost) in [([0, 1, 2, 3], 1), (SHUFFLED, 3)] {
        let cluster = Spec::new(release).minors(minors).start();
        let node = cluster.n1();
        // The daemon sees the node whole, and so knows which GPUs come before the one that is lost.
        node.root("gpu-mode status").ok();
        node.switch(&format!("{lost}.open-error"), EIO);
        let first = cluster.submit(P2P, &format!("{TOLD}; hold")).held();
        let on_the_lost_gpu = cluster.submit("--gres=gpu:1", "hold").held();
        // CUDA would now give this job the GPU after its own.
        let unlucky = cluster.submit(P2P, "echo ran");
        node.drain_reason().has(&format!(
            "gpu-mode: gpu_lost: GPU {lost} (/dev/nvidia{lost}) is lost"
        ));
        assert_eq!(node.records_of(unlucky.id)[0]["cause"], "gpu_lost");
        on_the_lost_gpu.go().completes();
        first.go().completes().is("p2p");
        assert_eq!(
            node.sets(),
            [
                format!("set {} 0", minors[0]),
                format!("set {} 3", minors[0])
            ]
        );
    }
}

fn a_passing_time_out_is_tried_again_but_not_for_ever(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    node.switch("0.set-timeouts", "1");
    let job = cluster.submit(P2P, "modes; hold").held();
    node.switch("0.set-timeouts", "2");
    job.go().completes().is("DEEE");
    cluster.assert_clean();

    node.switch("0.set-timeouts", "100");
    cluster.submit(P2P, "echo ran");
    node.drain_reason().has("GPU 0").has("is lost");
    // Three tries with the other GPUs hidden, and three with all in sight.
    assert_eq!(node.read("/run/nvml-sim/0.set-timeouts").trim(), "94");
}

fn a_gpu_that_refuses_a_read_affects_only_its_jobs(release: Release) {
    for (spec, code, cause) in [
        (Spec::new(release), "3", "does not support"),
        (Spec::new(release), "4", "denies prologd access"),
        (Spec::new(release).confined(), "3", "does not support"),
    ] {
        let cluster = spec.start();
        cluster.n1().switch("1.read-error", code);
        let first = cluster.submit(P2P, &format!("{TOLD}; hold")).held();
        cluster
            .submit(P2P, "echo ran")
            .is_sent_away(cause)
            .has("GPU 1");
        let second = cluster.submit("--gres=gpu:1", "hold").held();
        cluster.submit(P2P, TOLD).completes().is("p2p");
        cluster
            .n1()
            .root("gpu-mode status")
            .ok()
            .has_once(cause)
            .has("job 1, alice");
        first.go().completes().is("p2p");
        second.go().completes();
        cluster.n1().unswitch("1.read-error");
        cluster.assert_clean();
    }
}

fn whether_the_mode_survives_is_learned_once(release: Release) {
    let cluster = Spec::new(release).confined().start();
    let node = cluster.n1();
    node.switch("0.no-persistence", "");
    let sessions = || {
        let before = node.sessions();
        cluster.submit(P2P, TOLD).completes().is("p2p");
        node.sessions() - before
    };
    assert_eq!([sessions(), sessions()], [3, 2]);
    node.stop_daemon("TERM");
    node.start_daemon();
    assert_eq!(sessions(), 2);
    node.write("/run/gpu-mode/keeps-modes", "the driver before an upgrade");
    assert_eq!([sessions(), sessions()], [3, 2]);

    // A GPU that is found to have lost its mode puts an end to the trust.
    let job = cluster
        .submit("--gres=gpu:1 --gpu-mode=exclusive", "hold")
        .held();
    node.switch("0.forget", "");
    node.modes();
    job.go().end();
    cluster
        .submit("--gres=gpu:1 --gpu-mode=exclusive", "echo ran")
        .is_sent_away("persistence mode is off");
}
