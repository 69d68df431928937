//! `mps` reaches every process of the job: logins, private folders, and scripts with a daemon of their
//! own.

use e2e::{Cluster, Release, Spec, host, root, skip};

use crate::mps::{
    ALLOW, DAEMONS, MPS, TWO_RANKS, assert_nothing_of_mps_is_left, pam_line, with_mps,
};

scenarios![
    each_release: [
        a_job_container_has_one_daemon_on_each_node,
        a_sites_private_folders_have_one_daemon,
        a_pid_namespace_has_one_daemon,
    ],
    one_release: [
        an_adopted_login_has_it_in_any_shell,
        a_login_that_is_not_adopted_has_it_too,
        without_pam_a_line_in_bashrc_leads_a_login_to_it,
        a_task_with_another_dev_shm_is_refused,
        a_script_with_its_own_daemon_runs_or_is_told,
    ],
];

const LOGIN: &str = "'echo mode=$SLURM_JOB_GPU_MODE; open-gpus --twice'";
const SERVED: &str = "mode=mps\nopened 1 GPUs\nopened 1 GPUs";
const ADOPT: &str = "account required pam_slurm_adopt.so";

/// Alice's shell reads no file of its own for a command.
fn with_pam(spec: Spec, account_line: &str) -> Spec {
    let stack = format!(
        "auth required pam_permit.so\n{account_line}\nsession required pam_permit.so\n{}",
        pam_line()
    );
    spec.file("/etc/ssh/sshd_config.d/pam.conf", "UsePAM yes\n")
        .prepare(&format!("echo '{stack}' >/etc/pam.d/sshd"))
        .prepare("sed -i '/^alice/s,/bin/bash,/bin/dash,' /etc/passwd")
}

fn count_daemons(cluster: &Cluster) -> usize {
    cluster.root(DAEMONS).ok().text.lines().count()
}

fn with_job_container(spec: Spec, release: Release) -> Spec {
    let (key, plugin) = match release {
        "26.05" => ("NamespaceType", "namespace/tmpfs"),
        _ => ("JobContainerType", "job_container/tmpfs"),
    };
    let conf = "AutoBasePath=true\nNodeName=n1 BasePath=/var/spool/containers-n1\nNodeName=n2 \
                BasePath=/var/spool/containers-n2\n";
    spec.set(key, plugin)
        .file("/etc/slurm/job_container.conf", conf)
}

/// The script and two steps have the one daemon, which sees the script's `/dev/shm`.
fn check_one_daemon(cluster: &Cluster) {
    let script = format!(
        "touch /dev/shm/of-the-job; {TWO_RANKS}; {TWO_RANKS}; open-gpus --twice | grep -c ^opened; hold"
    );
    let job = cluster.submit(&format!("-w n1 {MPS}"), &script).held();
    assert_eq!(count_daemons(cluster), 1);
    let seen = format!("ls /proc/$({DAEMONS})/root/dev/shm/of-the-job && ! ls /dev/shm/of-the-job");
    cluster.n1().root(&seen).ok();
    job.go().completes().is("2\n2\n2");
    assert_nothing_of_mps_is_left(cluster);
}

fn a_job_container_has_one_daemon_on_each_node(release: Release) {
    let spec = with_job_container(with_mps(Spec::new(release).two_nodes()), release);
    let cluster = spec.start();
    check_one_daemon(&cluster);
    let script = "srun -n4 --overcommit open-gpus | grep -c ^opened; hold";
    let job = cluster.submit(&format!("-N2 {MPS}"), script).held();
    assert_eq!(count_daemons(&cluster), 2);
    job.go().completes().is("4");
    assert_nothing_of_mps_is_left(&cluster);
}

