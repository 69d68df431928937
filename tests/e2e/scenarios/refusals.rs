//! A job that cannot have its mode does not run, and the right people are told.

use e2e::{Release, Spec};

scenarios![
    each_release: [
        not_supported_rolls_back_and_tells_the_user,
        an_ignored_set_rolls_back_and_drains_with_our_reason,
        a_drain_never_overwrites_another_reason,
        a_failed_restore_always_drains,
    ],
    one_release: [
        fail_job_turns_a_node_fault_into_a_refusal,
        an_absent_daemon_is_a_node_fault_for_a_job_and_not_for_a_step,
        a_broken_helper_drains_nothing,
        the_plugin_needs_its_own_helper_and_not_the_admins_command,
        notices_come_once_and_the_job_runs,
        each_driver_fault_has_its_own_message,
        a_driver_that_forgets_is_not_believed,
    ],
];

const P2P: &str = "--gres=gpu:3 --gpu-mode=p2p";

fn not_supported_rolls_back_and_tells_the_user(release: Release) {
    let cluster = Spec::new(release).start();
    cluster.n1().switch("1.set-error", "3");
    let job = cluster.submit(P2P, "echo ran");
    job.is_sent_away("gpu-mode: n1: GPU 1 (/dev/nvidia1")
        .has("NOT_SUPPORTED");
    assert_eq!(
        cluster.n1().sets(),
        ["set 0 0", "set 0 3", "set 2 0", "set 2 3"]
    );
    assert_eq!(
        cluster.n1().story(job.id),
        ["refuse refused 0:E>E 1:E>E 2:E>E"]
    );
    cluster.assert_clean();
}

fn an_ignored_set_rolls_back_and_drains_with_our_reason(release: Release) {
    let cluster = Spec::new(release).start();
    cluster.n1().switch("1.ignore-set", "");
    let job = cluster.submit(P2P, "echo ran");
    cluster
        .n1()
        .drain_reason()
        .has("gpu-mode: read_back: GPU 1 (/dev/nvidia1")
        .has("reads back as exclusive");
    job.requeued();
    assert!(job.field("admin_comment").contains("n1: GPU 1"));
    job.never_ran();
    cluster
        .n1()
        .drain_reason()
        .has("gpu-mode: read_back: GPU 1");
    assert_eq!(
        (cluster.n1().modes(), cluster.n1().story(job.id)),
        ("EEEE".into(), vec!["apply failed 0:E>E 1:E>E 2:E>E".into()])
    );

    cluster.n1().unswitch("1.ignore-set");
    cluster.n1().resume();
    job.start_again().completes_after_requeue().is("ran");
    cluster.assert_clean();
}

fn fail_job_turns_a_node_fault_into_a_refusal(release: Release) {
    let cluster = Spec::new(release)
        .plugin_args("on_node_fault=fail-job")
        .start();
    cluster.n1().switch("1.ignore-set", "");
    cluster
        .submit(P2P, "echo ran")
        .is_sent_away("reads back as exclusive");
    cluster.assert_clean();
}

fn a_drain_never_overwrites_another_reason(release: Release) {
    let cluster = Spec::new(release).start();
    let job = cluster.submit(P2P, "hold").held();
    cluster
        .root("scontrol update NodeName=n1 State=DRAIN Reason='fan swap'")
        .ok();
    cluster.n1().switch("1.ignore-set", "");
    job.go().end();
    assert_eq!(
        cluster.n1().story(job.id)[1],
        "restore failed 0:D>E 1:D>D 2:D>E"
    );
    cluster.n1().drain_reason().is("fan swap");
}

fn an_absent_daemon_is_a_node_fault_for_a_job_and_not_for_a_step(release: Release) {
    let cluster = Spec::new(release).without_daemon().start();
    let job = cluster.submit(
        "--gres=gpu:1",
        "srun --gpu-mode=p2p true || echo step failed",
    );
    job.completes()
        .has_once("prologd does not answer")
        .has("step failed");
    cluster.wait_until_idle();
    let job = cluster.submit(P2P, "echo ran");
    cluster
        .n1()
        .drain_reason()
        .has("gpu-mode: daemon: prologd does not answer");
    job.requeued().never_ran();
    cluster.wait_for_syslog(&format!(
        r#""event":"apply","result":"failed","cluster":"sim","node":"n1","job_id":{}"#,
        job.id
    ));
}

fn a_failed_restore_always_drains(release: Release) {
    let cluster = Spec::new(release)
        .plugin_args("on_node_fault=fail-job")
        .start();
    let node = cluster.n1();
    let job = cluster.submit(P2P, "hold").held();
    node.switch("1.lost", "15");
    job.go().end();
    node.drain_reason()
        .has("gpu-mode: restore_failed: cannot restore GPU 1")
        .has("is lost");
    node.root("gpu-mode audit --check")
        .fails()
        .has("1: exclusive -> p2p")
        .lacks("0,1");
    node.root("gpu-mode doctor")
        .fails()
        .has("could not be restored");
    node.unswitch("1.lost");
    assert_eq!(node.modes(), "EDEE");
    node.root("gpu-mode reconcile").ok();
    node.resume();
    cluster.assert_clean();
}

