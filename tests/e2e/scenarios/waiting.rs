//! A script on several nodes starts once each of them has its mode, with `PrologFlags=Alloc` alone.

use e2e::{Cluster, Job, Release, Spec, host, root, wait_until};

use crate::stopping::with_quick_requeues;

scenarios![
    each_release: [
        a_default_on_any_node_holds_the_script_back,
        a_hold_does_not_start_the_script_early,
        a_job_that_its_second_node_refuses_moves_while_its_script_waits,
        a_refusal_that_cannot_be_told_never_starts,
        a_reconfigure_during_the_prolog_loses_no_job,
        defer_batch_still_works,
        only_whole_nodes_give_a_job_gpus_on_some_nodes_and_not_others,
    ],
    one_release: [
        a_script_that_waits_for_long_can_be_killed,
        a_long_wait_says_what_it_is_for,
        a_job_that_is_due_nothing_does_not_wait,
    ],
];

const P2P: &str = "-N2 --gres=gpu:1 --gpu-mode=p2p";
const N2_MODES: &str = "echo ran; ssh n2 modes";

/// Submits a job whose prolog on n2 hangs, and waits until its batch step is waiting too.
fn submit_with_slow_n2<'a>(cluster: &'a Cluster, options: &str, script: &str) -> Job<'a> {
    let mut job = None;
    let submit = || job = Some(cluster.submit(options, script));
    cluster.node("n2").hang_at("0.hang-read", submit);
    wait_until("the batch step", || {
        !cluster.processes("-f 'gpu-mode-helper [s]tep'").is_empty()
    });
    job.unwrap()
}

fn steps_so_far(cluster: &Cluster, job: Job<'_>) -> String {
    let steps = format!("squeue -h -s -j {} -o %j", job.id);
    cluster.root(&steps).ok().text
}

fn a_default_on_any_node_holds_the_script_back(release: Release) {
    let cluster = Spec::new(release)
        .two_nodes()
        .config("[[rule]]\nmin_gpus = 2\ndefault = 'p2p'")
        .start();
    let n2 = cluster.node("n2");
    let job = submit_with_slow_n2(&cluster, "-N2 --gres=gpu:2", N2_MODES);
    n2.unswitch("0.hang-read");
    job.completes().is("ran\nDDEE");

    // With one GPU left, the first node has no default of its own to go by.
    let neighbour = cluster.submit("-w n1 --gres=gpu:3", "hold").held();
    n2.switch("0.set-error", "3");
    let job = submit_with_slow_n2(&cluster, "-N2 --gpus=3", N2_MODES);
    n2.unswitch("0.hang-read");
    job.is_sent_away("gpu-mode: n2: GPU 0");
    neighbour.go().completes();
    cluster.assert_clean();
}

fn a_hold_does_not_start_the_script_early(release: Release) {
    let cluster = Spec::new(release).two_nodes().start();
    let n2 = cluster.node("n2");
    let hold_in_prolog = |commands: &str| {
        let job = submit_with_slow_n2(&cluster, P2P, N2_MODES);
        // Slurm keeps no trace of a hold and release within the second of the submission.
        let script = format!(
            "sleep 1; for it in {commands}; do scontrol $it {}; done",
            job.id
        );
        cluster.user(&script).ok();
        wait_until("the empty step", || {
            steps_so_far(&cluster, job).contains("gpu-mode")
        });
        n2.unswitch("0.hang-read");
        job
    };
    for commands in ["hold", "hold release"] {
        hold_in_prolog(commands).completes().has("ran\nDEEE");
        n2.switch("0.set-error", "3");
        let job = hold_in_prolog(commands);
        job.is_sent_away("gpu-mode: n2: GPU 0");
        n2.unswitch("0.set-error");
    }

    // A job that was held only while it was pending has no step but its own.
    let job = cluster.submit(&format!("-H {P2P}"), "srun -n1 -N1 printenv SLURM_STEP_ID");
    cluster.user(&format!("scontrol release {}", job.id)).ok();
    job.completes().is("0");
    cluster.assert_clean();
}

