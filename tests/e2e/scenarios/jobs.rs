//! A job gets its mode for its whole life, however it is started and however it ends.

use e2e::{Release, Spec, uuid, wait_until};
use serde_json::json;

scenarios![
    each_release: [
        p2p_changes_exactly_the_jobs_gpus_and_puts_them_back,
        steps_share_one_set_and_one_restore,
        a_slow_node_is_set_before_the_script_starts,
        salloc_has_its_mode_with_no_step,
        srun_works_alone_on_a_terminal_and_with_no_environment,
        each_array_element_gets_its_own_gpu,
        each_component_of_a_heterogeneous_job_has_its_own_mode,
        every_kind_of_end_restores,
        a_requeue_onto_the_same_node_starts_afresh,
        jobs_that_name_no_mode_depend_on_nothing,
    ],
    one_release: [
        a_job_costs_two_sessions_and_attaches_only_its_own_gpus,
        exclusive_returns_each_gpu_to_its_own_mode,
        an_idle_node_holds_no_nvml_handle,
    ],
];

fn p2p_changes_exactly_the_jobs_gpus_and_puts_them_back(release: Release) {
    let cluster = Spec::new(release).two_nodes().start();
    let node = cluster.n1();
    let neighbour = cluster
        .submit_as("bob", "-w n1 --gres=gpu:1", "hold; modes")
        .held();
    let job = cluster.submit(
        "-w n1 -A chem --gres=gpu:2 --gpu-mode=p2p",
        "modes; echo $SLURM_JOB_GPU_MODE; hold; modes",
    );
    job.held();
    assert_eq!(
        (node.modes(), cluster.node("n2").modes()),
        ("EDDE".into(), "EEEE".into())
    );
    job.go().completes().is("EDDE\np2p\nEDDE");
    neighbour.go().completes().is("EEEE");
    cluster.assert_clean();

    assert_eq!(
        node.story(job.id),
        ["apply ok 1:E>D 2:E>D", "restore ok 1:D>E 2:D>E"]
    );
    let mut record = node.records_of(job.id).remove(0);
    let fields = record.as_object_mut().unwrap();
    assert_eq!(
        fields.remove("time").unwrap().as_str().unwrap().len(),
        "2026-12-25T10:04:31.207Z".len()
    );
    assert_eq!(
        fields.remove("boot").unwrap()["id"],
        node.records()[0]["boot"]["id"]
    );
    assert!(fields.remove("duration_ms").unwrap().is_u64());
    let gpu = |at: usize| {
        json!({"uuid": uuid("n1", at), "minor": at, "pci": format!("00000000:1{at}:00.0"),
               "before": "exclusive_process", "after": "default"})
    };
    let expected = json!({"v": 1, "event": "apply", "result": "ok", "cluster": "sim", "node": "n1", "job_id": job.id,
        "uid": 1000, "user": "alice", "account": "chem", "partition": "gpu", "mode": "p2p", "source": "option",
        "gpus": [gpu(1), gpu(2)]});
    assert_eq!(record, expected);
    cluster.wait_for_syslog(
        node.read("/var/log/gpu-mode/audit.jsonl")
            .lines()
            .last()
            .unwrap(),
    );
}

fn exclusive_returns_each_gpu_to_its_own_mode(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    node.root(
        "nvidia-smi -i 0 -c DEFAULT && nvidia-smi -i 2 -c PROHIBITED && nvidia-smi -i 3 -c DEFAULT",
    )
    .ok();
    let job = cluster.submit("--gres=gpu:3 --gpu-mode=exclusive", "modes");
    job.completes().is("EEED");
    assert_eq!(node.modes(), "DEPD");
    assert_eq!(
        node.story(job.id),
        ["apply ok 0:D>E 1:E>E 2:P>E", "restore ok 0:E>D 1:E>E 2:E>P"]
    );
}

fn steps_share_one_set_and_one_restore(release: Release) {
    let cluster = Spec::new(release).start();
    let script = "srun -n1 modes; modes; srun -n2 modes
        srun --overlap -n1 bash -c 'hold; modes' &
        srun --overlap -n1 --gpu-mode=shared modes; touch go-$SLURM_JOB_ID; wait; modes";
    cluster
        .submit("-n2 --gres=gpu:2 --gpu-mode=p2p", script)
        .completes()
        .is(&["DDEE"; 7].join("\n"));
    assert_eq!(
        cluster.n1().sets(),
        ["set 0 0", "set 0 3", "set 1 0", "set 1 3"]
    );
    assert_eq!(cluster.n1().sessions(), 2);
    cluster.assert_clean();
}

