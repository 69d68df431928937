//! From earlier releases to this one, with jobs running and queued.

use std::sync::LazyLock;

use e2e::{Cluster, Job, Release, Spec, host, plugin_dir, skip, target_dir, wait_until};

use crate::mps::{DAEMONS, MPS, TWO_RANKS, assert_nothing_of_mps_is_left, with_mps};
use crate::packaged::{QUICKLY, copy_in, machine, slurm_of, switch_on_as_in};

scenarios![
    one_release: [
        both_rpms_at_once,
        both_debs_at_once,
        neither_package_is_upgraded_alone,
        an_old_daemon_costs_no_node_and_no_restore,
        a_deb_that_misplaced_the_plugin_is_put_right,
        jobs_of_the_second_release_run_on_and_are_restored,
    ],
];

const FIRST_RELEASE: &str = "f83dddf";
const SECOND_RELEASE: &str = "a24c45f";
const THEIR_RUST: &str = "1.89";

/// Runs `script` in the `source` of a release, with `$out` as the folder around it. That folder is
/// returned, and is kept between runs. An error says why this machine cannot build it.
fn build(commit: &str, script: &str) -> Result<String, String> {
    let out = format!("{}/release-{commit}", target_dir().display());
    if host(&format!("test -e {out}/complete")).succeeded() {
        return Ok(out);
    }
    if !host(&format!(
        "git rev-parse -q --verify {commit}^{{commit}} || exit 1"
    ))
    .succeeded()
    {
        return Err(format!(
            "this checkout does not have the release of commit {commit}"
        ));
    }
    let versions = format!("echo {THEIR_RUST}; cargo --version | cut -d' ' -f2");
    if !host(&format!("({versions}) | sort --version-sort --check")).succeeded() {
        return Err(format!("the earlier releases need Rust {THEIR_RUST}"));
    }
    host(&format!(
        "{QUICKLY}; out={out}
        mkdir -p $out/source $out/target
        git archive {commit} | tar -x -C $out/source
        ln -sfn ../../zig $out/target/zig
        export CARGO_TARGET_DIR=$out/target
        cd $out/source
        {script}
        touch $out/complete"
    ))
    .ok();
    Ok(out)
}

/// Has its packages in `first` and `misplaced`.
static FIRST: LazyLock<Result<String, String>> = LazyLock::new(|| {
    let (slurm, misplaced) = (slurm_of("24.11"), misplaced_dir());
    let script = format!(
        "make -s rpm deb {slurm} DIST=$out/first
        make -s deb {slurm} DIST=$out/misplaced SLURM_PLUGIN_DIR={misplaced}"
    );
    build(FIRST_RELEASE, &script)
});

/// Where the first release's `make deb` put the plugin on a host that had only libslurm-dev.
fn misplaced_dir() -> String {
    plugin_dir().replace("slurm-wlm", "slurm")
}

fn first_release() -> &'static str {
    FIRST.as_deref().unwrap_or_else(|why| skip(why))
}

fn machine_with_the_first_release(release: Release, install: &str) -> Cluster {
    let first = first_release();
    let cluster = machine(release);
    copy_in(
        &cluster,
        first,
        "--exclude='*.src.rpm' first misplaced",
        "/work",
    );
    cluster.root(install).ok();
    cluster.root("gpu-mode --version").ok().is("gpu-mode 0.1.0");
    cluster
}

const REPORT: &str = "sh -c 'echo $SLURM_JOB_GPU_MODE $(modes)'";

/// Three jobs that each hold a GPU in p2p for a different reason, and run a new step whenever they
/// are let go on.
fn start_jobs(cluster: &Cluster) -> [Job<'_>; 3] {
    cluster
        .root(
            "printf '[[rule]]\\nuser = [\"bob\"]\\ndefault = \"p2p\"\\n' \
             >>/etc/gpu-mode/prologd.toml",
        )
        .ok();
    cluster.root("systemctl reload prologd").ok();
    let steps = format!("until hold; [ -e last ]; do srun {REPORT} || exit; done");
    [
        cluster.submit("--gres=gpu:1 --gpu-mode=p2p", &steps).held(),
        cluster
            .submit(
                "--gres=gpu:1",
                &format!("srun --gpu-mode=p2p true || exit; {steps}"),
            )
            .held(),
        cluster.submit_as("bob", "--gres=gpu:1", &steps).held(),
    ]
}

