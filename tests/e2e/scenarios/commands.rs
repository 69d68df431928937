//! `status`, `restore`, `reconcile`, the metrics and the user guide's scripts.

use e2e::{Release, Spec, documented, uuid, wait_until};

use crate::crashes::without_epilog;

scenarios![
    each_release: [
        a_requeued_array_element_keeps_its_gpus_while_it_saves_its_state,
        reconcile_reclaims_mends_and_levels,
    ],
    one_release: [
        on_a_login_node_the_commands_say_where_to_go,
        restore_needs_force_while_the_job_runs,
        reconcile_reclaims_nothing_without_the_controller,
        status_marks_your_gpus_and_hides_the_jobs_of_others,
        promtool_accepts_the_metrics,
        the_user_guides_scripts_run,
    ],
];

const P2P: &str = "--gres=gpu:1 --gpu-mode=p2p";

fn status_marks_your_gpus_and_hides_the_jobs_of_others(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    cluster.submit(P2P, "hold").held();
    cluster.submit_as("bob", P2P, "hold").held();
    cluster.submit("--gres=gpu:1", "hold").held();
    let table = [
        "INDEX  DEVICE        MODE       OWNER                 RETURNS TO  MODEL          UUID"
            .to_owned(),
        format!(
            "0      /dev/nvidia0  p2p        job 1, alice (yours)  exclusive   Simulated GPU  {}",
            uuid("n1", 0)
        ),
        format!(
            "1      /dev/nvidia1  -          in use                -           Simulated GPU  {}",
            uuid("n1", 1)
        ),
        format!(
            "2      /dev/nvidia2  exclusive  job 3, alice (yours)  -           Simulated GPU  {}",
            uuid("n1", 2)
        ),
        format!(
            "3      /dev/nvidia3  exclusive  -                     -           Simulated GPU  {}",
            uuid("n1", 3)
        ),
    ];
    cluster
        .user("ssh n1 gpu-mode status")
        .ok()
        .is(&table.join("\n"));
    let other = &node
        .as_user("alice", "gpu-mode status --json")
        .ok()
        .has("alice")
        .lacks("bob")
        .json()["gpus"][1];
    assert!(
        other["in_use"] == true
            && other["job_id"].is_null()
            && other["mode"].is_null()
            && other["returns_to"].is_null()
    );
    node.root("gpu-mode status").ok().has("job 2, bob");
    node.as_user("alice", "socat -,ignoreeof EXEC:'gpu-mode status',pty")
        .ok()
        .has("\x1b[32m0 ");
    node.root("nvidia-smi -i 3 -c PROHIBITED >/dev/null; gpu-mode status")
        .ok()
        .has("/dev/nvidia3  prohibited");
}

fn restore_needs_force_while_the_job_runs(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    let [running, dead] =
        ["hold; srun echo ran", "hold"].map(|script| cluster.submit(P2P, script).held());
    without_epilog(&cluster, || drop(dead.go().completes()));
    node.root("gpu-mode restore --job 1")
        .fails()
        .has("add --force");
    node.root("gpu-mode restore --job 77")
        .ok()
        .is("nothing was restored");
    assert_eq!(node.modes(), "DDEE");
    node.root("gpu-mode restore --all")
        .fails()
        .has("job 1 is still running")
        .has("1: p2p -> exclusive; by ");
    assert_eq!(node.modes(), "DEEE");
    let record = node
        .root(
            "echo 1001 >/proc/self/loginuid; SUDO_USER=bob gpu-mode restore --job 1 --force \
             --json | tail -n 1",
        )
        .ok();
    let record: serde_json::Value =
        serde_json::from_str(record.text.lines().last().unwrap()).unwrap();
    assert!(
        record["source"] == "admin" && record["admin"] == "bob" && record["job_id"] == 1,
        "{record}"
    );
    running.go().is_refused("were put back, by an admin");
    cluster.assert_clean();
}

