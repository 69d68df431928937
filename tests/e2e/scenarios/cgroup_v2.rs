//! A node as current distributions run it: systemd, only cgroup v2, and Slurm's units and ours.
//! Each test here boots a virtual machine, so one test does the work of several.

use e2e::{Cluster, Job, Release, Spec, skip, uuid, wait_until};

use crate::defence::check_misread_node;
use crate::mps::{check_binding, check_sharing, with_mps};
use crate::mps_harm::{check_recovery, check_signals};
use crate::races::check_wiped_run_folder;

scenarios![
    each_release: [
        a_node_with_device_limits_serves_jobs_steps_and_restarts,
        mps_lives_and_ends_with_its_job,
    ],
    one_release: [
        a_host_with_only_v2_runs_the_v1_tests_in_a_machine,
    ],
];

const CLEAN: &str = "errors: 0, warnings: 0";
const VISIBLE: &str = "nvidia-smi --query-gpu=uuid,compute_mode --format=csv,noheader";

fn a_node_with_device_limits_serves_jobs_steps_and_restarts(release: Release) {
    let cluster = Spec::new(release).minors([2, 3, 0, 1]).cgroup_v2().start();
    cluster
        .root("cat /proc/1/comm; stat -fc %T /sys/fs/cgroup; ! grep ' cgroup ' /proc/mounts")
        .ok()
        .is("systemd\ncgroup2fs");
    cluster.root("gpu-mode doctor").ok().has(CLEAN);

    // It holds /dev/nvidia0, which is NVML's GPU 2.
    let neighbour = cluster
        .submit_as("bob", "--gres=gpu:1", "hold; modes")
        .held();
    the_headline_job_sees_and_changes_only_its_gpus(&cluster);
    a_step_names_the_mode(&cluster);
    steps_that_run_the_helper_leave_no_cgroup(&cluster, neighbour);
    a_refused_job_does_not_run(&cluster);
    the_daemons_restart_under_a_job(&cluster);
    neighbour.go().completes().is("E");

    cluster.assert_clean();
    cluster.root("gpu-mode doctor").ok().has(CLEAN);
    cluster
        .root("systemctl is-active munge slurmctld slurmd prologd | uniq")
        .ok()
        .is("active");

    check_misread_node(&cluster);
    nothing_of_a_refusal_stays_in_slurmds_cgroup(&cluster);
    a_restart_after_a_wipe_serves_jobs(&cluster);
    doctor_starts_no_daemon(&cluster);
    a_slurmd_outside_systemd_keeps_its_limits(&cluster);
}

fn mps_lives_and_ends_with_its_job(release: Release) {
    if cfg!(target_arch = "aarch64") {
        skip("NVIDIA's MPS programs are not fetched for this machine");
    }
    let cluster = with_mps(Spec::new(release).minors([2, 3, 0, 1]).cgroup_v2())
        .set("KillWait", "6")
        .start();
    cluster
        .root("gpu-mode doctor")
        .ok()
        .has(CLEAN)
        .has("NVIDIA's programs are there");
    check_sharing(&cluster);
    check_binding(&cluster, [3, 0]);
    check_recovery(&cluster);
    check_signals(&cluster);
}

/// Before Slurm 25.05, a process that a task starts too early keeps the step's cgroups from being
/// removed.
fn steps_that_run_the_helper_leave_no_cgroup(cluster: &Cluster, running: Job<'_>) {
    let steps =
        "for mode in p2p exclusive p2p; do srun -n4 --overcommit --gpu-mode=$mode true; done";
    cluster.submit("--gres=gpu:1", steps).completes().is("");
    let steps_left = "find /sys/fs/cgroup -path '*slurmstepd.scope*' -name 'step_*' | wc -l";
    assert_eq!(running.field("State"), "RUNNING");
    wait_until("only the running job's script to have a cgroup", || {
        cluster.root(steps_left).ok().text == "1"
    });
}

fn nothing_of_a_refusal_stays_in_slurmds_cgroup(cluster: &Cluster) {
    let refused = "--gres=gpu:1 --gpu-mode=prohibited";
    cluster
        .submit(refused, "echo ran")
        .is_refused("does not allow prohibited");
    cluster
        .user(&format!("salloc {refused} true"))
        .fails()
        .has("does not allow prohibited");
    cluster.wait_until_idle();
    cluster
        .root("systemctl stop gpu-mode-reconcile.{timer,service}; pgrep -c gpu-mode")
        .exits(1)
        .is("0");
    cluster
        .root(
            "systemctl restart slurmd && systemctl start gpu-mode-reconcile.timer && gpu-mode \
             doctor",
        )
        .ok();
    cluster.assert_clean();
}