fn a_slow_node_is_set_before_the_script_starts(release: Release) {
    let cluster = Spec::new(release).two_nodes().start();
    let neighbour = cluster.submit("-w n1 --gres=gpu:2", "hold").held();
    let slow = cluster.node("n2");
    slow.switch("0.hang-set", "");
    let job = cluster.submit("-N2 --gres=gpu:2 --gpu-mode=p2p", "ssh n2 modes; modes");
    wait_until("n1 to be set", || cluster.n1().modes() == "EEDD");
    std::thread::sleep(std::time::Duration::from_secs(2));
    job.has_not_begun();
    slow.unswitch("0.hang-set");
    job.completes().is("DDEE\nEEDD");
    neighbour.go().completes();
    cluster.assert_clean();
}

fn salloc_has_its_mode_with_no_step(release: Release) {
    let cluster = Spec::new(release).start();
    cluster
        .user("salloc --gres=gpu:1 --gpu-mode=p2p ssh n1 modes")
        .ok()
        .is("DEEE");
    cluster.assert_clean();
}

fn srun_works_alone_on_a_terminal_and_with_no_environment(release: Release) {
    let cluster = Spec::new(release).start();
    let show = "/bin/sh -c 'echo $SLURM_JOB_GPU_MODE $(PATH=/usr/local/bin:/bin modes)'";
    cluster
        .user(&format!("srun --gres=gpu:4 --gpu-mode=p2p {show}"))
        .ok()
        .is("p2p DDDD");
    cluster
        .user(&format!(
            "srun --gres=gpu:4 --gpu-mode=p2p --export=NONE {show}"
        ))
        .ok()
        .is("p2p DDDD");
    cluster
        .user(
            "socat -,ignoreeof EXEC:'srun --pty --gres=gpu\\:4 --gpu-mode=p2p \
             modes',pty,setsid,ctty,stderr",
        )
        .ok()
        .has("DDDD");
    cluster
        .submit("--gres=gpu:4 --gpu-mode=p2p --export=NONE", show)
        .completes()
        .is("p2p DDDD");
    cluster.assert_clean();
}

fn each_array_element_gets_its_own_gpu(release: Release) {
    let cluster = Spec::new(release).start();
    let array = cluster.submit(
        "--array=1-3 --gres=gpu:1 --gpu-mode=p2p",
        "modes -i $CUDA_VISIBLE_DEVICES; hold",
    );
    let elements = [0, 1, 2].map(|offset| cluster.job(array.id + offset).held());
    assert_eq!(cluster.n1().modes(), "DDDE");
    elements[0].go().completes().is("D");
    assert_eq!(cluster.n1().modes().matches('D').count(), 2);
    elements[1..]
        .iter()
        .for_each(|element| drop(element.go().completes().is("D")));
    cluster.assert_clean();
}

fn each_component_of_a_heterogeneous_job_has_its_own_mode(release: Release) {
    let cluster = Spec::new(release).two_nodes().start();
    cluster.node("n2").root("nvidia-smi -i 0 -c DEFAULT").ok();
    let show = "sh -c 'echo $SLURMD_NODENAME ${SLURM_JOB_GPU_MODE-none} $(modes)'";
    let (first, second) = ("-w n1 --gres=gpu:2 --gpu-mode=p2p", "-w n2 --gres=gpu:1");
    let script = |mode: &str| {
        format!(
            "#SBATCH {first}\n#SBATCH hetjob\n#SBATCH {second} {mode}\nsrun {show} : {show} | sort"
        )
    };
    let both = "n1 p2p DDEE\nn2 exclusive EEEE";
    cluster
        .submit("", &script("--gpu-mode=exclusive"))
        .completes()
        .is(both);
    cluster.wait_until_idle();
    cluster
        .submit("", &script(""))
        .completes()
        .is("n1 p2p DDEE\nn2 none DEEE");
    cluster.wait_until_idle();
    cluster
        .user(&format!(
            "srun {first} {show} : {second} --gpu-mode=exclusive {show} | sort"
        ))
        .ok()
        .is(both);
    cluster.wait_until_idle();
    assert_eq!(
        (cluster.n1().modes(), cluster.node("n2").modes()),
        ("EEEE".into(), "DEEE".into())
    );
}