fn reconcile_reclaims_mends_and_levels(release: Release) {
    let cluster = Spec::new(release)
        .minors(0..6)
        .gres("gpu:5", "Name=gpu File=/dev/nvidia[0-4]")
        .start();
    let node = cluster.n1();
    let [drifting, dead, plain] =
        [P2P, P2P, "--gres=gpu:1"].map(|options| cluster.submit(options, "hold").held());
    cluster
        .user("salloc --no-shell --gres=gpu:1 --gpu-mode=p2p")
        .ok();
    wait_until("salloc's prolog", || node.modes() == "DDEDEE");
    without_epilog(&cluster, || drop(dead.go().completes()));
    node.root("nvidia-smi -i 0 -c EXCLUSIVE_PROCESS; SUDO_USER=bob gpu-mode reconcile")
        .ok();
    assert_eq!(node.modes(), "DEEDEE");
    assert_eq!(
        [drifting, dead].map(|job| node.story(job.id).remove(1)),
        ["drift ok 0:E>D", "reclaim ok 1:D>E"]
    );
    assert!(node.records_of(dead.id)[1]["admin"].is_string());
    node.root("ls /run/gpu-mode/jobs | xargs").ok().is("1 3 4");

    // Not the GPU of a job that is not in the ledger, nor the one that Slurm does not manage.
    node.reconfigure("baseline = 'p2p'");
    node.root("gpu-mode reconcile")
        .ok()
        .has("1,4: exclusive -> p2p");
    assert_eq!(node.modes(), "DDEDDE");
    node.root("gpu-mode reconcile").ok().is("nothing to do");
    node.root("gpu-mode audit --check")
        .ok()
        .has("still holds")
        .lacks("1,4");
    plain.go().completes();
}

fn reconcile_reclaims_nothing_without_the_controller(release: Release) {
    let cluster = Spec::new(release).set("MessageTimeout", "2").start();
    let dead = cluster.submit(P2P, "hold").held();
    without_epilog(&cluster, || drop(dead.go().completes()));
    cluster.n1().reconfigure("baseline = 'p2p'");
    cluster.root("stop slurmctld").ok();
    cluster
        .n1()
        .root("gpu-mode reconcile")
        .fails()
        .has("the controller cannot be asked");
    cluster
        .n1()
        .root("gpu-mode restore --job 1")
        .fails()
        .has("may still be running");
    // The node knows by itself that its other GPUs are idle.
    assert_eq!(cluster.n1().modes(), "DDDD");
    assert_eq!(cluster.n1().jobs_in_ledger(), [dead.id]);
}

