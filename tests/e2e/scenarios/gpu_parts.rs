//! A job that has part of a GPU, as a shard, `gres/mps` or a MIG instance, changes no mode.

use e2e::{Release, Spec};

use crate::which_gpus::expect;

scenarios![
    each_release: [
        a_shard_gets_only_the_mode_in_force,
        mps_gets_only_the_mode_in_force,
        mig_is_refused_and_a_whole_gpu_beside_it_works,
    ],
];

/// gres.conf shares GPUs 2 and 3, though Slurm puts the first share on GPU 0. No share may get the
/// baseline, p2p.
fn a_share_gets_only_the_mode_in_force(release: Release, name: &str, cause: &str) {
    let gres_conf =
        format!("Name=gpu File=/dev/nvidia[0-3]\nName={name} Count=200 File=/dev/nvidia[2-3]");
    let spec = Spec::new(release)
        .set("GresTypes", &format!("gpu,{name}"))
        .gres(&format!("gpu:4,{name}:200"), &gres_conf);
    let cluster = spec.start();
    expect(&cluster, "--gres=gpu:1", "DEEE");
    cluster.n1().reconfigure("baseline = 'p2p'");
    cluster
        .submit(&format!("--gres={name}:10 --gpu-mode=p2p"), "echo ran")
        .is_refused(cause)
        .has("GPU 0");
    let show = "echo ${SLURM_JOB_GPU_MODE-none} $(modes)";
    cluster
        .submit(&format!("--gres={name}:10"), show)
        .completes()
        .is("none EEEE");
    cluster
        .submit(&format!("--gres={name}:10 --gpu-mode=exclusive"), show)
        .completes()
        .is("exclusive EEEE");
    cluster.wait_until_idle();
    cluster.n1().root("gpu-mode reconcile").ok();
    assert_eq!(cluster.n1().modes(), "DDEE");
    cluster.n1().root("gpu-mode selftest --gpu 3").ok();
    cluster
        .submit("--gres=gpu:4", show)
        .completes()
        .is("p2p DDDD");
    assert_eq!(cluster.n1().modes(), "DDEE");
}

fn a_shard_gets_only_the_mode_in_force(release: Release) {
    a_share_gets_only_the_mode_in_force(release, "shard", "shared as shards");
}

fn mps_gets_only_the_mode_in_force(release: Release) {
    a_share_gets_only_the_mode_in_force(release, "mps", "shared as gres/mps");
}

fn mig_is_refused_and_a_whole_gpu_beside_it_works(release: Release) {
    let instance = |cap| {
        format!(
            "Name=gpu Type=1g.5gb MultipleFiles=/dev/nvidia2,/dev/nvidia-caps/nvidia-cap{cap}\n"
        )
    };
    let gres_conf = format!(
        "Name=gpu Type=a100 File=/dev/nvidia[0-1]\n{}{}",
        instance(0),
        instance(1)
    );
    let cluster = Spec::new(release)
        .minors(0..3)
        .gres("gpu:a100:2,gpu:1g.5gb:2", &gres_conf)
        .confined()
        .start();
    cluster.n1().switch("1.mig", "");
    cluster.n1().switch("2.mig", "");
    expect(&cluster, "--gres=gpu:a100:1", "DEE");
    cluster
        .submit("--gres=gpu:1g.5gb:1 --gpu-mode=p2p", "echo ran")
        .is_refused("split with MIG")
        .has("GPU 2");
    cluster
        .submit("--gres=gpu:a100:2 --gpu-mode=p2p", "echo ran")
        .is_refused("split with MIG")
        .has("GPU 1");
    cluster
        .submit("--gres=gpu:1g.5gb:2 --gpu-mode=exclusive", "echo ran")
        .completes()
        .is("ran");
    cluster.n1().reconfigure("baseline = 'p2p'");
    cluster
        .submit("--gres=gpu:1g.5gb:1", "echo ran")
        .completes()
        .is("ran");
    assert_eq!(cluster.n1().sets(), ["set 0 0", "set 0 3"]);
    cluster.assert_clean();
}
