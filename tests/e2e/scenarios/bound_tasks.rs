//! With `p2p`, tasks that are bound to a GPU each can open each other's.

use e2e::{Cluster, Release, Spec};

scenarios![
    each_release: [
        bound_tasks_open_their_peers_or_are_told,
    ],
    one_release: [
        the_users_flags_are_kept_and_ours_does_not_leak,
        without_a_device_cgroup_tasks_keep_their_gpus,
        a_default_that_srun_cannot_know_gets_a_notice,
    ],
];

/// Prints the task's GPU, and a letter for each GPU that it can open.
const REPORT: &str = "#!/bin/sh\necho $CUDA_VISIBLE_DEVICES $(modes)";
const SHARED: &str = "0 DD\n1 DD";
const NOTICE: &str = "n1: this step's tasks cannot open each other's GPUs";

/// A neighbour has the first GPU throughout.
fn start(spec: Spec) -> Cluster {
    let cluster = spec.file("/usr/local/bin/report", REPORT).start();
    cluster.submit_as("bob", "--gres=gpu:1", "hold").held();
    cluster
}

fn bound_tasks_open_their_peers_or_are_told(release: Release) {
    let cluster = start(Spec::new(release).confined());
    let bound = "-n2 --gpus-per-task=1";
    if release == "22.05" {
        let srun = format!("srun {bound} --gpu-mode=p2p");
        let told = cluster.user(&format!("{srun} report")).ok();
        told.has_once(NOTICE).has("give srun --gpu-bind=none");
        let fixed = cluster.user(&format!("{srun} -Q --gpu-bind=none modes"));
        fixed.ok().is("DD\nDD");
        return;
    }
    for command in [
        format!("srun {bound} --gpu-mode=p2p report"),
        format!("SRUN_GPU_MODE=p2p srun {bound} report"),
        format!("salloc -Q {bound} --gpu-mode p2p srun report"),
        format!("salloc -Q -n2 --gpus=2 srun --gpu-mode=p2p {bound} report"),
        "srun -n2 --gpus=2 --gpu-bind=single:1 --gpu-mode=p2p report".to_owned(),
        "srun -n2 --gpus=2 --gpu-bind=map_gpu:0,1 --gpu-mode=p2p report".to_owned(),
        format!("srun {bound} --gres-flags=disable-binding --export=PATH --gpu-mode=p2p report"),
    ] {
        let sorted = format!("{command} 2>&1 | grep -v ^srun:.job | sort");
        cluster.user(&sorted).ok().is(SHARED);
    }
    let in_batch = |options: &str| cluster.submit(options, "srun report | sort").completes();
    in_batch(&format!("{bound} --gpu-mode=p2p")).is(SHARED);
    in_batch(&format!("{bound} --gpu-mode=exclusive")).is("0 E\n0 E");
    in_batch(bound).is("0 E\n0 E");
}

fn the_users_flags_are_kept_and_ours_does_not_leak(release: Release) {
    let cluster = start(Spec::new(release).confined());
    let flags = "sh -c 'env | grep -E \"GRES_FLAGS|SHARING\"; true'";
    let script = format!(
        "srun {flags}; export SLURM_GRES_FLAGS=disable-binding; srun {flags}
        srun -v true 2>&1 | sed -n 's/.*gres-flags *: //p'"
    );
    cluster
        .submit("-n2 --gpus-per-task=1 --gpu-mode=p2p", &script)
        .completes()
        .is("SLURM_GRES_FLAGS=disable-binding\nSLURM_GRES_FLAGS=disable-binding\nallow-task-sharing,disable-binding");
}

/// With the flag, Slurm would give the first task the neighbour's GPU.
fn without_a_device_cgroup_tasks_keep_their_gpus(release: Release) {
    let cluster = start(Spec::new(release));
    let srun = "srun -Q -n2 --gpus-per-task=1 --gpu-mode=p2p report";
    cluster
        .user(&format!("{srun} 2>&1 | sort"))
        .ok()
        .is("1 EDDE\n2 EDDE");

    let other_files =
        "mkdir other; sed 's,task/none,task/cgroup,' /etc/slurm/slurm.conf >other/slurm.conf
        cp /etc/slurm/plugstack.conf other; echo ConstrainDevices=yes >other/cgroup.conf";
    cluster
        .user(&format!(
            "{other_files}; SLURM_CONF=/work/other/slurm.conf {srun}"
        ))
        .fails()
        .has("a GPU that is not its step's")
        .lacks_line("0 EDDE");
}

fn a_default_that_srun_cannot_know_gets_a_notice(release: Release) {
    let spec = Spec::new(release).confined();
    let cluster = start(spec.config("[[rule]]\nuser = 'alice'\ndefault = 'p2p'"));
    let bound = "-n2 --gpus-per-task=1";
    cluster
        .submit(bound, "srun report | sort")
        .completes()
        .is(SHARED);
    let fix = "--gres-flags=allow-task-sharing";
    let told = cluster.user(&format!("srun {bound} report")).ok();
    told.has_once(NOTICE).has(fix);
    let fixed = cluster.user(&format!("srun -Q {bound} {fix} report 2>&1 | sort"));
    fixed.ok().is(SHARED);
}
