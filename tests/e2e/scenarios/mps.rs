//! `--gpu-mode=mps`, with NVIDIA's real control daemon. CUDA, and so the MPS server, is simulated.

use e2e::{Cluster, Node, Release, Spec, documented, skip, uuid, wait_until};

use crate::doctor::finds;
use crate::hook_scripts::{wait_for_restore, with_hook_scripts};

scenarios![
    each_release: [
        two_ranks_share_an_exclusive_gpu_only_with_mps,
        each_task_reaches_the_gpu_that_it_is_bound_to,
        it_needs_neither_contain_nor_cgroups,
        a_task_prolog_and_epilog_are_told_of_the_daemon,
        a_daemon_that_does_not_start_refuses_the_job,
        it_works_with_run_in_job,
    ],
    one_release: [
        slurms_numbers_stay_where_they_mean_the_same,
        a_step_does_not_keep_the_gpu_of_the_task_that_started_it,
        tasks_that_may_share_still_get_their_own_gpu,
        without_a_device_cgroup_gpus_go_by_position,
        it_is_off_until_a_rule_allows_it_and_can_be_a_default,
        a_node_that_lacks_something_names_the_fix,
        a_share_of_a_gpu_cannot_have_it,
        the_selftest_proves_it,
    ],
];

pub const ALLOW: &str = "[[rule]]\nallow = ['p2p', 'exclusive', 'mps']\n";
pub const MPS: &str = "--gres=gpu:1 --gpu-mode=mps";
/// Prints `2` if both have got onto the job's GPUs.
pub const TWO_RANKS: &str = "srun -n2 --overcommit open-gpus 2>&1 | grep -c ^opened";
pub const DAEMONS: &str = "pgrep -f '^/usr/bin/nvidia-cuda-mps-control -[df]'";

pub fn with_mps(spec: Spec) -> Spec {
    spec.confined()
        .set("PrologFlags", "Alloc,Contain")
        .config(ALLOW)
        .prepare(&format!("echo '{}' >>/etc/pam.d/sshd", pam_line().trim()))
}

pub fn pam_line() -> String {
    documented("docs/admin-guide.md", "MPS in ssh logins")
}

#[track_caller]
pub fn assert_nothing_of_mps_is_left(cluster: &Cluster) {
    cluster.assert_clean();
    // A daemon that has ended is a zombie until the first process has reaped it.
    for name in ["nvidia-cuda-mps", "gpu-mode-mps"] {
        assert_eq!(cluster.processes(&format!("-r R,S,D,T {name}")), [""; 0]);
    }
    for node in cluster.nodes() {
        node.root("[ ! -e /run/gpu-mode-mps ] || ls -A /run/gpu-mode-mps; find /dev/shm -name 'gpu-mode-mps-*' ! -name '*.*'; sed -n /gpu-mode-mps/p /proc/self/mountinfo")
            .ok()
            .is("");
    }
}