fn each_driver_fault_has_its_own_message(release: Release) {
    // This edits the library to stand for older drivers, which we do only to our own.
    let cluster = Spec::new(release)
        .driver(e2e::Driver::Own)
        .plugin_args("on_node_fault=fail-job")
        .start();
    for (code, message) in [
        ("9", "kernel driver is not loaded"),
        ("18", "differ in version"),
    ] {
        cluster.n1().switch("init-error", code);
        cluster.submit(P2P, "echo ran").is_sent_away(message);
        cluster.n1().root("gpu-mode status").ok().has(message);
    }
    cluster.n1().unswitch("init-error");

    // A function whose name is changed in the file is one that this driver lacks.
    let remove = |function: &str| {
        drop(
            cluster
                .root(&format!(
                    "sed -i 's/{function}/{}#/' /usr/lib/libnvidia-ml.so.1",
                    &function[..function.len() - 1]
                ))
                .ok(),
        )
    };
    cluster.n1().switch("0.process", "1");
    remove("ComputeRunningProcesses_v3");
    cluster
        .submit("--gres=gpu:1 --gpu-mode=exclusive", "true")
        .completes()
        .has("a process from outside this job");
    remove("ComputeRunningProcesses_v2");
    cluster
        .submit("--gres=gpu:1 --gpu-mode=exclusive", "true")
        .completes()
        .has("cannot list processes");
    remove("nvmlDeviceSetComputeMode");
    cluster
        .submit(P2P, "echo ran")
        .is_sent_away("driver is too old")
        .has("nvmlDeviceSetComputeMode");
    cluster.assert_clean();
    cluster.root("rm /usr/lib/libnvidia-ml.so.1").ok();
    cluster
        .submit(P2P, "echo ran")
        .is_sent_away("libnvidia-ml.so.1 cannot be loaded");
}

fn a_driver_that_forgets_is_not_believed(release: Release) {
    let cluster = Spec::new(release).config("baseline = 'exclusive'").start();
    cluster.n1().switch("0.no-persistence", "");
    cluster.n1().switch("0.forget", "");
    cluster.n1().modes();
    cluster
        .submit("--gres=gpu:1 --gpu-mode=exclusive", "echo ran")
        .is_sent_away("persistence mode is off");
    cluster
        .submit("--gres=gpu:1", "echo ran")
        .is_sent_away("persistence mode is off");
    // Going back to a baseline that the driver forgets is no reason to drain either.
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", "modes")
        .completes()
        .is("DEEE");
    cluster.wait_until_idle();
}

fn a_broken_helper_drains_nothing(release: Release) {
    let cluster = Spec::new(release)
        .plugin_args("helper=/usr/local/bin/broken")
        .file("/usr/local/bin/broken", "")
        .start();
    for (body, cause) in [
        ("kill -SEGV $$", "was killed"),
        ("exit 101", "exited with 101"),
    ] {
        cluster.write("/usr/local/bin/broken", &format!("#!/bin/sh\n{body}\n"));
        cluster.submit(P2P, "echo ran").is_sent_away(cause);
        cluster
            .submit("--gres=gpu:1", "echo ran")
            .completes()
            .is("ran");
    }
    cluster.assert_clean();
}

fn the_plugin_needs_its_own_helper_and_not_the_admins_command(release: Release) {
    let link_the_plugin = format!(
        "cd {}; mv gpu_mode.so gpu-mode-helper /opt; ln -s /opt/gpu_mode.so",
        e2e::plugin_dir()
    );
    let cluster = Spec::new(release).prepare(&link_the_plugin).start();
    cluster.root("mv /usr/bin/gpu-mode /work").ok();
    let job = cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "srun modes");
    job.completes().is("DEEE");
    cluster.root("mv /work/gpu-mode /usr/bin").ok();
    cluster.assert_clean();

    let helper = "/opt/gpu-mode-helper";
    cluster.root(&format!("rm {helper}")).ok();
    cluster
        .n1()
        .root("gpu-mode doctor")
        .fails()
        .has(&format!("{helper} is missing"));
    cluster.submit("", "srun echo ran").completes().is("ran");
    // Nothing is left that could tell the controller of a refusal.
    let job = cluster.submit(P2P, "echo ran");
    cluster.n1().drain_reason().has("Prolog error");
    job.requeued().never_ran();
}

fn notices_come_once_and_the_job_runs(release: Release) {
    let cluster = Spec::new(release).start();
    let run = |options: &str| {
        cluster
            .submit(&format!("-n2 {options}"), "srun true; srun true; echo ran")
            .completes()
    };
    cluster.n1().switch("2.no-peers", "");
    cluster.n1().switch("1.process", "1");
    run("--gres=gpu:2 --gpu-mode=p2p").is("ran");
    run(P2P)
        .has_once("n1: GPUs 0 and 2 (and 1 more pairs) have no peer path")
        .has("ran");
    run("--gres=gpu:1 --gpu-mode=exclusive").is("ran");
    run("--gres=gpu:2 --gpu-mode=exclusive")
        .has_once("n1: a process from outside this job is on GPU 1")
        .has("ran");
    assert_eq!(cluster.n1().sessions(), 8);
    cluster.assert_clean();
}
