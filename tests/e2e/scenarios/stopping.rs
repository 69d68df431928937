//! A refused job never starts, on any of its nodes, and its reason stays with it.

use e2e::{Cluster, Job, Release, Spec, documented, wait_until};

scenarios![
    each_release: [
        a_refusal_on_the_second_node_fails_the_script_before_its_first_line,
        a_refused_salloc_or_srun_runs_nothing,
        a_refused_component_fails_its_heterogeneous_job,
        a_refusal_spares_the_rest_of_the_array,
        a_missing_helper_stops_the_job_too,
        a_later_run_clears_our_comment_and_keeps_the_sites,
        a_node_that_refuses_every_job_loses_none,
        a_job_that_may_not_move_fails_where_it_is,
        slurm_judges_whether_a_job_can_run_elsewhere,
        a_job_is_requeued_at_most_twice,
        two_nodes_that_refuse_a_job_are_both_excluded,
        a_requeue_that_is_cut_short_still_adds_to_the_jobs_own_exclusion,
        a_hung_controller_does_not_make_a_refusal_drain,
        an_srun_whose_prolog_drains_the_node_is_told_why,
    ],
    one_release: [
        every_refused_array_element_has_its_reason,
    ],
];

const P2P: &str = "--gres=gpu:1 --gpu-mode=p2p";
const ALLOWS_NOTHING: &str = "[[rule]]\nallow = []";
const N2_CONFIG: &str = "/nodes/n2/etc/gpu-mode/prologd.toml";

/// Slurm delays a requeued job for as long as its credential lasts.
pub fn with_quick_requeues(spec: Spec) -> Spec {
    spec.set("AuthInfo", "cred_expire=5")
}

fn refuse_every_set(cluster: &Cluster, node: &'static str) {
    for minor in 0..4 {
        cluster
            .node(node)
            .switch(&format!("{minor}.set-error"), "3");
    }
}

fn a_refusal_on_the_second_node_fails_the_script_before_its_first_line(release: Release) {
    let cluster = Spec::new(release).two_nodes().start();
    cluster.node("n2").switch("0.set-error", "3");
    let job = cluster.submit(&format!("-H -N2 --no-requeue {P2P}"), "echo ran");
    let dependent = cluster.submit(&format!("-d afterok:{}", job.id), "echo ran");
    cluster
        .root(&format!(
            "scontrol update JobId={0} AdminComment=site; scontrol release {0}",
            job.id
        ))
        .ok();
    job.is_refused("gpu-mode: n2: GPU 0").has("NOT_SUPPORTED");
    let comment = job.field("admin_comment");
    assert!(comment.starts_with("site gpu-mode: n2: GPU 0"), "{comment}");
    wait_until("the dependent", || {
        dependent.field("Reason") == "DependencyNeverSatisfied"
    });
    dependent.cancel().never_ran();
    cluster.assert_clean();
}

fn a_refused_salloc_or_srun_runs_nothing(release: Release) {
    let cluster = Spec::new(release)
        .two_nodes()
        .file(N2_CONFIG, ALLOWS_NOTHING)
        .start();
    for command in ["salloc -w n2", "srun -w n2", "salloc -N2", "srun -N2"] {
        cluster
            .user(&format!("{command} {P2P} touch /work/ran"))
            .fails()
            .has("gpu-mode: n2: the site does not allow p2p");
        cluster.wait_until_idle();
    }
    assert!(!cluster.has_file("/work/ran"));
    assert!(
        cluster
            .job(1)
            .field("admin_comment")
            .contains("n2: the site does not allow")
    );
    cluster.assert_clean();
}

