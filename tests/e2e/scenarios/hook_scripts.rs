//! Our `Prolog=` and `Epilog=` scripts, which `PrologFlags=RunInJob` needs.

use e2e::{Release, Spec, skip};

use crate::which_gpus::{SHUFFLED, expect};

scenarios![
    each_release: [
        run_in_job_works_through_the_prolog_lines,
        run_in_job_without_the_lines_is_refused_by_name,
        hooks_that_run_both_ways_change_and_audit_once,
    ],
];

pub fn with_hook_scripts(spec: Spec) -> Spec {
    spec.set("Prolog", "/usr/libexec/gpu-mode/prolog")
        .set("Epilog", "/usr/libexec/gpu-mode/epilog")
}

fn run_in_job(release: Release) -> Spec {
    if release < "24.05" {
        skip("this release has no PrologFlags=RunInJob");
    }
    Spec::new(release)
        .minors(SHUFFLED)
        .confined()
        .set("PrologFlags", "Alloc,DeferBatch,RunInJob")
}

fn run_in_job_works_through_the_prolog_lines(release: Release) {
    let cluster = with_hook_scripts(run_in_job(release)).start();
    cluster.submit("--gres=gpu:1", "hold").held();
    expect(&cluster, "--gres=gpu:2", "DEED");
    cluster
        .submit("--gres=gpu:1", "srun --gpu-mode=p2p modes")
        .completes()
        .is("D");
    cluster
        .submit("--gres=gpu:1 --gpu-mode=prohibited", "echo ran")
        .is_refused("does not allow");
    cluster.n1().root("gpu-mode doctor").ok();
    cluster.job(1).go().completes();
    cluster.assert_clean();
}

fn run_in_job_without_the_lines_is_refused_by_name(release: Release) {
    let cluster = run_in_job(release).start();
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p --export=NONE", "echo ran")
        .is_refused("RunInJob");
    cluster
        .submit("--gres=gpu:1", "srun --gpu-mode=p2p true; echo ran")
        .completes()
        .has_once("RunInJob")
        .has("ran");
    assert_eq!(cluster.n1().story(1), ["refuse refused"]);
    cluster
        .n1()
        .root("gpu-mode doctor")
        .fails()
        .has("Prolog=/usr/libexec/gpu-mode/prolog");
    cluster.assert_clean();
}

fn hooks_that_run_both_ways_change_and_audit_once(release: Release) {
    let cluster = with_hook_scripts(Spec::new(release)).start();
    expect(&cluster, "--gres=gpu:1", "DEEE");
    cluster
        .submit("--gres=gpu:1 --gpu-mode=prohibited", "echo ran")
        .is_refused("does not allow");
    assert_eq!(
        cluster.n1().story(1),
        ["apply ok 0:E>D", "restore ok 0:D>E"]
    );
    assert_eq!(cluster.n1().story(2), ["refuse refused"]);
    assert_eq!(cluster.n1().sets(), ["set 0 0", "set 0 3"]);
    cluster.assert_clean();
}