#[track_caller]
fn assert_ran_in_p2p_on_the_free_gpu(cluster: &Cluster, job: Job<'_>) {
    job.completes().is("p2p DDDD");
    assert_eq!(
        cluster.n1().story(job.id),
        ["apply ok 3:E>D", "restore ok 3:D>E"]
    );
}

/// New steps of the running jobs, a job that the first release queued, and new jobs of each kind.
fn assert_all_work_goes_on(cluster: &Cluster, running: &[Job<'_>], queued: Job<'_>) {
    for job in running {
        let before = job.output().text;
        job.go()
            .held()
            .output()
            .is(format!("{before}\np2p DDDE").trim());
    }
    cluster
        .root(&format!("scontrol release {}", queued.id))
        .ok();
    assert_ran_in_p2p_on_the_free_gpu(cluster, queued);
    assert_ran_in_p2p_on_the_free_gpu(
        cluster,
        cluster.submit("--gres=gpu:1 --gpu-mode=p2p", REPORT),
    );
    assert_ran_in_p2p_on_the_free_gpu(
        cluster,
        cluster.submit("--gres=gpu:1", &format!("srun --gpu-mode=p2p {REPORT}")),
    );
    assert_ran_in_p2p_on_the_free_gpu(cluster, cluster.submit_as("bob", "--gres=gpu:1", REPORT));
}

fn assert_refused_jobs_do_not_run(cluster: &Cluster) {
    let job = cluster.submit("--gres=gpu:1 --gpu-mode=prohibited", "echo ran");
    job.is_refused("does not allow prohibited");
}

/// Upgrades and then restarts slurmd, and tries all kinds of work after each.
fn upgrade_under_jobs(release: Release, install: &str, upgrade: &str) {
    let cluster = machine_with_the_first_release(release, install);
    switch_on_as_in(&format!("{}/source/README.md", first_release()), &cluster);
    let running = start_jobs(&cluster);
    let commands = [upgrade, "systemctl restart slurmd"];
    let queued: Vec<Job<'_>> = commands
        .iter()
        .map(|_| cluster.submit("--hold --gres=gpu:1 --gpu-mode=p2p", REPORT))
        .collect();
    for (command, queued) in commands.iter().zip(queued) {
        cluster.root(command).ok();
        assert_all_work_goes_on(&cluster, &running, queued);
        assert_refused_jobs_do_not_run(&cluster);
    }

    let version = env!("CARGO_PKG_VERSION");
    assert_ne!(version, "0.1.0");
    cluster
        .root("/proc/$(systemctl show -P MainPID prologd)/exe --version")
        .ok()
        .is(&format!("prologd {version}"));
    cluster.user("touch last").ok();
    for (minor, job) in running.iter().enumerate() {
        job.go().completes();
        assert_eq!(
            cluster.n1().story(job.id),
            [
                format!("apply ok {minor}:E>D"),
                format!("restore ok {minor}:D>E")
            ]
        );
    }
    cluster.assert_clean();
    cluster
        .root("gpu-mode doctor")
        .ok()
        .has("errors: 0, warnings: 0");
}

fn both_rpms_at_once(release: Release) {
    upgrade_under_jobs(release, "dnf install first/*.rpm", "dnf upgrade dist/*.rpm");
}

fn both_debs_at_once(release: Release) {
    upgrade_under_jobs(
        release,
        "dpkg -i first/*.deb",
        "dpkg -i --auto-deconfigure dist/*.deb",
    );
}

fn neither_package_is_upgraded_alone(release: Release) {
    let cluster =
        machine_with_the_first_release(release, "dpkg -i first/*.deb && dnf install first/*.rpm");
    for (upgrade, refusal) in [
        (
            "dnf upgrade --best dist/gpu-mode-[0-9]*.rpm",
            "conflicts with gpu-mode-spank <",
        ),
        (
            "dnf upgrade --best dist/gpu-mode-spank*.rpm",
            "conflicts with gpu-mode <",
        ),
        ("dpkg -i dist/gpu-mode_*.deb", "would break gpu-mode-spank,"),
        ("dpkg -i dist/gpu-mode-spank*.deb", "would break gpu-mode,"),
    ] {
        cluster.root(upgrade).fails().has(refusal);
    }
    cluster.root("gpu-mode --version").ok().is("gpu-mode 0.1.0");
}

/// A configuration that does not load keeps the upgrade from restarting prologd.
fn an_old_daemon_costs_no_node_and_no_restore(release: Release) {
    let cluster = machine_with_the_first_release(release, "dnf install first/*.rpm");
    switch_on_as_in(&format!("{}/source/README.md", first_release()), &cluster);
    let running = cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "hold").held();
    cluster
        .root("echo junk >>/etc/gpu-mode/prologd.toml; dnf upgrade dist/*.rpm")
        .ok()
        .has("the old prologd goes on");
    cluster
        .root("sed -i /junk/d /etc/gpu-mode/prologd.toml")
        .ok();

    let mismatch = "the running prologd is not of this program's version";
    cluster.root("gpu-mode doctor").fails().has(mismatch);
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", "echo ran")
        .is_sent_away(mismatch);
    cluster
        .submit("--gres=gpu:1", "modes")
        .completes()
        .is("DEEE");
    running.go().completes();

    cluster.root("systemctl restart prologd").ok();
    wait_until("the restore", || cluster.n1().modes() == "EEEE");
    cluster
        .submit("--gres=gpu:2 --gpu-mode=p2p", "modes")
        .completes()
        .is("DDEE");
    cluster.assert_clean();
}