fn promtool_accepts_the_metrics(release: Release) {
    let cluster = Spec::new(release)
        .plugin_args("on_node_fault=fail-job")
        .config("metrics_path = '/work/%n.prom'")
        .start();
    cluster.submit(P2P, "true").completes();
    cluster
        .submit("--gres=gpu:1 --gpu-mode=prohibited", "echo ran")
        .is_refused("does not allow");
    cluster.submit(P2P, "hold").held();
    cluster.n1().switch("1.ignore-set", "");
    cluster.submit(P2P, "echo ran").is_sent_away("reads back");
    cluster.wait_for_text(
        "/work/n1.prom",
        r#"gpu_mode_faults_total{cause="read_back"} 1"#,
    );
    cluster
        .user("promtool check metrics <n1.prom && cat n1.prom")
        .ok()
        .has(&format!(
            r#"gpu_mode_compute_mode{{uuid="{}",minor="0",mode="p2p"}} 1"#,
            uuid("n1", 0)
        ))
        .has("gpu_mode_applies_total 2")
        .has("gpu_mode_restores_total 1")
        .has(r#"gpu_mode_refusals_total{cause="policy"} 1"#)
        .has(r#"gpu_mode_duration_seconds_count{event="restore"} 1"#);
}

/// AMBER, nccl-tests and MATLAB are stood in for by a program that opens all the job's GPUs in
/// every rank.
fn the_user_guides_scripts_run(release: Release) {
    let programs = "for name in pmemd.cuda.MPI all_reduce_perf my_app; do ln -s open-gpus \
                    /usr/local/bin/$name; done";
    let cluster = Spec::new(release)
        .two_nodes()
        .ready_for_open_mpi()
        .prepare(programs)
        .start();
    let guide = |heading| documented("docs/user-guide.md", heading);
    for (heading, ranks) in [
        ("Multi-GPU AMBER", 2),
        ("NCCL over two nodes with mpirun", 8),
    ] {
        assert_eq!(
            cluster
                .submit("", &guide(heading))
                .completes()
                .text
                .matches("opened")
                .count(),
            ranks
        );
        let without = cluster.submit("", &guide(heading).replace("#SBATCH --gpu-mode=p2p\n", ""));
        without.stop_at_error("all CUDA-capable devices are busy or unavailable");
    }
    let matlab = guide("MATLAB");
    let arguments = matlab
        .lines()
        .find(|line| line.contains("AdditionalSubmitArgs"))
        .unwrap()
        .split('\'')
        .nth(1)
        .unwrap();
    let workers = "/usr/bin/srun --export=ALL /usr/local/bin/open-gpus";
    assert_eq!(
        cluster
            .submit(&format!("--export=NONE -n4 {arguments}"), workers)
            .completes()
            .text
            .matches("opened")
            .count(),
        4
    );
    cluster.write("/work/session", &guide("An interactive session with ssh"));
    cluster
        .user("tail -n +2 session | SHELL=/bin/bash bash -c \"$(head -n 1 session)\"")
        .ok()
        .has("p2p  ")
        .has("(yours)");
    cluster.assert_clean();
}

fn a_requeued_array_element_keeps_its_gpus_while_it_saves_its_state(release: Release) {
    let cluster = Spec::new(release).set("KillWait", "600").start();
    // Slurm may signal the script's children first, so it must not end when they do.
    let script =
        "trap 'trap \"\" TERM; touch saving; until [ -e saved ]; do sleep 0.1; done; exit' TERM
        hold & while true; do sleep 0.1; done";
    let array = cluster.submit("--array=1-9 --gres=gpu:4 --gpu-mode=p2p", script);
    cluster.job(array.id + 1).held();
    cluster
        .root(&format!("scontrol requeue {}_1", array.id))
        .ok();
    cluster.wait_for_text("/work/saving", "");
    // squeue now shows only the pending rest of the array.
    cluster
        .root("squeue -h -t all -o '%A %T'")
        .ok()
        .is(&format!("{} PENDING", array.id));
    let node = cluster.n1();
    node.reconfigure("baseline = 'exclusive'");
    node.root("gpu-mode reconcile").ok().is("nothing to do");
    node.root("gpu-mode restore --all")
        .fails()
        .has("is still running");
    node.root("gpu-mode doctor --quiet --strict").ok().is("");
    assert_eq!(node.modes(), "DDDD");
    array.cancel();
    cluster.write("/work/saved", "");
    cluster.assert_clean();
}

fn on_a_login_node_the_commands_say_where_to_go(release: Release) {
    // A configless login node runs slurmd, to have Slurm's files at hand.
    let without_gpus = "sed -i '/^NodeName=n2/s/ Gres=.*//' /etc/slurm/slurm.conf";
    let cluster = Spec::new(release)
        .two_nodes()
        .gres("gpu:4", "NodeName=n1 Name=gpu File=/dev/nvidia[0-3]")
        .prepare(without_gpus)
        .start();
    let login = cluster.node("n2");
    login.stop_daemon("TERM");
    for command in ["status", "explain"] {
        let command = format!("gpu-mode {command}");
        for said in [cluster.user(&command), login.as_user("alice", &command)] {
            said.fails()
                .has("this is not a GPU node")
                .lacks("systemctl");
        }
        cluster.n1().as_user("alice", &command).ok();
    }
    cluster
        .user("gpu-mode job-submit >/dev/null")
        .ok()
        .has("warning: this is not a GPU node");
    cluster
        .n1()
        .root("chmod 755 /var/log/gpu-mode; as-user alice gpu-mode audit")
        .fails()
        .has("Permission denied")
        .lacks("no record matches");
}