fn a_refused_component_fails_its_heterogeneous_job(release: Release) {
    let cluster = Spec::new(release).two_nodes().start();
    let n2 = cluster.node("n2");
    n2.switch("0.set-error", "3");
    // Slurm starts the script without waiting for the second component's prolog.
    for leader in [P2P, ""] {
        let script =
            format!("#SBATCH -w n1 {leader}\n#SBATCH hetjob\n#SBATCH -w n2 {P2P}\necho ran");
        let mut job = None;
        n2.hang_at("0.hang-read", || job = Some(cluster.submit("", &script)));
        wait_until("the batch step", || {
            cluster
                .root("pgrep -f 'gpu-mode-helper [s]tep'")
                .succeeded()
        });
        n2.unswitch("0.hang-read");
        let job = job.unwrap();
        job.is_refused("gpu-mode: n2: GPU 0");
        assert!(job.field("admin_comment").contains("n2: GPU 0"));
        cluster.assert_clean();
    }
}

/// Starts all but the last element of an array. That one keeps the array's own id, which also names
/// its siblings.
fn array_with_its_last_element_waiting(cluster: &Cluster) -> (Job<'_>, [Job<'_>; 2]) {
    let array = cluster.submit(&format!("--array=1-3%2 -N2 {P2P}"), "hold; echo ran");
    (
        array,
        [1, 2].map(|offset| cluster.job(array.id + offset).held()),
    )
}