fn every_kind_of_end_restores(release: Release) {
    let cluster = Spec::new(release).start();
    let [done, failed, cancelled, timed_out] =
        ["hold", "hold; exit 7", "hold", "hold"].map(|script| {
            cluster
                .submit("--gres=gpu:1 -t5 --gpu-mode=p2p", script)
                .held()
        });
    assert_eq!(cluster.n1().modes(), "DDDD");
    cluster
        .root(&format!(
            "scontrol update JobId={} EndTime=now+1",
            timed_out.id
        ))
        .ok();
    assert_eq!(
        [done.go().end(), failed.go().end(), cancelled.cancel().end()],
        ["COMPLETED", "FAILED", "CANCELLED"]
    );
    assert_eq!(timed_out.end(), "TIMEOUT");
    cluster.assert_clean();
}

fn a_requeue_onto_the_same_node_starts_afresh(release: Release) {
    let cluster = Spec::new(release).start();
    let job = cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p --requeue", "modes; hold")
        .held();
    cluster
        .root(&format!("scontrol requeue {0}; rm /work/held-{0}", job.id))
        .ok();
    job.requeued();
    assert_eq!(cluster.n1().modes(), "EEEE");
    let neighbour = cluster.submit("--gres=gpu:1", "hold").held();
    job.start_again().held();
    assert_eq!(cluster.n1().modes(), "EDEE");
    job.go().completes();
    neighbour.go().completes();
    assert_eq!(
        cluster.n1().story(job.id),
        [
            "apply ok 0:E>D",
            "restore ok 0:D>E",
            "apply ok 1:E>D",
            "restore ok 1:D>E"
        ]
    );
    cluster.assert_clean();
}

fn jobs_that_name_no_mode_depend_on_nothing(release: Release) {
    let cluster = Spec::new(release)
        .plugin_args("helper=/usr/bin/gpu-mode")
        .without_daemon()
        .start();
    let run_both = || {
        cluster.submit("", "srun echo ran").completes().is("ran");
        cluster
            .submit("--gres=gpu:1", "srun echo ${SLURM_JOB_GPU_MODE-none}")
            .completes()
            .is("none");
    };
    run_both();
    cluster.root("rm /usr/bin/gpu-mode").ok();
    cluster.n1().restart_slurmd();
    run_both();
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", "echo ran")
        .is_sent_away("the helper /usr/bin/gpu-mode cannot run");
    cluster.wait_for_syslog(r#""cause":"internal","reason":"the helper"#);
    cluster.wait_until_idle();
    cluster.n1().root("ls -A /run/gpu-mode/jobs").ok().is("");
}

fn an_idle_node_holds_no_nvml_handle(release: Release) {
    let cluster = Spec::new(release).start();
    let holders = || {
        // grep fails if it finds none, and also if a process ends under it.
        cluster
            .root("(grep -ls libnvidia-ml /proc/[0-9]*/maps || true) | wc -l")
            .ok()
            .text
    };
    let mut job = None;
    cluster.n1().hang_at("0.hang-set", || {
        job = Some(cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "hold"))
    });
    assert_eq!(holders(), "1");
    cluster.n1().unswitch("0.hang-set");
    job.unwrap().held();
    // An answer does not wait for NVML to shut down.
    wait_until("the prolog's session to end", || holders() == "0");
    job.unwrap().go().completes();
    cluster.n1().root("gpu-mode status").ok();
    wait_until("the last session to end", || holders() == "0");
    assert_eq!(
        cluster.n1().sessions(),
        cluster.n1().driver_events("shutdown").len()
    );
}

fn a_job_costs_two_sessions_and_attaches_only_its_own_gpus(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    let cost = |options: &str| {
        node.write("/run/nvml-sim/log", "");
        cluster
            .submit(
                &format!("-n4 --gres=gpu:1 {options}"),
                "srun true && srun true",
            )
            .completes();
        (node.sessions(), node.driver_events("attach").len())
    };
    assert_eq!(cost(""), (0, 0));
    assert_eq!(cost("--gpu-mode=p2p"), (2, 4 + 1));
    assert_eq!(cost("--gpu-mode=p2p"), (2, 2));
    assert_eq!(cost(""), (0, 0));
    node.switch("0.no-persistence", "");
    assert_eq!(cost("--gpu-mode=p2p"), (3, 3));
    cluster.assert_clean();
}
