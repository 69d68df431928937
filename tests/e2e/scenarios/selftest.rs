//! `gpu-mode selftest`, on the simulated driver only.

use e2e::{Release, Spec, wait_until};

scenarios![
    one_release: [
        it_proves_each_mode_on_an_idle_gpu,
        it_reports_a_driver_that_misbehaves,
        an_interrupt_or_a_job_takes_the_gpu_back,
    ],
];

fn it_proves_each_mode_on_an_idle_gpu(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    let job = cluster.submit("--gres=gpu:1", "hold").held();
    node.switch("1.process", "1");
    let report = node
        .root("gpu-mode selftest")
        .ok()
        .has("GPU 2 (/dev/nvidia2")
        .has("0.0-simulated");
    assert_eq!(
        report
            .has("first admitted, second refused (CUDA error 46)")
            .text
            .matches("passed")
            .count(),
        9
    );
    assert_eq!(
        node.sets(),
        [
            "set 2 0", "set 2 0", "set 2 2", "set 2 2", "set 2 3", "set 2 3"
        ]
    );
    let timed = node.root("gpu-mode selftest --json").ok().json()["checks"].clone();
    for (at, way) in [(6, "only this GPU"), (7, "all GPUs")] {
        let (check, seen) = (
            timed[at]["check"].as_str().unwrap(),
            timed[at]["seen"].as_str().unwrap(),
        );
        assert!(check.ends_with(way) && seen.ends_with(" ms"), "{timed}");
    }
    node.root("gpu-mode selftest --gpu 0")
        .fails()
        .has("'0' is not an idle");
    node.root("rm /usr/lib/libcuda.so.1; gpu-mode selftest --gpu /dev/nvidia3")
        .ok()
        .has("skipped  libcuda.so.1 is not installed");
    node.root("gpu-mode audit --gpu 3")
        .ok()
        .has("admin")
        .has("3: exclusive -> p2p");
    job.go().completes();
    cluster.assert_clean();
}

fn it_reports_a_driver_that_misbehaves(release: Release) {
    let cluster = Spec::new(release).start();
    for (switch, seen) in [
        ("0.ignore-set", "reads back as exclusive"),
        ("cuda-ignores-modes", "first admitted, second admitted"),
    ] {
        cluster.n1().switch(switch, "");
        let report = cluster.n1().root("gpu-mode selftest --json").fails().json();
        let failed = report["checks"]
            .as_array()
            .unwrap()
            .iter()
            .find(|check| check["passed"] == false)
            .unwrap();
        assert!(failed["seen"].as_str().unwrap().contains(seen), "{failed}");
        cluster.n1().unswitch(switch);
    }
    cluster.assert_clean();
}

fn an_interrupt_or_a_job_takes_the_gpu_back(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    let begin = || {
        node.switch("hang-cuda", "");
        node.root("rm -f /var/log/gpu-mode.out; start gpu-mode selftest")
            .ok();
        wait_until("the probe", || {
            !cluster.processes("-f 'cuda-prob[e]'").is_empty() && node.modes() == "DEEE"
        });
    };
    let ended = || {
        node.unswitch("hang-cuda");
        wait_until("the end", || {
            cluster.processes("-f 'cuda-prob[e]|selftes[t]'").is_empty()
        });
        wait_until("the restore", || node.modes() == "EEEE");
    };
    begin();
    node.root("stop gpu-mode KILL").ok();
    ended();

    begin();
    node.stop_daemon("KILL");
    node.start_daemon();
    ended();

    begin();
    let job = cluster.submit("--gres=gpu:1", "modes; hold; modes").held();
    ended();
    job.go().completes().is("EEEE\nEEEE");
    assert!(
        node.read("/var/log/gpu-mode.out")
            .contains("a job has been given GPU 0")
    );
    cluster.assert_clean();
}
