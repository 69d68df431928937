//! A default or baseline is as binding as a named mode, and so is the mode that a GPU had before
//! another job. A job that is due no change depends on nothing.

use e2e::{Release, Spec, documented, wait_until};

use crate::harmless::add_plugin;
use crate::stopping::with_quick_requeues;

scenarios![
    each_release: [
        a_job_that_cannot_have_its_default_moves_or_does_not_start,
        a_job_whose_prolog_is_told_of_no_gpu_does_not_start_without_its_mode,
    ],
    one_release: [
        without_the_daemon_only_jobs_that_are_due_nothing_start,
        without_the_helper_only_jobs_that_are_due_nothing_start,
        a_script_whose_prolog_was_skipped_does_not_lose_its_default,
        no_job_starts_in_the_mode_of_one_that_ended_while_the_daemon_was_away,
        a_share_does_not_start_in_an_ended_jobs_mode_either,
    ],
];

const SHOW: &str = "echo ${SLURM_JOB_GPU_MODE-none} $(modes)";
const FOR_TWO_GPUS: &str = "[[rule]]\nmin_gpus = 2\ndefault = 'p2p'";

fn a_job_that_cannot_have_its_default_moves_or_does_not_start(release: Release) {
    let recipe = documented(
        "docs/admin-guide.md",
        "p2p for multi-GPU jobs, with no option",
    );
    let spec = with_quick_requeues(Spec::new(release)).two_nodes();
    let cluster = spec.config(&recipe).start();
    cluster.n1().switch("0.set-error", "3");
    let job = cluster.submit("--gres=gpu:2", "echo ran on $SLURMD_NODENAME $(modes)");
    job.completes().has_once("ran on").has("ran on n2 DDEE");
    assert_eq!(cluster.n1().records_of(job.id)[0]["source"], "rule");
    cluster
        .submit("-w n1 --gres=gpu:2", "echo ran")
        .is_refused("NOT_SUPPORTED");
    cluster
        .user("salloc -w n1 --gres=gpu:2 echo ran")
        .fails()
        .has("NOT_SUPPORTED")
        .lacks_line("ran");
    cluster.assert_clean();
}

fn without_the_daemon_only_jobs_that_are_due_nothing_start(release: Release) {
    let cluster = Spec::new(release)
        .config(FOR_TWO_GPUS)
        .without_daemon()
        .start();
    for options in ["", "--gres=gpu:1"] {
        cluster.submit(options, SHOW).completes().is("none EEEE");
    }
    let job = cluster.submit("--gres=gpu:2", "echo ran");
    cluster
        .n1()
        .drain_reason()
        .has("gpu-mode: daemon: prologd does not answer");
    job.requeued().never_ran();
}

fn without_the_helper_only_jobs_that_are_due_nothing_start(release: Release) {
    let cluster = Spec::new(release)
        .plugin_args("helper=/usr/bin/gpu-mode")
        .config(FOR_TWO_GPUS)
        .start();
    let neighbour = cluster.submit("--gres=gpu:2", "hold").held();
    cluster.root("mv /usr/bin/gpu-mode /work").ok();
    for options in ["", "--gres=gpu:1"] {
        cluster.submit(options, SHOW).completes().is("none DDEE");
    }
    let job = cluster.submit("--gres=gpu:2", "echo ran");
    job.is_sent_away("the helper /usr/bin/gpu-mode cannot run");
    assert_eq!(cluster.n1().story(job.id), ["refuse refused"]);
    cluster.root("mv /work/gpu-mode /usr/bin").ok();
    neighbour.go().completes();
    cluster.assert_clean();
}

fn a_script_whose_prolog_was_skipped_does_not_lose_its_default(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    crate::crashes::without_epilog(&cluster, || node.restart_slurmd());
    let earlier = cluster.submit("--gres=gpu:1", "hold; srun echo ran").held();
    node.reconfigure("baseline = 'p2p'");
    cluster
        .submit("--gres=gpu:1", "echo ran")
        .is_sent_away("prolog did not run");
    cluster.submit("", SHOW).completes().is("none EEEE");
    earlier.go().completes().is("ran");
    cluster.wait_until_idle();
}