fn a_job_that_its_second_node_refuses_moves_while_its_script_waits(release: Release) {
    let spec = with_quick_requeues(Spec::new(release));
    let cluster = spec.nodes(&["n1", "n2", "n3"]).start();
    let n2 = cluster.node("n2");
    n2.switch("0.set-error", "3");
    // The script's step finds the reason in the comment well before the job is requeued.
    cluster
        .node("n2")
        .intercept("scontrol", "[[ $2 != requeue ]] || sleep 2");
    let job = submit_with_slow_n2(&cluster, P2P, "echo ran on $SLURM_JOB_NODELIST");
    n2.unswitch("0.hang-read");
    job.completes().has_once("ran on").has("ran on n[1,3]");
    cluster.assert_clean();
}

fn a_refusal_that_cannot_be_told_never_starts(release: Release) {
    let cluster = Spec::new(release)
        .two_nodes()
        .set("PrologEpilogTimeout", "14")
        .file(
            "/nodes/n2/etc/gpu-mode/prologd.toml",
            "[[rule]]\nallow = 'p2p'",
        )
        .start();
    let n2 = cluster.node("n2");
    cluster.node("n2").intercept("squeue", "exit 1");

    // What the user has typed drains nothing.
    let job = cluster.submit("-N2 --gres=gpu:1 --gpu-mode=exclusive", "echo ran");
    assert_ne!(job.end(), "COMPLETED");
    job.output().has("gpu-mode: n").lacks_line("ran");
    cluster.assert_clean();
    let script =
        "#SBATCH -w n1\n#SBATCH hetjob\n#SBATCH -w n2 --gres=gpu:1 --gpu-mode=exclusive\necho ran";
    let job = cluster.submit("", script);
    assert_ne!(job.end(), "COMPLETED");
    job.output().has("gpu-mode: n").lacks_line("ran");
    cluster.assert_clean();

    n2.switch("0.set-error", "3");
    let job = cluster.submit(P2P, "echo ran");
    n2.drain_reason().has("Prolog error");
    job.requeued().never_ran();
    n2.wait_for_text("/var/log/slurmd.out", "the controller cannot be told");
}

const SLOW_PROLOG: &str = "#!/bin/sh\n[ $SLURMD_NODENAME != n2 ] || /usr/local/bin/hold\n";

fn with_slow_site_prolog(release: Release) -> Spec {
    Spec::new(release)
        .two_nodes()
        .set("Prolog", "/etc/slurm/prolog.sh")
        .file("/etc/slurm/prolog.sh", SLOW_PROLOG)
}

/// With `DeferBatch`, which the README does not ask for, 24.11 and 26.05 never start these scripts.
fn a_reconfigure_during_the_prolog_loses_no_job(release: Release) {
    let cluster = with_slow_site_prolog(release).start();
    for options in ["-w n2", P2P] {
        let job = cluster.submit(options, "echo ran").held();
        cluster.root("scontrol reconfigure").ok();
        job.go().completes().has("ran");
    }
    cluster.assert_clean();
}

fn defer_batch_still_works(release: Release) {
    let cluster = Spec::new(release)
        .two_nodes()
        .set("PrologFlags", "Alloc,DeferBatch")
        .start();
    cluster.submit(P2P, N2_MODES).completes().is("ran\nDEEE");
    cluster.node("n2").switch("0.set-error", "3");
    cluster
        .submit(P2P, "echo ran")
        .is_sent_away("gpu-mode: n2: GPU 0");
    cluster
        .n1()
        .root("gpu-mode doctor --strict")
        .ok()
        .has("does not need DeferBatch");
    cluster.assert_clean();
}