/// The daemon is alice's, in no step's cgroup, and has nothing of slurmstepd's. What is in its cgroups
/// can open only the job's GPU.
fn check_the_daemon(node: Node<'_>, gpus: &str) {
    let script = format!(
        r"daemon=$({DAEMONS}); cd /proc/$daemon; stat -c %U .; cat oom_score_adj
        grep -a -z CUDA_VISIBLE environ | tr '\0' '\n'
        sed -n /step_/p cgroup; readlink fd/* | sed -En '\,slurm|/run/gpu-mode,p'
        homes=$(grep -rlx --include=cgroup.procs $daemon /sys/fs/cgroup)
        (for list in $homes; do echo $BASHPID >$list; done; modes)"
    );
    node.root(&script)
        .ok()
        .is(&format!("alice\n0\nCUDA_VISIBLE_DEVICES={gpus}\nE"));
}

/// The job gets /dev/nvidia0, which is NVML's GPU 2.
pub fn check_sharing(cluster: &Cluster) {
    let node = cluster.n1();
    cluster
        .submit(
            "--gres=gpu:1 --gpu-mode=exclusive",
            &format!("{TWO_RANKS}; true"),
        )
        .completes()
        .is("1");
    node.root("nvidia-smi -i 2 -c DEFAULT").ok();
    let script = format!(
        "hold; {TWO_RANKS}; srun --export=NONE /usr/bin/env | grep -E 'MPS|JOB_GPU_MODE' | sort; \
         /usr/local/bin/modes"
    );
    let job = cluster.submit(MPS, &script).held();
    check_the_daemon(node, &uuid("n1", 2));
    let daemon = cluster.root(DAEMONS).ok().text;
    node.root("gpu-mode status").ok().has(" mps ");
    let folder = format!("/dev/shm/gpu-mode-mps-{}", job.id);
    job.go().completes().is(&format!("2\nAPPTAINERENV_CUDA_MPS_PIPE_DIRECTORY={folder}/pipe\nCUDA_MPS_LOG_DIRECTORY={folder}/log\nCUDA_MPS_PIPE_DIRECTORY={folder}/pipe\nSLURM_JOB_GPU_MODE=mps\nE"));
    assert!(daemon.parse::<u32>().is_ok(), "{daemon}");
    assert_eq!(node.story(job.id), ["apply ok 0:D>E", "restore ok 0:E>D"]);
    assert_eq!(node.records_of(job.id)[0]["mode"], "mps");
    node.root("nvidia-smi -i 2 -c EXCLUSIVE_PROCESS").ok();
    assert_nothing_of_mps_is_left(cluster);
    // slurmstepd removes its cgroups after it has reported the end of its step.
    wait_until("the job's cgroups to go", || {
        node.root("find /sys/fs/cgroup -name 'step_*' -o -name 'job_*' -o -name gpu_mode_mps")
            .result()
            .is_ok_and(|found| found.text.is_empty())
    });
}

fn two_ranks_share_an_exclusive_gpu_only_with_mps(release: Release) {
    let cluster = with_mps(Spec::new(release).minors([2, 3, 0, 1])).start();
    check_sharing(&cluster);
    cluster
        .user(&format!(
            "srun {MPS} -n2 --export=NONE /usr/local/bin/open-gpus"
        ))
        .ok()
        .is("opened 1 GPUs\nopened 1 GPUs");
    // So many that the daemon is busy when some of them ask.
    let many = "srun --overcommit -n40 open-gpus | grep -c opened";
    cluster.submit(MPS, many).completes().is("40");

    let outer = cluster.submit(
        MPS,
        "sbatch -Q -o inner --gres=gpu:1 --wrap 'env | grep -Ec \"^\\w*(MPS|GPU_MODE)\"; open-gpus'",
    );
    outer.completes();
    assert_eq!(cluster.job(outer.id + 1).end(), "COMPLETED");
    assert_eq!(cluster.read("/work/inner"), "0\nopened 1 GPUs\n");
    assert_nothing_of_mps_is_left(&cluster);
}

/// A neighbour has Slurm's first GPU, and the job the next two.
pub fn check_binding(cluster: &Cluster, gpus: [usize; 2]) {
    let neighbour = cluster.submit_as("bob", "--gres=gpu:1", "hold").held();
    let which = "sh -c 'echo $SLURM_PROCID $(open-gpus --which)' | sort";
    let script = format!("srun --gpus-per-task=1 {which}; srun -n1 --gpus=2 {which}");
    let [first, second] = gpus.map(|index| uuid("n1", index));
    let mut both = [first.as_str(), second.as_str()];
    both.sort_unstable();
    let expected = format!(
        "0 opened 1 GPUs {first}\n1 opened 1 GPUs {second}\n0 opened 2 GPUs {}",
        both.join(" ")
    );
    cluster
        .submit("-n2 --gpus=2 --gpu-mode=mps", &script)
        .completes()
        .is(&expected);
    neighbour.go().completes();
    assert_nothing_of_mps_is_left(cluster);
}

fn each_task_reaches_the_gpu_that_it_is_bound_to(release: Release) {
    check_binding(
        &with_mps(Spec::new(release).minors([2, 3, 0, 1])).start(),
        [3, 0],
    );
}

/// The device cgroup admits both GPUs, and only the variable binds a task.
fn tasks_that_may_share_still_get_their_own_gpu(release: Release) {
    let cluster = with_mps(Spec::new(release).minors([2, 3, 0, 1])).start();
    let neighbour = cluster.submit_as("bob", "--gres=gpu:1", "hold").held();
    let step = "srun -n2 --gpus=2 --gpus-per-task=1 --gres-flags=allow-task-sharing sh -c 'echo \
                $SLURM_PROCID $(open-gpus --which)' | sort";
    let [with_mps, with_p2p] = ["mps", "p2p"].map(|mode| {
        cluster
            .submit(&format!("-n3 --gpus=3 --gpu-mode={mode}"), step)
            .completes()
            .text
    });
    assert_eq!(
        (with_mps.matches("opened 1 GPUs").count(), &with_mps),
        (2, &with_p2p)
    );
    neighbour.go().completes();
}

fn without_a_device_cgroup_gpus_go_by_position(release: Release) {
    check_binding(
        &with_mps(Spec::new(release).minors([2, 3, 0, 1]))
            .set("TaskPlugin", "task/none")
            .start(),
        [1, 2],
    );
}

fn slurms_numbers_stay_where_they_mean_the_same(release: Release) {
    let cluster = with_mps(Spec::new(release).minors([2, 3, 0, 1])).start();
    let neighbour = cluster.submit_as("bob", "--gres=gpu:1", "hold").held();
    let script = "printenv CUDA_VISIBLE_DEVICES; srun -n1 --gpus=2 printenv CUDA_VISIBLE_DEVICES
        srun -n2 --gpus-per-task=1 printenv CUDA_VISIBLE_DEVICES | sort";
    // The job has NVML's GPUs 0 and 3. A task that can open only the latter is told that it is 0.
    cluster
        .submit("-n2 --gpus=2 --gpu-mode=mps", script)
        .completes()
        .is(&format!("0,1\n0,1\n0\n{}", uuid("n1", 3)));
    neighbour.go().completes();
}

/// The second task has its GPU by UUID, and starts a step in which Slurm's numbers are right.
fn a_step_does_not_keep_the_gpu_of_the_task_that_started_it(release: Release) {
    let cluster = with_mps(Spec::new(release)).start();
    let show = "sh -c 'echo ${APPTAINERENV_CUDA_VISIBLE_DEVICES-none}'";
    let task = format!(
        "[ $SLURM_PROCID = 1 ] || exit 0; {show}
        srun --overlap -n1 --gpus=2 --gpus-per-task=2 --gpu-bind=none {show}"
    );
    cluster.write("/work/task", &task);
    cluster
        .submit(
            "-n2 --gpus=2 --gpu-mode=mps",
            "srun --overlap --gpus-per-task=1 bash task",
        )
        .completes()
        .is(&format!("{}\nnone", uuid("n1", 1)));
}

fn a_task_prolog_and_epilog_are_told_of_the_daemon(release: Release) {
    let hook = "#!/bin/sh\necho $CUDA_MPS_PIPE_DIRECTORY >>/work/seen\n";
    let cluster = with_mps(Spec::new(release))
        .file("/usr/local/bin/hook", hook)
        .start();
    let hooks = "--task-prolog=/usr/local/bin/hook --task-epilog=/usr/local/bin/hook";
    cluster.user(&format!("srun {MPS} {hooks} true")).ok();
    assert_nothing_of_mps_is_left(&cluster);
    assert_eq!(
        cluster.read("/work/seen"),
        "/dev/shm/gpu-mode-mps-1/pipe\n".repeat(2)
    );
}

fn it_needs_neither_contain_nor_cgroups(release: Release) {
    let cluster = Spec::new(release).config(ALLOW).start();
    let script = format!("salloc -Q {MPS} sh -c \"{TWO_RANKS}; {DAEMONS} | wc -l\"");
    cluster.user(&script).ok().is("2\n1");
    assert_nothing_of_mps_is_left(&cluster);
}

/// The program then runs, and does not start a daemon.
pub const BREAK_THE_DAEMON: &str = r#"printf '#!/bin/sh\n[ $1 = -h ] || { echo out of luck; exit 1; }' >/work/broken
    chmod 755 /work/broken; mount --bind /work/broken /usr/bin/nvidia-cuda-mps-control"#;
const BREAK_THE_PROGRAM: &str = "mount --bind /usr/bin/false /usr/bin/nvidia-cuda-mps-control";

fn a_daemon_that_does_not_start_refuses_the_job(release: Release) {
    let cluster = with_mps(Spec::new(release).two_nodes()).start();
    let words = "n1: this job's MPS daemon does not start: out of luck";
    cluster.n1().root(BREAK_THE_DAEMON).ok();
    cluster
        .submit(&format!("-N2 {MPS}"), "echo ran")
        .is_sent_away(words);
    assert_eq!(
        cluster.n1().story(1),
        ["apply ok 0:E>E", "refuse refused", "restore ok 0:E>E"]
    );
    cluster
        .user(&format!("srun -w n1 {MPS} echo ran"))
        .fails()
        .has_once(words)
        .lacks_line("ran");

    cluster.node("n2").root(BREAK_THE_PROGRAM).ok();
    cluster
        .submit(&format!("-N2 {MPS}"), "echo ran")
        .is_sent_away("n2: mps needs nvidia-cuda-mps-control, which does not run");
    assert_nothing_of_mps_is_left(&cluster);
}

fn it_works_with_run_in_job(release: Release) {
    if release == "22.05" {
        skip("this release has no PrologFlags=RunInJob");
    }
    let cluster = with_hook_scripts(with_mps(Spec::new(release)))
        .set("PrologFlags", "Alloc,RunInJob")
        .start();
    let script = format!("salloc {MPS} sh -c \"{TWO_RANKS}; {DAEMONS} | wc -l\"");
    cluster.user(&script).ok().is("2\n1");
    wait_for_restore(&cluster, 1);
    assert_nothing_of_mps_is_left(&cluster);
}

fn it_is_off_until_a_rule_allows_it_and_can_be_a_default(release: Release) {
    let cluster = with_mps(Spec::new(release))
        .config("metrics_path = '/work/prom'")
        .start();
    let node = cluster.n1();
    cluster
        .submit(MPS, "echo ran")
        .is_refused("does not allow mps");
    node.root("gpu-mode doctor --strict && ! ls /run/gpu-mode-mps")
        .ok()
        .has("errors: 0")
        .lacks(" mps ");

    node.reconfigure(ALLOW);
    cluster
        .submit("--gres=gpu:1", "srun --gpu-mode=mps echo ran; true")
        .completes()
        .has("give --gpu-mode=mps to sbatch or salloc")
        .lacks_line("ran");

    node.reconfigure(&format!(
        "metrics_path = '/work/prom'\n{ALLOW}default = 'mps'"
    ));
    node.root("gpu-mode explain")
        .ok()
        .has("the job gets mps; it may name p2p, exclusive, mps");
    let job = cluster
        .submit(
            "--gres=gpu:2",
            &format!("hold; srun --gpu-mode=p2p echo ran; srun --gpu-mode=mps true && {TWO_RANKS}"),
        )
        .held();
    cluster.wait_for_text("/work/prom", "gpu_mode_mps_gpus 2\n");
    assert_eq!(
        node.root("gpu-mode status --json").ok().json()["gpus"][0]["job_mode"],
        "mps"
    );
    assert!(
        job.go()
            .completes()
            .has("in mps mode until it ends")
            .lacks_line("ran")
            .text
            .ends_with("\n2")
    );

    let script = format!("hold; srun --gpu-mode=p2p echo ran; {TWO_RANKS}");
    let job = cluster.submit("--gres=gpu:2", &script).held();
    node.stop_daemon("TERM");
    let output = job.go().completes();
    assert!(output.text.ends_with("\n2"), "{}", output.text);
    output.has("in mps mode until it ends").lacks_line("ran");
    node.start_daemon();

    node.root(BREAK_THE_DAEMON).ok();
    cluster
        .submit("--gres=gpu:1", "echo ran")
        .is_sent_away("MPS daemon does not start");
    assert_nothing_of_mps_is_left(&cluster);
}

fn a_node_that_lacks_something_names_the_fix(release: Release) {
    let cluster = with_mps(Spec::new(release))
        .set("Prolog", "/etc/slurm/prolog.sh")
        .file("/etc/slurm/prolog.sh", "#!/bin/sh\n")
        .start();
    cluster.n1().root("gpu-mode doctor --strict").ok();
    let for_gres_mps =
        "echo 'echo quit | $DIR/nvidia-cuda-mps-control || :' >>/etc/slurm/prolog.sh";
    finds(
        &cluster,
        for_gres_mps,
        "warning",
        "Prolog: /etc/slurm/prolog.sh looks after MPS",
        "keep that script off",
    );
    let no_module = "sed -i '/pam_gpu_mode/s/^/#/' /etc/pam.d/sshd";
    finds(
        &cluster,
        no_module,
        "warning",
        "ssh logins",
        pam_line().trim(),
    );

    let fix = "install NVIDIA's MPS programs";
    finds(
        &cluster,
        "rm /usr/sbin/nvidia-cuda-mps-server",
        "error",
        "mps needs",
        fix,
    );
    cluster.submit(MPS, "echo ran").is_sent_away(fix);
    assert_eq!(cluster.n1().story(1), ["refuse refused"]);
    assert_nothing_of_mps_is_left(&cluster);
}

fn a_share_of_a_gpu_cannot_have_it(release: Release) {
    let spec = with_mps(Spec::new(release)).set("GresTypes", "gpu,shard");
    let cluster = spec
        .gres(
            "gpu:4,shard:8",
            "Name=gpu File=/dev/nvidia[0-3]\nName=shard Count=8",
        )
        .start();
    cluster
        .submit("--gres=shard:1 --gpu-mode=mps", "echo ran")
        .is_refused("ask for a whole GPU");
    cluster.submit(MPS, TWO_RANKS).completes().is("2");
    assert_nothing_of_mps_is_left(&cluster);
}

fn the_selftest_proves_it(release: Release) {
    let cluster = Spec::new(release).minors([2, 3, 0, 1]).start();
    let node = cluster.n1();
    node.root("nvidia-smi -i 1 -c DEFAULT").ok();
    let report = node
        .root("gpu-mode selftest --mps")
        .ok()
        .has(&format!("admitted on {}", uuid("n1", 1)));
    assert_eq!(report.text.matches("passed").count(), 5, "{}", report.text);
    assert_eq!(node.modes(), "EDEE");

    node.switch("cuda-ignores-mps", "");
    node.root("gpu-mode selftest --mps")
        .fails()
        .has("FAILED  first admitted, second refused");
    node.root("rm /usr/sbin/nvidia-cuda-mps-server; gpu-mode selftest --mps")
        .fails()
        .has("install NVIDIA's MPS programs");
    node.root("nvidia-smi -i 1 -c EXCLUSIVE_PROCESS").ok();
    assert_nothing_of_mps_is_left(&cluster);
}