fn a_pid_namespace_has_one_daemon(release: Release) {
    if release < "25.11" {
        skip("this release has no namespace/linux");
    }
    let conf = "defaults:\n  auto_base_path: true\n  base_path: /var/spool/namespaces\n  clone_ns_flags: [CLONE_NEWPID]\n";
    let cluster = with_mps(Spec::new(release))
        .set("NamespaceType", "namespace/linux")
        .file("/etc/slurm/namespace.yaml", conf)
        .start();
    let own_ids = "readlink /proc/self/ns/pid";
    let in_job = cluster.submit(MPS, own_ids).completes();
    assert_ne!(in_job.text, cluster.n1().root(own_ids).ok().text);
    check_one_daemon(&cluster);
}

/// Lists a SPANK plugin after ours that runs `mount` in a new namespace for each step but the extern.
fn add_private_folders(cluster: &Cluster, release: Release, mount: &str) {
    let source = format!(
        r#"#define _GNU_SOURCE
        #include <sched.h>
        #include <stdint.h>
        #include <stdio.h>
        #include <sys/mount.h>
        #include <sys/stat.h>
        #include <slurm/spank.h>
        SPANK_PLUGIN(private, 1);
        int slurm_spank_init_post_opt(spank_t spank, int count, char **words) {{
            uint32_t job, step;
            char folder[64];
            if (!spank_remote(spank)) return 0;
            spank_get_item(spank, S_JOB_ID, &job);
            spank_get_item(spank, S_JOB_STEPID, &step);
            if (step == 0xfffffffc) return 0;
            snprintf(folder, sizeof folder, "/var/tmp/shm-%u", job);
            mkdir(folder, 0700);
            chmod(folder, 01777);
            return unshare(CLONE_NEWNS) || {mount} ? -1 : 0;
        }}"#
    );
    cluster.write("/work/private.c", &source);
    host(&format!(
        "cd {} && gcc -shared -fPIC -idirafter {}/usr/include -o private.so private.c",
        cluster.path("/work").display(),
        root(release).display()
    ))
    .ok();
    cluster
        .root("echo required /work/private.so >>/etc/slurm/plugstack.conf")
        .ok();
}

fn a_sites_private_folders_have_one_daemon(release: Release) {
    let cluster = with_mps(Spec::new(release)).start();
    add_private_folders(
        &cluster,
        release,
        r#"mount(folder, "/dev/shm", 0, MS_BIND, 0)"#,
    );
    check_one_daemon(&cluster);

    let job = cluster.submit(MPS, "hold").held();
    cluster
        .n1()
        .as_user("alice", "gpu-mode mps-env")
        .fails()
        .has("this login has another /dev/shm");
    job.go().completes();
}

fn a_task_with_another_dev_shm_is_refused(release: Release) {
    let cluster = with_mps(Spec::new(release)).start();
    add_private_folders(
        &cluster,
        release,
        r#"mount("new", "/dev/shm", "tmpfs", 0, 0)"#,
    );
    let script = "srun echo ran; open-gpus --twice | grep -c ^opened";
    cluster
        .submit(MPS, script)
        .completes()
        .has("n1: this task has another /dev/shm than the job's MPS daemon")
        .lacks_line("ran")
        .has("\n2");
    cluster.wait_for_syslog("job 1: this task has another /dev/shm");
    assert_nothing_of_mps_is_left(&cluster);
}

/// No step of the job comes to n2.
fn an_adopted_login_has_it_in_any_shell(release: Release) {
    let spec = with_job_container(with_mps(Spec::new(release).two_nodes()), release);
    let cluster = with_pam(spec, ADOPT).start();
    let job = cluster.submit(&format!("-N2 {MPS}"), "hold").held();
    for node in ["n2", "n2", "n1"] {
        cluster.user(&format!("ssh {node} {LOGIN}")).ok().is(SERVED);
    }
    assert_eq!(count_daemons(&cluster), 2);

    job.go().completes();

    let bobs = cluster
        .submit_as("bob", &format!("-w n2 {MPS}"), "hold")
        .held();
    let other = cluster.submit("-w n2 --gres=gpu:1", "hold").held();
    cluster
        .user("ssh n2 env")
        .ok()
        .has(&format!("SLURM_JOB_ID={}", other.id))
        .lacks("MPS")
        .lacks("GPU_MODE");
    other.go().completes();
    bobs.go().completes();
    assert_nothing_of_mps_is_left(&cluster);
}