fn a_deb_that_misplaced_the_plugin_is_put_right(release: Release) {
    let cluster = machine_with_the_first_release(release, "dpkg -i misplaced/*.deb");
    cluster
        .root("echo 'include /usr/share/gpu-mode/*.conf' >>/etc/slurm/plugstack.conf")
        .ok();
    cluster
        .user("sbatch --wrap true")
        .fails()
        .has("gpu_mode.so");

    cluster
        .root("dpkg -i --auto-deconfigure dist/*.deb && systemctl enable --now prologd && systemctl restart slurmd")
        .ok();
    assert!(!cluster.has_file(&misplaced_dir()));
    cluster
        .submit("--gres=gpu:2 --gpu-mode=p2p", "modes")
        .completes()
        .is("DDEE");
    cluster.assert_clean();
}

/// Puts the programs and the plugin of an installation in place, and restarts prologd.
fn switch_to(cluster: &Cluster, installation: &str) {
    copy_in(cluster, installation, "usr", "/");
    cluster.n1().stop_daemon("TERM");
    cluster.n1().start_daemon();
}

fn jobs_of_the_second_release_run_on_and_are_restored(release: Release) {
    let install = format!(
        "make -s install GLIBC=2.28 PREFIX=/usr DESTDIR=$out/installed {}",
        slurm_of(release)
    );
    let second = build(SECOND_RELEASE, &install).unwrap_or_else(|why| skip(&why));
    let cluster = with_mps(Spec::new(release)).start();
    let node = cluster.n1();
    switch_to(&cluster, &format!("{second}/installed"));
    node.restart_slurmd();
    cluster.root("gpu-mode --version").ok().is("gpu-mode 0.2.0");
    let report = "srun printenv SLURM_JOB_GPU_MODE";
    let with_mps = cluster
        .submit(MPS, &format!("hold; {report}; {TWO_RANKS}"))
        .held();
    let named = cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", &format!("hold; {report}"))
        .held();
    let stages = "srun --overlap --gpu-mode=p2p hold &
        until [ -e upgraded ]; do sleep 0.1; done
        srun --overlap --gpu-mode=exclusive echo ran; touch tried; wait
        srun --gpu-mode=exclusive printenv SLURM_JOB_GPU_MODE";
    let in_stage = cluster.submit("--gres=gpu:1", stages).held();
    let mps_daemon = node.root(DAEMONS).ok().text;

    switch_to(
        &cluster,
        &format!("{}/stage/{release}", target_dir().display()),
    );
    cluster
        .root("gpu-mode --version")
        .ok()
        .has(env!("CARGO_PKG_VERSION"));
    cluster.user("touch upgraded").ok();
    wait_until("the step that overlaps", || cluster.has_file("/work/tried"));
    in_stage
        .go()
        .completes()
        .has("for a step that is still running")
        .lacks_line("ran")
        .has("\nexclusive");
    node.restart_slurmd();
    named.go().completes().is("p2p");
    assert_eq!(node.story(named.id), ["apply ok 1:E>D", "restore ok 1:D>E"]);
    cluster
        .user(&format!("srun --jobid={} --overlap true", with_mps.id))
        .ok();
    node.root(DAEMONS).ok().is(&mps_daemon);
    with_mps.go().completes().is("mps\n2");
    assert_nothing_of_mps_is_left(&cluster);
}
