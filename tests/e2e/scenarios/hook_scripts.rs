//! Our `Prolog=` and `Epilog=` scripts, which `PrologFlags=RunInJob` needs.

use e2e::{Cluster, Release, Spec, skip, wait_until};

use crate::which_gpus::{SHUFFLED, expect};

scenarios![
    each_release: [
        run_in_job_works_through_the_prolog_lines,
        run_in_job_without_the_lines_is_refused_by_name,
        hooks_that_run_both_ways_change_and_audit_once,
    ],
    one_release: [
        an_epilog_that_is_not_run_as_root_says_so_and_loses_nothing,
    ],
];

const NOT_ROOT: &str = "the epilog was not run as root";

pub fn with_hook_scripts(spec: Spec) -> Spec {
    spec.set("Prolog", "/usr/libexec/gpu-mode/prolog")
        .set("Epilog", "/usr/libexec/gpu-mode/epilog")
}

/// Waits until a job that has ended holds no GPU. With `RunInJob`, Slurm 24.11 runs one epilog in
/// about fifty as the job's user. Ours must say so, and only then is the restore left to `reconcile`.
pub fn wait_for_restore(cluster: &Cluster, job_id: u32) {
    let lacked_root = || {
        cluster
            .syslog()
            .contains(&format!("job {job_id}: {NOT_ROOT}"))
    };
    let is_restored = || !cluster.n1().jobs_in_ledger().contains(&job_id);
    cluster.job(job_id).end();
    wait_until("the epilog", || is_restored() || lacked_root());
    if lacked_root() {
        assert_eq!(cluster.release, "24.11");
        cluster.n1().root("gpu-mode reconcile").ok();
    }
}

fn run_in_job(release: Release) -> Spec {
    if release < "24.05" {
        skip("this release has no PrologFlags=RunInJob");
    }
    Spec::new(release)
        .minors(SHUFFLED)
        .confined()
        .set("PrologFlags", "Alloc,RunInJob")
}

fn run_in_job_works_through_the_prolog_lines(release: Release) {
    let cluster = with_hook_scripts(run_in_job(release)).start();
    cluster.submit("--gres=gpu:1", "hold").held();
    let job = cluster
        .submit("--gres=gpu:2 --gpu-mode=p2p", "hold; open-gpus --twice")
        .held();
    assert_eq!(cluster.n1().modes(), "DEED");
    job.go().completes();
    wait_for_restore(&cluster, job.id);
    assert_eq!(cluster.n1().modes(), "EEEE");
    let job = cluster.submit("--gres=gpu:1", "srun --gpu-mode=p2p modes");
    job.completes().is("D");
    wait_for_restore(&cluster, job.id);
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
        .is_sent_away("RunInJob");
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

fn an_epilog_that_is_not_run_as_root_says_so_and_loses_nothing(release: Release) {
    let as_alice = "#!/bin/sh\nexport PATH=/usr/local/bin:/usr/bin\n[ $(id -u) != 0 ] || exec as-user alice $0\nexec /usr/libexec/gpu-mode/epilog\n";
    let cluster = with_hook_scripts(run_in_job(release))
        .set("Epilog", "/etc/slurm/epilog.sh")
        .file("/etc/slurm/epilog.sh", as_alice)
        .start();
    let job = cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "modes");
    job.completes().is("D");
    cluster.wait_for_syslog(&format!("job {}: {NOT_ROOT}", job.id));
    assert_eq!(cluster.n1().modes(), "EEDE");
    cluster.submit("--gres=gpu:1", "modes").completes().is("E");
    assert_eq!(
        cluster.n1().story(job.id),
        ["apply ok 0:E>D", "reclaim ok 0:D>E"]
    );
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
