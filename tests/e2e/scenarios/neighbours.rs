//! The real programs that sites run beside gpu-mode: Open MPI, pam_slurm_adopt and
//! `job_container/tmpfs`.

use e2e::{Release, Spec, uuid};

scenarios![
    one_release: [
        mpirun_needs_the_option_with_its_slurm_launcher,
        mpirun_needs_the_option_with_its_ssh_launcher,
        an_adopted_login_has_the_jobs_gpus_in_its_mode,
        a_job_container_gets_job_and_step_modes_and_refusals,
    ],
];

/// Two ranks on each of two nodes each open all their node's GPUs. Returns how many logins n2's
/// sshd accepted.
fn mpirun_over_two_nodes(release: Release, launcher: &str) -> usize {
    let cluster = Spec::new(release).two_nodes().ready_for_open_mpi().start();
    let job = "-N2 --ntasks-per-node=2 --gres=gpu:4";
    let mpirun = format!("mpirun --prtemca plm {launcher} -np 4");
    let script = format!(
        "set -o pipefail; {mpirun} sh -c 'said=$(open-gpus); ended=$?; echo $(hostname) $said; \
         exit $ended' | sort"
    );

    let without = cluster.submit(job, &format!("{mpirun} open-gpus"));
    without.stop_at_error("all CUDA-capable devices are busy or unavailable");

    let with = cluster.submit(&format!("{job} --gpu-mode=p2p"), &script);
    // mpirun sometimes adds warnings of its own.
    let output = with.completes().text;
    let ranks: Vec<&str> = output
        .lines()
        .filter(|line| line.starts_with("n1 ") || line.starts_with("n2 "))
        .collect();
    assert_eq!(
        ranks,
        [
            "n1 opened 4 GPUs",
            "n1 opened 4 GPUs",
            "n2 opened 4 GPUs",
            "n2 opened 4 GPUs"
        ],
        "{output}"
    );
    cluster.assert_clean();
    cluster
        .node("n2")
        .read("/var/log/sshd.out")
        .matches("Accepted publickey for alice")
        .count()
}

fn mpirun_needs_the_option_with_its_slurm_launcher(release: Release) {
    assert_eq!(mpirun_over_two_nodes(release, "slurm"), 0);
}

/// No Slurm task runs on n2, so only the prolog can have set its GPUs.
fn mpirun_needs_the_option_with_its_ssh_launcher(release: Release) {
    assert_eq!(mpirun_over_two_nodes(release, "ssh"), 2);
}

fn an_adopted_login_has_the_jobs_gpus_in_its_mode(release: Release) {
    let stack = "auth required pam_permit.so\naccount required pam_slurm_adopt.so\nsession \
                 required pam_permit.so\n";
    let cluster = Spec::new(release)
        .two_nodes()
        .minors([2, 3, 0, 1])
        .confined()
        .set("PrologFlags", "Alloc,Contain")
        .file("/etc/ssh/sshd_config.d/pam.conf", "UsePAM yes\n")
        .file("/etc/pam.d/sshd", stack)
        .start();
    cluster.user("ssh n2 true").fails().has("pam_slurm_adopt");

    let neighbour = cluster
        .submit_as("bob", "-w n2 --gres=gpu:1", "hold")
        .held();
    let job = cluster
        .submit("-N2 --gres=gpu:2 --gpu-mode=p2p", "hold")
        .held();
    cluster
        .user("ssh n2 grep devices /proc/self/cgroup")
        .ok()
        .has(&format!("/job_{}/step_extern", job.id));
    cluster
        .user("ssh n2 nvidia-smi --query-gpu=uuid,compute_mode --format=csv,noheader")
        .ok()
        .is(&format!(
            "{}, Default\n{}, Default",
            uuid("n2", 0),
            uuid("n2", 3)
        ));
    cluster
        .user("ssh n2 open-gpus --twice")
        .ok()
        .is("opened 2 GPUs\nopened 2 GPUs");
    cluster.user("ssh n2 gpu-mode status").ok().has("(yours)");
    assert_eq!(cluster.node("n2").modes(), "DEED");
    job.go().completes();
    neighbour.go().completes();
    cluster.assert_clean();
}

fn a_job_container_gets_job_and_step_modes_and_refusals(release: Release) {
    let cluster = Spec::new(release)
        .confined()
        .set("JobContainerType", "job_container/tmpfs")
        .set("PrologFlags", "Alloc,Contain")
        .file(
            "/etc/slurm/job_container.conf",
            "AutoBasePath=true\nBasePath=/var/spool/containers\n",
        )
        .file("/tmp/of-the-node", "")
        .start();
    let job = cluster.submit(
        "--gres=gpu:2 --gpu-mode=p2p",
        "touch /tmp/of-the-job; srun ls /tmp; srun modes; hold",
    );
    job.held();
    cluster
        .n1()
        .root("ls /tmp")
        .ok()
        .has("of-the-node")
        .lacks("of-the-job");
    job.go().completes().is("of-the-job\nDD");

    cluster
        .submit(
            "--gres=gpu:1",
            "modes; srun --gpu-mode=p2p sh -c 'ls /tmp; modes'",
        )
        .completes()
        .is("E\nD");
    cluster
        .submit("--gres=gpu:1 --gpu-mode=prohibited", "echo ran")
        .is_refused("does not allow");
    cluster
        .n1()
        .root("gpu-mode doctor")
        .ok()
        .has("errors: 0, warnings: 0");
    cluster.assert_clean();
}
