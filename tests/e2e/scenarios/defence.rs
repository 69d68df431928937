//! A confined task that can open a GPU which was not set does not start, whatever we believed of
//! the node.

use e2e::{Cluster, Release, Spec, skip};

scenarios![
    each_release: [
        a_misread_node_refuses_the_job_and_puts_the_gpu_back,
        gpus_left_outside_slurm_are_no_obstacle,
        gpus_under_another_name_are_no_obstacle,
        shares_and_single_gpu_tasks_pass,
        shares_on_two_types_are_all_checked,
    ],
    one_release: [
        a_wrong_gres_list_excuses_no_gpu,
        a_device_cgroup_that_has_no_effect_refuses_the_job,
    ],
];

const P2P: &str = "--gres=gpu:1 --gpu-mode=p2p";

/// Stands for any mistake in reading Slurm's files: `node.json` is edited.
fn misread(cluster: &Cluster, sed: &str) {
    cluster
        .n1()
        .root(&format!(
            "cd /run/gpu-mode; cp node.json /work; sed -i '{sed}' node.json; ! cmp -s node.json \
             /work/node.json"
        ))
        .ok();
}

/// The cluster has shuffled minors and a device cgroup.
pub fn check_misread_node(cluster: &Cluster) {
    misread(cluster, r#"s/"confined":true/"confined":false/"#);
    let story = ["apply ok 2:E>D", "refuse refused", "restore ok 2:D>E"];
    let job = cluster.submit(P2P, "echo ran");
    job.is_sent_away("can open GPU 0 (/dev/nvidia0), which was not set for it");
    assert_eq!(cluster.n1().story(job.id), story);
    assert_eq!(cluster.n1().records_of(job.id)[1]["cause"], "uncertain");

    // A step that names the mode fails alone, and the GPU goes back while the job runs on.
    let job = cluster
        .submit(
            "--gres=gpu:1 -n2",
            "srun --gpu-mode=p2p echo ran; srun -n1 echo later; hold",
        )
        .held();
    assert_eq!(
        (cluster.n1().modes(), cluster.n1().story(job.id)),
        ("EEEE".into(), story.map(Into::into).to_vec())
    );
    job.go()
        .completes()
        .has_once("was not set for it")
        .has("later")
        .lacks_line("ran");
}

fn a_misread_node_refuses_the_job_and_puts_the_gpu_back(release: Release) {
    let cluster = Spec::new(release).minors([2, 3, 0, 1]).confined().start();
    check_misread_node(&cluster);

    cluster.n1().reconfigure("[[rule]]\ndefault = 'p2p'");
    cluster
        .submit("--gres=gpu:1", "echo ran")
        .is_sent_away("can open GPU 0");
    cluster.assert_clean();
}

fn a_device_cgroup_that_has_no_effect_refuses_the_job(release: Release) {
    let cluster = Spec::new(release).minors([2, 3, 0, 1]).start();
    misread(&cluster, r#"s/"confined":false/"confined":true/"#);
    cluster
        .submit(P2P, "echo ran")
        .is_sent_away("was not set for it");
    cluster.assert_clean();
}

fn a_wrong_gres_list_excuses_no_gpu(release: Release) {
    let cluster = Spec::new(release)
        .gres("gpu:2", "Name=gpu File=/dev/nvidia[2-3]")
        .confined()
        .start();
    misread(
        &cluster,
        r#"s/{"whole":2},{"whole":3}/{"whole":0},{"whole":1}/"#,
    );
    cluster
        .submit(P2P, "echo ran")
        .is_sent_away("was not set for it");
    cluster.assert_clean();
}

fn gpus_left_outside_slurm_are_no_obstacle(release: Release) {
    let spec = Spec::new(release).gres("gpu:2", "Name=gpu File=/dev/nvidia[0-1]");
    let cluster = spec.clone().confined().start();
    cluster.submit(P2P, "srun modes").completes().is("DEE");
    cluster
        .submit("--gres=gpu:2 --gpu-mode=p2p", "srun modes")
        .completes()
        .is("DDEE");
    assert_eq!(cluster.n1().sessions(), 4);
    cluster.assert_clean();

    // Here Slurm confines no job, and the admin keeps one GPU from slurmd and all that it starts.
    let cluster = spec.boot();
    cluster.need_cgroup("devices");
    cluster.start_controller();
    cluster.n1().start_daemon();
    let group = "/sys/fs/cgroup/devices/slurmd";
    let deny = format!(
        "mkdir {group}; echo 'c 195:3 rwm' >{group}/devices.deny; echo $$ >{group}/cgroup.procs"
    );
    cluster.n1().root(&format!("{deny}; slurmd")).ok();
    cluster.wait_until_idle();
    cluster.submit(P2P, "srun modes").completes().is("DEE");
    cluster.assert_clean();
}

fn gpus_under_another_name_are_no_obstacle(release: Release) {
    let gres_conf = "Name=gpu File=/dev/nvidia[0-1]\nName=viz File=/dev/nvidia2";
    let cluster = Spec::new(release)
        .set("GresTypes", "gpu,viz")
        .gres("gpu:2,viz:1", gres_conf)
        .confined()
        .start();
    // The cgroup of 22.05 denies no GRES but GPUs.
    cluster
        .submit(P2P, "srun modes")
        .completes()
        .is(if release == "22.05" { "DEE" } else { "DE" });
    cluster
        .submit("--gres=gpu:1,viz:1 --gpu-mode=p2p", "srun modes")
        .completes()
        .is("DEE");
    cluster
        .n1()
        .root("gpu-mode doctor")
        .ok()
        .has("does not manage /dev/nvidia3,")
        .has("warnings: 1");
    cluster.assert_clean();
}

fn shares_on_two_types_are_all_checked(release: Release) {
    if release < "23.11" {
        skip("this release keeps a job's shares to one GPU");
    }
    let gres_conf = "Name=gpu Type=a File=/dev/nvidia[0-1]\nName=gpu Type=b \
                     File=/dev/nvidia[2-3]\nName=shard Type=a Count=4 \
                     File=/dev/nvidia[0-1]\nName=shard Type=b Count=4 File=/dev/nvidia[2-3]";
    let spec = Spec::new(release)
        .set("GresTypes", "gpu,shard")
        .gres("gpu:a:2,gpu:b:2,shard:a:4,shard:b:4", gres_conf);
    let cluster = spec
        .set("SelectTypeParameters", "CR_CPU,MULTIPLE_SHARING_GRES_PJ")
        .confined()
        .start();
    for options in ["--gres=shard:a:1,shard:b:1", "--exclusive --gres=shard:1"] {
        cluster
            .submit(&format!("{options} --gpu-mode=exclusive"), "srun echo ran")
            .completes()
            .is("ran");
    }
    for gpu in [0, 3] {
        cluster
            .n1()
            .root(&format!(
                "nvidia-smi -c EXCLUSIVE_PROCESS; nvidia-smi -i {gpu} -c DEFAULT"
            ))
            .ok();
        cluster
            .submit("--gres=shard:8 --gpu-mode=exclusive", "echo ran")
            .is_refused(&format!("GPU {gpu} "));
    }
}

/// gres.conf shares only GPUs 2 and 3, which does not keep the controller from putting a share on
/// another.
fn shares_and_single_gpu_tasks_pass(release: Release) {
    let two_types =
        "Name=gpu Type=a100 File=/dev/nvidia[0-1]\nName=gpu Type=v100 File=/dev/nvidia[2-3]";
    for (share, gpus, gpu_lines) in [
        ("shard", "gpu:4", "Name=gpu File=/dev/nvidia[0-3]"),
        ("shard", "gpu:v100:2,gpu:a100:2", two_types),
        ("mps", "gpu:a100:2,gpu:v100:2", two_types),
    ] {
        let gres_conf = format!("{gpu_lines}\nName={share} Count=200 File=/dev/nvidia[2-3]");
        let spec = Spec::new(release).set("GresTypes", &format!("gpu,{share}"));
        let cluster = spec
            .gres(&format!("{gpus},{share}:200"), &gres_conf)
            .minors([2, 3, 0, 1])
            .confined()
            .start();
        let show = "srun nvidia-smi --query-gpu=uuid --format=csv,noheader; hold";
        let job = cluster
            .submit(&format!("--gres={share}:40 --gpu-mode=exclusive"), show)
            .held();
        let verified = cluster.n1().records_of(job.id)[0]["gpus"].clone();
        assert_eq!(verified.as_array().unwrap().len(), 1, "{verified}");
        job.go()
            .completes()
            .is(verified[0]["uuid"].as_str().unwrap());
        cluster
            .submit("-n2 --gpus-per-task=1 --gpu-mode=exclusive", "srun modes")
            .completes()
            .is("E\nE");
        cluster
            .submit("--gpu-mode=p2p", "srun echo ran")
            .completes()
            .has("has no GPU on this node")
            .has("ran");
        cluster.assert_clean();
    }
}
