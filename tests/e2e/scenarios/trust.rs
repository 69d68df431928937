//! Root believes nothing that a user can choose, and nothing that it has not looked up.

use e2e::{Release, Spec};

use crate::crashes::without_epilog;

scenarios![
    one_release: [
        no_other_process_passes_for_slurmd,
        a_group_rule_that_is_loaded_during_a_prolog_is_not_passed_over,
        a_name_service_that_hangs_refuses_the_job_in_time,
    ],
];

const P2P: &str = "--gres=gpu:1 --gpu-mode=p2p";
const NOT_FOR_OPS: &str = "[[rule]]\ngroup = 'ops'\nallow = 'exclusive'";

/// Stands for any set-uid program that takes on root's id for good, as sudo does.
const SET_UID_PROGRAM: &str = "cp /usr/bin/perl /work/slurmd; chmod 4755 /work/slurmd";
const BECOME_ROOT: &str = r#"$< = 0; open(my $mark, ">", "/work/root"); sleep"#;

fn no_other_process_passes_for_slurmd(release: Release) {
    let cluster = Spec::new(release).start();
    let node = cluster.n1();
    node.root("start bash -c 'exec -a slurmd tail -f /dev/null'")
        .ok();
    node.root(SET_UID_PROGRAM).ok();
    let start = format!("setsid /work/slurmd -e '{BECOME_ROOT}' >/dev/null 2>&1 &");
    node.as_user("alice", &start).ok();
    cluster.wait_for_text("/work/root", "");

    // The impostors now come first in /proc.
    node.restart_slurmd();
    node.root("gpu-mode doctor --strict")
        .ok()
        .has("has loaded the plugin");
    without_epilog(&cluster, || node.restart_slurmd());
    node.root("gpu-mode doctor")
        .fails()
        .has("slurmd has not loaded the plugin")
        .lacks("tail")
        .lacks("/work/slurmd");
    node.root("stop slurmd; gpu-mode doctor")
        .fails()
        .has("slurmd is not running");
}

fn a_group_rule_that_is_loaded_during_a_prolog_is_not_passed_over(release: Release) {
    let cluster = Spec::new(release)
        .config("[[rule]]\nqos = 'long'\nallow = []")
        .start();
    // The helper asks for the job's QOS between its asking for the rules and its request.
    let pause =
        "[[ -e /work/asked ]] || { touch /work/asked; SLURM_JOB_ID=1 /usr/local/bin/hold; }";
    cluster.n1().intercept("squeue", pause);
    let job = cluster.submit_as("bob", P2P, "echo ran").held();
    cluster.n1().reconfigure(NOT_FOR_OPS);
    job.go().is_sent_away("depend on this job's groups");
    cluster.assert_clean();
}

/// For the helper alone, reading the groups waits for a pipe that nobody writes to.
const HELPER_WITHOUT_GROUPS: &str = "#!/bin/sh\nexport PATH=/usr/bin\n[ $1 = prolog ] || exec gpu-mode \"$@\"\n\
    exec unshare --mount sh -c 'mount --bind /work/pipe /etc/group && exec gpu-mode \"$@\"' - \"$@\"\n";

fn a_name_service_that_hangs_refuses_the_job_in_time(release: Release) {
    let cluster = Spec::new(release)
        .config(NOT_FOR_OPS)
        .plugin_args("helper=/usr/local/bin/helper")
        .file("/usr/local/bin/helper", HELPER_WITHOUT_GROUPS)
        .prepare("mkfifo /work/pipe")
        .start();
    cluster
        .submit(P2P, "echo ran")
        .is_sent_away("name service does not tell the user's groups");
    cluster.assert_clean();
}