/// systemd still passes on its sockets, whose files are gone.
fn a_restart_after_a_wipe_serves_jobs(cluster: &Cluster) {
    check_wiped_run_folder(cluster, &|| {});
    cluster.root("systemctl restart prologd").ok();
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", "modes")
        .completes()
        .is("D");
    cluster
        .root("systemctl restart prologd.socket prologd.service slurmd")
        .ok();
}

fn doctor_starts_no_daemon(cluster: &Cluster) {
    cluster
        .root(
            "for unit in gpu-mode-reconcile.{timer,service} prologd.service; do systemctl stop \
             $unit; done",
        )
        .ok();
    cluster
        .root("gpu-mode doctor")
        .ok()
        .has("prologd is stopped until the next request");
    cluster
        .root("systemctl is-active prologd.socket prologd.service")
        .ok()
        .is("active\ninactive");
}

fn a_slurmd_outside_systemd_keeps_its_limits(cluster: &Cluster) {
    cluster
        .root("systemctl stop slurmd; systemctl start prologd; start slurmd -D")
        .ok();
    wait_until("doctor to find slurmd", || {
        cluster.root("gpu-mode doctor").succeeded()
    });
    let group = "/sys/fs/cgroup$(cut -d: -f3 /proc/$(</run/slurmd.started)/cgroup)";
    cluster
        .root(&format!("echo 800M >{group}/memory.max; gpu-mode doctor"))
        .ok();
    cluster
        .root(&format!("cat {group}/memory.max"))
        .ok()
        .is("838860800");
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", "modes")
        .completes()
        .is("D");
}

fn the_headline_job_sees_and_changes_only_its_gpus(cluster: &Cluster) {
    let job = cluster
        .submit(
            "-n2 --gres=gpu:2 --gpu-mode=p2p",
            &format!("{VISIBLE}; hold; srun open-gpus"),
        )
        .held();
    assert_eq!(cluster.n1().modes(), "DEED");
    let (first, second) = (uuid("n1", 0), uuid("n1", 3));
    job.go().completes().is(&format!(
        "{first}, Default\n{second}, Default\nopened 2 GPUs\nopened 2 GPUs"
    ));
    assert_eq!(
        cluster.n1().story(job.id),
        ["apply ok 1:E>D 2:E>D", "restore ok 1:D>E 2:D>E"]
    );
}

fn a_step_names_the_mode(cluster: &Cluster) {
    let job = cluster.submit(
        "--gres=gpu:1",
        "modes; srun --gpu-mode=p2p modes; ssh n1 modes",
    );
    job.completes().is("E\nD\nEEED");
    assert_eq!(
        cluster.n1().story(job.id),
        ["apply ok 1:E>D", "restore ok 1:D>E"]
    );
}

fn a_refused_job_does_not_run(cluster: &Cluster) {
    let job = cluster.submit("--gres=gpu:1 --gpu-mode=prohibited", "echo ran");
    job.is_refused("does not allow prohibited");
    assert_eq!(cluster.n1().story(job.id), ["refuse refused"]);
}

fn the_daemons_restart_under_a_job(cluster: &Cluster) {
    let job = cluster
        .submit("--gres=gpu:2 --gpu-mode=p2p", "hold; srun modes")
        .held();
    let ids = || {
        cluster
            .root("systemctl show -P MainPID slurmd prologd")
            .ok()
            .text
    };
    let before = ids();
    cluster.root("systemctl restart prologd slurmd").ok();
    let after = ids();
    assert!(
        after
            .split_whitespace()
            .all(|id| id != "0" && !before.lines().any(|old| old == id)),
        "{before} {after}"
    );
    // slurmd logs its hardware when it registers with the controller.
    let slurmd_log = "journalctl _PID=$(systemctl show -P MainPID slurmd)";
    wait_until("slurmd", || {
        cluster.root(slurmd_log).ok().text.contains("Uptime=")
    });
    assert_eq!(cluster.n1().modes(), "DEED");
    job.go().completes().is("DD");
    assert_eq!(
        cluster.n1().story(job.id),
        ["apply ok 1:E>D 2:E>D", "restore ok 1:D>E 2:D>E"]
    );
}

/// Takes, on any host, the way that each test with device limits takes on a host that lacks cgroup
/// v1.
fn a_host_with_only_v2_runs_the_v1_tests_in_a_machine(release: Release) {
    e2e::machine::move_to_v1_machine();
    let cluster = Spec::new(release).minors([2, 3, 0, 1]).confined().start();
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", VISIBLE)
        .completes()
        .is(&format!("{}, Default", uuid("n1", 2)));
    cluster.assert_clean();
}