fn a_long_wait_says_what_it_is_for(release: Release) {
    let cluster = with_slow_site_prolog(release).start();
    let job = cluster.submit(P2P, "echo ran").held();
    let waiting = "gpu-mode: n1: the script waits for the prologs of the job's other nodes";
    cluster.wait_for_text(&format!("/work/{}.out", job.id), waiting);
    job.output().has(waiting).lacks_line("ran");
    job.go().completes().has_once(waiting).has("\nran");
    cluster.assert_clean();
}

fn a_job_that_is_due_nothing_does_not_wait(release: Release) {
    let cluster = with_slow_site_prolog(release).start();
    let starts_at_once = |options| {
        let job = cluster.submit(options, "echo ran").held();
        cluster.wait_for_text(&format!("/work/{}.out", job.id), "ran");
        job.go().completes().is("ran");
    };
    starts_at_once("-N2 --gres=gpu:1");
    cluster.n1().reconfigure("baseline = 'exclusive'");
    starts_at_once("-N2");
    cluster
        .n1()
        .reconfigure("[[rule]]\nuser = 'bob'\ndefault = 'p2p'");
    starts_at_once("-N2 --gres=gpu:1");
    cluster.assert_clean();
}

/// Slurm cannot end a step while slurmstepd is deciding it, and drains the node if that lasts too long.
fn a_script_that_waits_for_long_can_be_killed(release: Release) {
    // proctrack/linuxproc signals no process that still has slurmstepd's name, as a waiting task has.
    let cluster = Spec::new(release).confined().two_nodes().start();
    let job = submit_with_slow_n2(&cluster, P2P, "echo ran");
    cluster.wait_for_text(&format!("/work/{}.out", job.id), "the script waits for");
    // Unlike scancel, this ends the batch step alone, and leaves the job running.
    let program = format!(
        "int main() {{ slurm_init(0); return slurm_terminate_job_step({}, SLURM_BATCH_SCRIPT); }}",
        job.id
    );
    host(&format!(
        "echo '{program}' | gcc -I{root}/usr/include -include slurm/slurm.h -xc - -xnone \
         {root}/usr/lib/*/libslurm.so -Wl,--allow-shlib-undefined -o {}",
        cluster.path("/work/end-script").display(),
        root = root(release).display()
    ))
    .ok();
    cluster.user("./end-script").ok();
    wait_until(
        "the first node to be left, while the second is still in its prolog",
        || {
            cluster.processes("-f 'gpu-mode-helper [s]tep'").is_empty()
                && cluster.processes("-f '[.]batch]'").is_empty()
        },
    );
    cluster.node("n2").unswitch("0.hang-read");
    assert_ne!(job.end(), "COMPLETED");
    job.never_ran();
    cluster.assert_clean();
}

fn only_whole_nodes_give_a_job_gpus_on_some_nodes_and_not_others(release: Release) {
    let spec = Spec::new(release).nodes(&["n1", "n2", "n3"]);
    let cluster = spec.without_gpus(&["n1"]).start();
    // A first node that has GPUs, and gives the job none, takes the job to have none anywhere.
    for (options, error) in [
        ("-N2 --gpus=1", "Invalid generic resource"),
        (
            "-N2 -w n1,n2 --gpus=2",
            "node configuration is not available",
        ),
    ] {
        let test_only = format!("sbatch --test-only {options} --wrap true");
        cluster.user(&test_only).fails().has(error);
    }
    for (options, first_line) in [
        ("-N2 -w n1,n2 --exclusive --gpu-mode=p2p", ""),
        (
            "",
            "#SBATCH -w n1\n#SBATCH hetjob\n#SBATCH -w n2 --exclusive --gpu-mode=p2p\n",
        ),
    ] {
        let job = submit_with_slow_n2(&cluster, options, &format!("{first_line}{N2_MODES}"));
        cluster.wait_for_text(&format!("/work/{}.out", job.id), "the script waits");
        cluster.node("n2").unswitch("0.hang-read");
        job.completes().has("ran\nDDDD");
        cluster.wait_until_idle();
    }
}