fn a_login_that_is_not_adopted_has_it_too(release: Release) {
    let spec = Spec::new(release)
        .two_nodes()
        .config(ALLOW)
        .ready_for_open_mpi();
    let cluster = with_pam(spec, "account required pam_permit.so").start();
    let without_job = cluster.user("ssh n2 env | grep -v ^SSH").ok().text;
    // mpirun sometimes adds warnings of its own.
    let script = "mpirun --prtemca plm ssh -n 4 open-gpus |& grep -c ^opened; hold";
    let job = cluster
        .submit(
            "-N2 --ntasks-per-node=2 --gres=gpu:1 --gpu-mode=mps",
            script,
        )
        .held();
    job.output().is("4");
    cluster.user(&format!("ssh n2 {LOGIN}")).ok().is(SERVED);
    cluster
        .n1()
        .as_user("bob", "ssh n2 env")
        .ok()
        .has("USER=bob")
        .lacks("MPS");
    job.go().completes();
    assert_nothing_of_mps_is_left(&cluster);
    cluster
        .user("ssh n2 env | grep -v ^SSH")
        .ok()
        .is(&without_job);
}

fn without_pam_a_line_in_bashrc_leads_a_login_to_it(release: Release) {
    let cluster = Spec::new(release)
        .two_nodes()
        .config(ALLOW)
        .file("/etc/ssh/sshd_config.d/pam.conf", "UsePAM no\n")
        .file("/etc/bash.bashrc", "eval \"$(gpu-mode mps-env)\"\n")
        .start();
    cluster.user("ssh n2 echo no job").ok().is("no job");
    let job = cluster.submit(&format!("-N2 {MPS}"), "hold").held();
    cluster.user(&format!("ssh n2 {LOGIN}")).ok().is(SERVED);
    job.go().completes();
    assert_nothing_of_mps_is_left(&cluster);
}

fn a_script_with_its_own_daemon_runs_or_is_told(release: Release) {
    let cluster = with_mps(Spec::new(release))
        .config(&format!("{ALLOW}default = 'mps'"))
        .start();
    let told = "take out the nvidia-cuda-mps-control lines";
    let submit = |script: &str| cluster.submit("--gres=gpu:1", script);
    let bare = submit("set -e\nnvidia-cuda-mps-control -d");
    assert_eq!(bare.end(), "FAILED");
    bare.output().has_once(told);

    let quit = "echo quit | nvidia-cuda-mps-control; while pgrep -r R,S,D nvidia-cuda-mps; do sleep 0.05; done >/dev/null";
    let afresh =
        format!("set -e; {quit}; nvidia-cuda-mps-control -d; {TWO_RANKS}; {quit}; {TWO_RANKS}");
    submit(&afresh).completes().has_once(told).has("\n2\n2");

    let own = "export CUDA_MPS_PIPE_DIRECTORY=/work/pipe CUDA_MPS_LOG_DIRECTORY=/work";
    let in_own_folder = format!(
        "set -e; {own}; nvidia-cuda-mps-control -d; srun env | grep MPS | sort; {TWO_RANKS}
        echo quit | nvidia-cuda-mps-control"
    );
    submit(&in_own_folder)
        .completes()
        .has_once("gpu-mode:")
        .has("\nCUDA_MPS_LOG_DIRECTORY=/work\nCUDA_MPS_PIPE_DIRECTORY=/work/pipe\n2");

    submit(&format!(
        "{own}/log; srun -n2 --overcommit printenv CUDA_MPS_PIPE_DIRECTORY"
    ))
    .completes()
    .has_once("no MPS daemon is in your CUDA_MPS_PIPE_DIRECTORY")
    .has("/work/pipe\n");
    assert_nothing_of_mps_is_left(&cluster);
}
