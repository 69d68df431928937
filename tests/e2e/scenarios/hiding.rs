//! A driver that cannot bear GPUs being hidden from NVML costs no job.

use e2e::{Release, Spec};

scenarios![
    one_release: [
        whatever_fails_only_with_gpus_hidden_the_job_gets_its_mode,
        a_restore_falls_back_too,
        a_gpu_that_fails_either_way_is_not_blamed_on_hiding,
        a_hanging_gpu_brings_hiding_back,
    ],
];

const P2P: &str = "--gres=gpu:1 --gpu-mode=p2p";
const TOLD: &str = "printenv SLURM_JOB_GPU_MODE";
const SAYS_SO: &str = "NVML now sees all GPUs for each job, because with some hidden";

fn whatever_fails_only_with_gpus_hidden_the_job_gets_its_mode(release: Release) {
    let spec = Spec::new(release).config("nvml_timeout_secs = 4");
    for spec in [spec.clone().confined(), spec] {
        let cluster = spec.start();
        let node = cluster.n1();
        // Without a cgroup, GPUs are hidden only once the daemon has seen them all.
        node.root("gpu-mode doctor --strict").ok();
        for (switch, value, cause) in [
            ("init-error", "9", "kernel driver is not loaded"),
            ("hang-init", "", "it hangs"),
            ("0.open-error", "5", "is lost"),
            ("0.read-error", "4", "denies prologd access"),
            ("0.set-error", "3", "NOT_SUPPORTED"),
            ("0.hang-set", "", "hangs"),
            ("0.ignore-set", "", "did not take p2p mode"),
        ] {
            let switch = format!("hidden.{switch}");
            node.switch(&switch, value);
            let job = cluster.submit(P2P, TOLD);
            job.completes().is("p2p");
            cluster.assert_clean();
            assert_eq!(node.story(job.id), ["apply ok 0:E>D", "restore ok 0:D>E"]);
            node.root("gpu-mode doctor --strict")
                .fails()
                .has(SAYS_SO)
                .has(cause);

            node.unswitch(&switch);
            node.root("gpu-mode selftest; gpu-mode doctor --strict")
                .ok();
        }
    }
}

fn a_restore_falls_back_too(release: Release) {
    let cluster = Spec::new(release).confined().start();
    let node = cluster.n1();
    let job = cluster.submit(P2P, "hold").held();
    node.switch("hidden.init-error", "9");
    job.go().completes();
    cluster.assert_clean();

    // What has failed once is not tried for each job, and a selftest does not cover it up.
    let before = node.sessions();
    cluster.submit(P2P, TOLD).completes().is("p2p");
    assert_eq!(node.sessions() - before, 2);
    node.root("gpu-mode selftest")
        .fails()
        .has("only this GPU  FAILED");
    node.root("gpu-mode doctor").ok().has(SAYS_SO);
    node.reconfigure("nvml_sees = 'all'");
    node.root("gpu-mode doctor")
        .ok()
        .has("driver")
        .lacks(SAYS_SO);
}

fn a_gpu_that_fails_either_way_is_not_blamed_on_hiding(release: Release) {
    let cluster = Spec::new(release).confined().start();
    let node = cluster.n1();
    node.switch("0.set-error", "3");
    cluster
        .submit(P2P, "echo ran")
        .is_sent_away("NOT_SUPPORTED");
    node.root("gpu-mode doctor")
        .ok()
        .has("driver")
        .lacks(SAYS_SO);
    cluster.assert_clean();
}

fn a_hanging_gpu_brings_hiding_back(release: Release) {
    let spec = Spec::new(release).config("nvml_timeout_secs = 4");
    let cluster = spec.confined().start();
    let node = cluster.n1();
    node.switch("hidden.init-error", "9");
    cluster.submit(P2P, TOLD).completes().is("p2p");
    node.root("gpu-mode doctor").ok().has(SAYS_SO);

    node.unswitch("hidden.init-error");
    node.switch("3.hang-open", "");
    cluster.submit(P2P, TOLD).completes().is("p2p");
    node.unswitch("3.hang-open");
    node.root("gpu-mode doctor --strict").ok();
    cluster.assert_clean();
}