fn no_job_starts_in_the_mode_of_one_that_ended_while_the_daemon_was_away(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    node.root("nvidia-smi -c DEFAULT").ok();
    let first = cluster.submit("--gres=gpu:1", "hold").held();
    let job = cluster
        .submit("--gres=gpu:1 --gpu-mode=exclusive", "hold")
        .held();
    node.stop_daemon("TERM");
    job.go().completes();
    cluster.wait_for_syslog(
        r#""event":"restore","result":"failed","cluster":"sim","node":"n1","job_id":2,"#,
    );
    cluster.wait_for_syslog(r#""after":"exclusive_process","pending":true"#);
    first.go().completes();

    for options in ["", "--gres=gpu:1"] {
        cluster.submit(options, SHOW).completes().is("none DEDD");
    }
    let next = cluster.submit("--gres=gpu:2", "echo ran; modes");
    node.drain_reason()
        .has("gpu-mode: daemon: prologd does not answer");
    next.requeued().never_ran();
    node.start_daemon();
    wait_until("the reclaim", || node.modes() == "DDDD");
    node.resume();
    next.start_again().completes().has("ran\nDDDD");
}

fn a_share_does_not_start_in_an_ended_jobs_mode_either(release: Release) {
    let gres_conf = "Name=gpu File=/dev/nvidia[0-3]\nName=shard Count=4";
    let cluster = Spec::new(release)
        .set("GresTypes", "gpu,shard")
        .gres("gpu:4,shard:4", gres_conf)
        .plugin_args("on_node_fault=fail-job")
        .config("baseline = 'exclusive'")
        .start();
    // A baseline does not apply to a share, which so needs no daemon.
    cluster.n1().stop_daemon("TERM");
    cluster
        .submit("--gres=shard:1", SHOW)
        .completes()
        .is("none EEEE");
    cluster.n1().start_daemon();

    let job = cluster.submit("--gres=gpu:4 --gpu-mode=p2p", "hold").held();
    cluster.n1().stop_daemon("TERM");
    job.go().completes();
    cluster
        .submit("--gres=shard:1", "echo ran")
        .is_sent_away("prologd does not answer");
    cluster.n1().start_daemon();
    cluster
        .submit("--gres=shard:1", "modes -i 0")
        .completes()
        .is("E");
}

/// Slurm does that if a node's epilog ends just after the controller has restarted, which the soak
/// meets and a test cannot time. Here another plugin takes the variable away.
fn a_job_whose_prolog_is_told_of_no_gpu_does_not_start_without_its_mode(release: Release) {
    let cluster = Spec::new(release).start();
    add_plugin(
        &cluster,
        "blind",
        "job_prolog",
        r#"return unsetenv("SLURM_JOB_GPUS");"#,
    );
    cluster
        .root("sed -i '1i required /work/blind.so' /etc/slurm/plugstack.conf")
        .ok();
    let cause = "Slurm told the prolog of none";
    cluster
        .submit("--gres=gpu:1", SHOW)
        .completes()
        .is("none EEEE");
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", "echo ran")
        .is_sent_away(cause);
    cluster
        .submit("--gres=gpu:1", "srun --gpu-mode=p2p echo ran; echo later")
        .completes()
        .has(cause)
        .has("later")
        .lacks_line("ran");

    cluster.n1().reconfigure("baseline = 'p2p'");
    cluster
        .submit("--gres=gpu:1", "echo ran")
        .is_sent_away(cause);
    cluster
        .user("srun --gres=gpu:1 echo ran")
        .fails()
        .has(cause)
        .lacks_line("ran");
    // A job without GPUs can inherit these from the job that submits it.
    let inherited = "--export=ALL,SLURM_JOB_GPUS=0,SLURM_STEP_GPUS=0";
    cluster
        .submit(inherited, "srun echo ran")
        .completes()
        .is("ran");
    cluster.assert_clean();
}