#[track_caller]
fn assert_only_the_last_element_is_stopped(
    cluster: &Cluster,
    array: Job<'_>,
    siblings: [Job<'_>; 2],
    cause: &str,
) {
    cluster
        .root(&format!(
            "scontrol update JobId={} ArrayTaskThrottle=3",
            array.id
        ))
        .ok();
    array.is_sent_away(cause);
    for sibling in siblings {
        assert_eq!(
            [sibling.field("State"), sibling.field("admin_comment")],
            ["RUNNING", "(null)"]
        );
        sibling.go().completes().is("ran");
    }
}

fn a_refusal_spares_the_rest_of_the_array(release: Release) {
    let cluster = Spec::new(release).two_nodes().start();
    let (array, siblings) = array_with_its_last_element_waiting(&cluster);
    cluster.node("n2").switch("2.set-error", "3");
    assert_only_the_last_element_is_stopped(&cluster, array, siblings, "gpu-mode: n2: GPU 2");
    cluster.assert_clean();
}

fn a_missing_helper_stops_the_job_too(release: Release) {
    let cluster = Spec::new(release)
        .plugin_args("helper=/usr/bin/gpu-mode")
        .two_nodes()
        .start();
    let (array, siblings) = array_with_its_last_element_waiting(&cluster);
    let n2 = cluster.node("n2");
    n2.root("mount --bind /dev/null /usr/bin/gpu-mode; rm /run/gpu-mode/node.json")
        .ok();
    let cause = "gpu-mode: n2: the helper /usr/bin/gpu-mode cannot run";
    // This is cancelled rather than left to a batch step, while the array's siblings run.
    cluster
        .user(&format!("salloc -N2 {P2P} touch /work/ran"))
        .fails()
        .has(cause);
    assert_only_the_last_element_is_stopped(&cluster, array, siblings, cause);
    assert!(!cluster.has_file("/work/ran"));
    n2.root("umount /usr/bin/gpu-mode").ok();
    n2.restart_slurmd();
    n2.root("gpu-mode reconcile").ok();
    cluster.assert_clean();
}

fn every_refused_array_element_has_its_reason(release: Release) {
    let cluster = Spec::new(release)
        .two_nodes()
        .config(ALLOWS_NOTHING)
        .set("MinJobAge", "3600")
        .start();
    cluster.submit(&format!("-H --array=1-200 {P2P}"), "echo ran");
    cluster
        .root("scontrol update JobId=1 AdminComment=site; scontrol release 1")
        .ok();
    let list = "squeue -h -r -t failed -O admin_comment:0";
    for count in (20..=200).step_by(20) {
        wait_until("more elements", || {
            cluster.root(list).ok().text.lines().count() >= count
        });
    }
    cluster
        .root(&format!(
            "{list} | grep -c '^site gpu-mode: n.: the site does not allow p2p'"
        ))
        .ok()
        .is("200");
    cluster
        .root("cat /work/*.out")
        .ok()
        .has("does not allow")
        .lacks_line("ran");
    cluster.assert_clean();
}

fn a_later_run_clears_our_comment_and_keeps_the_sites(release: Release) {
    let cluster = Spec::new(release).config(ALLOWS_NOTHING).start();
    let job = cluster.submit(&format!("-H {P2P}"), "echo ran");
    cluster
        .root("scontrol update JobId=1 AdminComment='before'; scontrol release 1")
        .ok();
    job.is_refused("does not allow");
    let comment = job.field("admin_comment");
    cluster.n1().reconfigure("");
    cluster
        .root(&format!(
            "scontrol requeue 1; scontrol update JobId=1 AdminComment='{comment} after'"
        ))
        .ok();
    job.start_again().completes().has("ran");
    assert_eq!(job.field("admin_comment"), "before after");
    cluster.assert_clean();
}

fn a_node_that_refuses_every_job_loses_none(release: Release) {
    let cluster = with_quick_requeues(Spec::new(release)).two_nodes().start();
    refuse_every_set(&cluster, "n1");
    cluster.submit(
        &format!("--array=1-16 {P2P}"),
        "echo $SLURMD_NODENAME $SLURM_JOB_GPU_MODE",
    );
    for id in 1..=16 {
        cluster.job(id).completes_after_requeue().is("n2 p2p");
        assert!(!cluster.job(id).field("admin_comment").contains("gpu-mode"));
    }
    assert!(
        cluster
            .n1()
            .records()
            .iter()
            .filter(|record| record["cause"] == "not_supported")
            .count()
            >= 4
    );
    cluster.assert_clean();
}

fn a_job_that_may_not_move_fails_where_it_is(release: Release) {
    let cluster = Spec::new(release).two_nodes().start();
    refuse_every_set(&cluster, "n1");
    for options in ["--no-requeue", "-w n1"] {
        let job = cluster.submit(&format!("{P2P} {options}"), "echo ran");
        job.is_refused("gpu-mode: n1: GPU 0");
        assert_eq!(job.field("RestartCnt"), "0", "{options}");
        cluster.wait_until_idle();
    }
    cluster.assert_clean();
}

fn slurm_judges_whether_a_job_can_run_elsewhere(release: Release) {
    let nodes = "sed -i 's/^NodeName=n1/& Features=fast,gen:2 Weight=1/; \
                 s/^NodeName=n2\\(.*\\)CPUs=16/NodeName=n2\\1CPUs=8 Features=gen:2 Weight=9/' \
                 /etc/slurm/slurm.conf";
    let spec = with_quick_requeues(Spec::new(release))
        .two_nodes()
        .line("PartitionName=first Nodes=n1");
    let cluster = spec.prepare(nodes).start();
    refuse_every_set(&cluster, "n1");
    let submit = |options: &str| {
        cluster.wait_until_idle();
        cluster
            .submit(&format!("{P2P} {options}"), "echo $SLURMD_NODENAME")
            .requeued()
    };
    let stranded = ["-x n2", "-N2", "-p first", "-C fast", "-c 12"].map(submit);
    // The other node is smaller, but big enough.
    submit("-c 8 -C gen:2").completes_after_requeue().is("n2");
    for job in stranded {
        wait_until("Slurm to hold the job", || job.field("PriorityLong") == "0");
        assert_eq!(job.field("Reason"), "BadConstraints");
        assert_eq!(
            [job.field("State"), job.field("RestartCnt")],
            ["PENDING", "1"]
        );
        assert!(job.field("admin_comment").contains("gpu-mode: n1: GPU 0"));
    }

    // The admin mends the node, and lets the jobs back as the admin guide says.
    (0..4).for_each(|minor| cluster.n1().unswitch(&format!("{minor}.set-error")));
    for job in stranded {
        let release_job = documented("docs/admin-guide.md", "Refusals");
        cluster
            .root(&release_job.replace("4711", &job.id.to_string()))
            .ok();
        job.completes_after_requeue().has("n1");
        assert!(!job.field("admin_comment").contains("gpu-mode"));
    }
    cluster.assert_clean();
}

fn a_job_is_requeued_at_most_twice(release: Release) {
    let cluster = with_quick_requeues(Spec::new(release))
        .nodes(&["n1", "n2", "n3", "n4"])
        .start();
    cluster
        .nodes()
        .for_each(|node| refuse_every_set(&cluster, node.name));
    let job = cluster.submit(P2P, "echo ran");
    job.is_refused("NOT_SUPPORTED");
    assert_eq!(job.field("RestartCnt"), "2");
    let refusals: Vec<usize> = cluster
        .nodes()
        .map(|node| node.records_of(job.id).len())
        .collect();
    assert_eq!(refusals, [1, 1, 1, 0]);
    cluster.assert_clean();
}

fn two_nodes_that_refuse_a_job_are_both_excluded(release: Release) {
    let cluster = with_quick_requeues(Spec::new(release))
        .nodes(&["n1", "n2", "n3"])
        .start();
    refuse_every_set(&cluster, "n1");
    refuse_every_set(&cluster, "n2");
    let slow = cluster.node("n2");
    slow.hang_at("0.hang-read", || {
        _ = cluster.submit(&format!("-N2 {P2P}"), "echo ran")
    });
    let job = cluster.job(1);
    wait_until("n1 to be left", || {
        job.field("RestartCnt") == "1" && job.field("NumNodes") == "1"
    });
    slow.unswitch("0.hang-read");
    wait_until("n2 to be excluded too", || job.excluded() == ["n1", "n2"]);
    job.is_sent_away("gpu-mode: n1: GPU 0");
    cluster.assert_clean();
}

fn a_requeue_that_is_cut_short_still_adds_to_the_jobs_own_exclusion(release: Release) {
    let cluster = with_quick_requeues(Spec::new(release))
        .nodes(&["n1", "n2", "n3", "n4"])
        .start();
    refuse_every_set(&cluster, "n1");
    let kill_at_exclusion = format!("if [[ $* == *ExcNodeList* ]]; then {KILL_CALLER}; fi");
    cluster.n1().intercept("scontrol", &kill_at_exclusion);
    cluster.write("/work/kills", "1");
    let job = cluster.submit(&format!("-x 'n[2-3]' {P2P}"), "echo $SLURMD_NODENAME");
    job.completes().has("n4");
    assert_eq!(cluster.read("/work/kills"), "0\n");
    assert_eq!(job.field("RestartCnt"), "1");
    cluster
        .root("squeue -h -t all -j 1 -o %x")
        .ok()
        .is("n[1-3]");
    cluster.assert_clean();
}

fn a_hung_controller_does_not_make_a_refusal_drain(release: Release) {
    let cluster = Spec::new(release).set("PrologEpilogTimeout", "12").start();
    cluster
        .n1()
        .intercept("squeue", "[[ -e /work/answer ]] || exec sleep 100");
    let job = cluster.submit("--gres=gpu:1 --gpu-mode=prohibited", "echo ran");
    cluster.wait_for_syslog("cannot stop the refused job yet");
    cluster.write("/work/answer", "");
    job.is_refused("does not allow prohibited");
    cluster.assert_clean();
}

fn an_srun_whose_prolog_drains_the_node_is_told_why(release: Release) {
    let cluster = Spec::new(release).start();
    cluster.n1().switch("0.ignore-set", "");
    cluster
        .user(&format!("srun {P2P} echo ran"))
        .fails()
        .has("gpu-mode: n1: GPU 0")
        .has("reads back")
        .lacks_line("ran");
    cluster
        .n1()
        .drain_reason()
        .has("gpu-mode: read_back: GPU 0");
    cluster.root("sinfo -R").ok().has("gpu-mode: read_back:");
}

/// For `intercept`: kills the helper that runs this command, as often as `/work/kills` says.
pub const KILL_CALLER: &str = "left=$(</work/kills); ((left == 0)) || { echo $((left - 1)) \
                           >/work/kills; kill -KILL $PPID; exit 1; }";
