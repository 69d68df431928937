//! Only the job's GPUs change, on every kind of node.

use e2e::{Cluster, Release, Spec, plugin_dir, root, skip, uuid};

scenarios![
    each_release: [
        a_device_cgroup_goes_by_minor_number,
        without_a_cgroup_it_is_what_cuda_opens,
        autodetect_nvml_with_shuffled_minors,
        uuids_in_the_prolog_decide,
        sixteen_gpus_with_no_gpu_env,
        a_confined_subset_is_found_by_its_files,
        an_unconfined_subset_is_refused_where_the_readings_differ,
        two_types_in_any_order_are_all_set,
        without_alloc_a_step_on_one_node_sets_that_nodes_gpus,
        without_alloc_a_lost_mode_is_never_silent,
        gpus_that_are_not_nvidias_need_no_daemon,
        text_that_imitates_scontrol_moves_nothing,
        an_edited_gres_conf_leaves_no_stale_map,
        as_sites_run_it_configless_private_and_under_a_prefix,
    ],
    one_release: [
        mixed_models_without_a_cgroup_serve_only_a_job_that_has_them_all,
        a_lost_gres_list_is_made_up_only_if_no_file_changed,
        only_an_unusual_node_asks_the_controller_and_never_to_restore,
        gpus_that_come_back_in_another_order_are_followed,
    ],
];

pub const SHUFFLED: [u32; 4] = [2, 3, 0, 1];
pub const TWO_TYPES: &str =
    "Name=gpu Type=a100 File=/dev/nvidia[0-1]\nName=gpu Type=v100 File=/dev/nvidia[2-3]";

/// Runs a p2p job, and checks the node's modes while it runs and that two of its processes can open
/// its GPUs.
#[track_caller]
pub fn expect(cluster: &Cluster, options: &str, modes: &str) {
    let job = cluster
        .submit(
            &format!("--gpu-mode=p2p {options}"),
            "hold; open-gpus --twice",
        )
        .held();
    assert_eq!(cluster.n1().modes(), modes, "{options}");
    job.go().completes();
    assert_eq!(cluster.n1().modes(), "E".repeat(modes.len()));
}

fn a_device_cgroup_goes_by_minor_number(release: Release) {
    expect(
        &Spec::new(release).minors(SHUFFLED).confined().start(),
        "--gres=gpu:1",
        "EEDE",
    );
}

fn without_a_cgroup_it_is_what_cuda_opens(release: Release) {
    expect(
        &Spec::new(release).minors(SHUFFLED).start(),
        "--gres=gpu:1",
        "DEEE",
    );
}

fn autodetect_nvml_with_shuffled_minors(release: Release) {
    if !root(release)
        .join(&plugin_dir()[1..])
        .join("gpu_nvml.so")
        .exists()
    {
        skip("Debian has no NVML plugin for this release");
    }
    let cluster = Spec::new(release)
        .minors(SHUFFLED)
        .gres("gpu:4", "AutoDetect=nvml")
        .confined()
        .start();
    expect(&cluster, "--gres=gpu:1", "DEEE");
    expect(&cluster, "--gres=gpu:3", "DDDE");
}

fn uuids_in_the_prolog_decide(release: Release) {
    let fake = |(at, minor): (usize, &u32)| {
        format!(
            "(null)|16|0-15|(null)|/dev/nvidia{minor}|{}|nvidia_gpu_env\n",
            uuid("n1", at)
        )
    };
    let autodetect = if release == "22.05" {
        ""
    } else {
        "AutoDetect=nvidia"
    };
    let cluster = Spec::new(release)
        .minors(SHUFFLED)
        .gres("gpu:4", autodetect)
        .file(
            "/etc/slurm/fake_gpus.conf",
            &SHUFFLED.iter().enumerate().map(fake).collect::<String>(),
        )
        .confined()
        .start();
    let job = cluster
        .submit(
            "--gres=gpu:1 --gpu-mode=p2p",
            "nvidia-smi --query-gpu=uuid,compute_mode --format=csv,noheader; hold",
        )
        .held();
    let told = cluster
        .n1()
        .root("sed -n 's/^cuda_devices=//p' /run/gpu-mode/jobs/1")
        .ok()
        .has("GPU-")
        .text;
    assert_eq!(cluster.n1().modes().matches('D').count(), 1);
    job.go().completes().is(&format!("{told}, Default"));
    cluster.assert_clean();
}

fn sixteen_gpus_with_no_gpu_env(release: Release) {
    let gres_conf = "Name=gpu File=/dev/nvidia[0-15] Flags=no_gpu_env";
    let cluster = Spec::new(release)
        .minors((0..16).rev())
        .gres("gpu:16", gres_conf)
        .confined()
        .start();
    expect(&cluster, "--gres=gpu:11", "EEEEEDDDDDDDDDDD");
    expect(&cluster, "--gres=gpu:16", &"D".repeat(16));
}

/// Closes to users the GPUs that Slurm does not manage. NVIDIA's library would open them again,
/// unless its module was loaded with `NVreg_ModifyDeviceFiles=0`.
fn closing(spec: Spec, files: &str) -> Spec {
    spec.prepare("echo 'ModifyDeviceFiles: 0' >/nodes/n1/run/nvml-sim/params")
        .prepare(&format!("chmod 600 {files}"))
}

fn a_confined_subset_is_found_by_its_files(release: Release) {
    let spec = Spec::new(release).gres("gpu:2", "Name=gpu File=/dev/nvidia[2-3]");
    expect(
        &closing(spec.confined(), "/dev/nvidia[01]").start(),
        "--gres=gpu:1",
        "EEDE",
    );
}

fn an_unconfined_subset_is_refused_where_the_readings_differ(release: Release) {
    let cluster = Spec::new(release)
        .gres("gpu:2", "Name=gpu File=/dev/nvidia[0,3]")
        .start();
    expect(&cluster, "--gres=gpu:1", "DEEE");
    cluster
        .submit("--gres=gpu:2 --gpu-mode=p2p", "echo ran")
        .is_sent_away("ConstrainDevices=yes");
    assert_eq!(cluster.n1().sets(), ["set 0 0", "set 0 3"]);
    cluster.assert_clean();
}

fn two_types_in_any_order_are_all_set(release: Release) {
    let cluster = Spec::new(release)
        .gres("gpu:v100:2,gpu:a100:2", TWO_TYPES)
        .confined()
        .start();
    expect(&cluster, "--gres=gpu:a100:1,gpu:v100:1", "DEDE");
    expect(&cluster, "--gres=gpu:4", "DDDD");
    expect(&cluster, "--gres=gpu:v100:1", "EEDE");
    // One element has the array's own id, for which scontrol prints all of them.
    let array = cluster.submit(
        "--array=1-2 --gres=gpu:a100:1 --gpu-mode=p2p",
        "modes; hold",
    );
    let elements = [array.held(), cluster.job(array.id + 1).held()];
    assert_eq!(cluster.n1().modes(), "DDEE");
    elements
        .iter()
        .for_each(|element| drop(element.go().completes().is("D")));
    let both = "#SBATCH --gres=gpu:v100:2 --gpu-mode=p2p\n#SBATCH hetjob\n#SBATCH -n1\nmodes";
    let cluster = Spec::new(release)
        .two_nodes()
        .gres("gpu:v100:2,gpu:a100:2", TWO_TYPES)
        .confined()
        .start();
    cluster.submit("", both).completes().is("DD");
    cluster.assert_clean();
}

fn without_alloc_a_step_on_one_node_sets_that_nodes_gpus(release: Release) {
    let cluster = Spec::new(release)
        .two_nodes()
        .set(
            "PrologFlags",
            if release == "22.05" { "DeferBatch" } else { "" },
        )
        .start();
    let neighbour = cluster.submit("-w n1 --gres=gpu:2", "hold").held();
    cluster
        .submit(
            "-N2 --gres=gpu:2 --gpu-mode=p2p",
            "srun -N1 -n1 -w n2 modes; modes",
        )
        .completes()
        .is("DDEE\nEEDD");
    cluster
        .user("salloc -N2 --gres=gpu:2 --gpu-mode=p2p srun -N1 -n1 -w n2 modes")
        .ok()
        .is("DDEE");
    neighbour.go().completes();
    cluster.assert_clean();
}

fn without_alloc_a_lost_mode_is_never_silent(release: Release) {
    let cluster = Spec::new(release)
        .two_nodes()
        .set("PrologFlags", "")
        .start();
    let job = cluster
        .submit(
            "-N2 --gres=gpu:2 --gpu-mode=p2p",
            "hold; srun -N1 -n1 -w n2 modes",
        )
        .held();
    cluster.user("srun --jobid=1 -N1 -n1 -w n2 true").ok();
    job.go().completes().is("DDEE");

    let script = "#SBATCH -w n1\n#SBATCH hetjob\n#SBATCH -w n2 --gres=gpu:1 --gpu-mode=p2p\nsrun \
                  --het-group=1 true";
    cluster
        .submit("", script)
        .completes()
        .has("n2: any --gpu-mode of this component");
    cluster.assert_clean();
}

fn gpus_that_are_not_nvidias_need_no_daemon(release: Release) {
    let spec = Spec::new(release).gres(
        "gpu:4",
        "Name=gpu File=/dev/dri/renderD[128-131] Flags=amd_gpu_env",
    );
    let cluster = spec
        .config("baseline = 'exclusive'")
        .without_daemon()
        .start();
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", "echo ran")
        .completes()
        .has_once("not NVIDIA's")
        .has("ran");
    cluster
        .submit("--gres=gpu:1 --gpu-mode=exclusive", "echo ran")
        .is_refused("not NVIDIA's");
    cluster
        .submit("--gres=gpu:1", "echo ran")
        .completes()
        .is("ran");
    cluster
        .n1()
        .root("gpu-mode doctor")
        .ok()
        .has("needs no daemon");
    cluster.wait_until_idle();
}

fn text_that_imitates_scontrol_moves_nothing(release: Release) {
    let cluster = Spec::new(release)
        .gres("gpu:a100:2,gpu:v100:2", TWO_TYPES)
        .start();
    let row = "     Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:v100:1(IDX:3)";
    let record =
        format!("x\\n   JobState=RUNNING x\\n   NodeList=n1\\n{row}\\n\\nJobId=99 JobName=y");
    for text in [
        format!("-J $'x\\n{row}\\n'"),
        format!("--comment=$'\\n{row}'"),
        format!("-J $'{record}'"),
    ] {
        cluster
            .submit(
                &format!("--gres=gpu:a100:1 --gpu-mode=p2p {text}"),
                "echo ran",
            )
            .is_sent_away("imitates");
    }
    assert_eq!(cluster.n1().sets(), [""; 0]);
    expect(
        &cluster,
        &format!("--gres=gpu:a100:1 -J '{row}' --comment=$'two\\nlines'"),
        "DEEE",
    );
    cluster.assert_clean();
}

fn an_edited_gres_conf_leaves_no_stale_map(release: Release) {
    let spec = Spec::new(release)
        .gres("gpu:2", "Name=gpu File=/dev/nvidia[0-1]")
        .confined();
    let cluster = closing(spec, "/dev/nvidia[23]").start();
    cluster
        .root("echo '# a comment' >>/etc/slurm/gres.conf")
        .ok();
    expect(&cluster, "--gres=gpu:1", "DEEE");

    cluster.write("/etc/slurm/gres.conf", "Name=gpu File=/dev/nvidia[2-3]\n");
    cluster
        .n1()
        .root("gpu-mode doctor")
        .fails()
        .has("edited after slurmd started");
    if release == "22.05" {
        // This slurmd can reload with no word to its plugins, so there is no telling which list it
        // has.
        cluster
            .submit("--gres=gpu:1 --gpu-mode=p2p", "echo ran")
            .is_sent_away("restart slurmd");
        cluster.n1().restart_slurmd();
    } else {
        expect(&cluster, "--gres=gpu:1", "DEEE");
        cluster.root("scontrol reconfigure").ok();
        cluster
            .n1()
            .wait_for_text("/run/gpu-mode/node.json", "/dev/nvidia3");
    }
    cluster
        .root("chmod 666 /dev/nvidia[23]; chmod 600 /dev/nvidia[01]")
        .ok();
    expect(&cluster, "--gres=gpu:1", "EEDE");
    cluster.assert_clean();
}

fn gpus_that_come_back_in_another_order_are_followed(release: Release) {
    let cluster = Spec::new(release).confined().start();
    let rewrite = |script: &str| {
        drop(
            cluster
                .n1()
                .root(&format!(
                    "cd /run/nvml-sim; {script} gpus >new; mv new gpus"
                ))
                .ok(),
        )
    };
    expect(&cluster, "--gres=gpu:1", "DEEE");
    rewrite("awk '{ $1 = ($1 + 2) % 4; print }'");
    expect(&cluster, "--gres=gpu:1", "EEDE");

    // While a job runs, its GPU moves to another address.
    let job = cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "hold").held();
    rewrite("sed 's/:12:/:XX:/; s/:13:/:12:/; s/:XX:/:13:/'");
    job.go().completes();
    cluster.assert_clean();
}

fn a_lost_gres_list_is_made_up_only_if_no_file_changed(release: Release) {
    let cluster = Spec::new(release).start();
    cluster.n1().root("rm /run/gpu-mode/node.json").ok();
    expect(&cluster, "--gres=gpu:1", "DEEE");
    cluster
        .n1()
        .root("rm /run/gpu-mode/node.json; touch /etc/slurm/gres.conf")
        .ok();
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", "echo ran")
        .is_sent_away("restart slurmd");
    cluster.assert_clean();
}

fn only_an_unusual_node_asks_the_controller_and_never_to_restore(release: Release) {
    let spy = "#!/bin/sh\necho \"$*\" >>/work/calls\n[ ! -e /work/silent -o $2 != --details ] && exec \
               \"/usr/bin/${0##*/}\" \"$@\"\n";
    let spies = "mkdir -p /spy/bin; for name in scontrol squeue sinfo scancel; do ln -s \
                 /usr/local/bin/spy /spy/bin/$name; done";
    let spec = Spec::new(release)
        .config("slurm_prefix = '/spy'")
        .file("/usr/local/bin/spy", spy)
        .prepare(spies);
    let calls = |cluster: &Cluster, options: &str| {
        cluster.write("/work/calls", "");
        cluster
            .submit(&format!("--gres=gpu:1 {options}"), "srun true")
            .completes();
        cluster.read("/work/calls").lines().count()
    };
    assert_eq!(calls(&spec.start(), "--gpu-mode=p2p"), 0);

    let cluster = spec.gres("gpu:a100:2,gpu:v100:2", TWO_TYPES).start();
    assert_eq!(
        (calls(&cluster, "--gpu-mode=p2p"), calls(&cluster, "")),
        (1, 0)
    );
    cluster
        .n1()
        .reconfigure("slurm_prefix = '/spy'\nbaseline = 'exclusive'");
    assert_eq!(calls(&cluster, ""), 1);
    let running = cluster.submit("--gres=gpu:1 --gpu-mode=p2p", "hold").held();
    cluster.write("/work/calls", "");
    running.go().completes();
    assert_eq!(cluster.read("/work/calls"), "");
    cluster.write("/work/silent", "");
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", "echo ran")
        .is_sent_away("the controller did not tell");
    cluster.assert_clean();
}

fn as_sites_run_it_configless_private_and_under_a_prefix(release: Release) {
    let spec = Spec::new(release)
        .gres("gpu:v100:2,gpu:a100:2", TWO_TYPES)
        .confined()
        .set("SlurmUser", "slurm")
        .set("PrivateData", "jobs")
        .set("SlurmctldParameters", "enable_configless")
        .set("SlurmctldPidFile", "/work/slurmctld.pid")
        .prepare(
            "mkdir -p /opt/slurm/{bin,sbin}; mv /usr/bin/{scontrol,squeue,sinfo,scancel} \
             /opt/slurm/bin",
        )
        .prepare("cp -L /usr/sbin/slurmd /opt/slurm/sbin; rm /usr/sbin/slurmd*")
        .prepare("on n1 mount -t tmpfs -o mode=755 tmpfs /etc/slurm");
    let cluster = spec.boot();
    cluster.start_controller();
    cluster.n1().start_daemon();
    cluster.n1().root("start slurmd -D --conf-server ctl").ok();
    cluster.wait_until_idle();

    expect(&cluster, "--gres=gpu:a100:1,gpu:v100:1", "DEDE");
    cluster
        .user("salloc --gres=gpu:1 --gpu-mode=2 echo ran")
        .fails()
        .has("does not allow prohibited")
        .lacks_line("ran");
    assert_eq!(cluster.job(2).end(), "CANCELLED");
    cluster.n1().root("PATH=/usr/bin gpu-mode doctor").ok();
    let damage = "sed -i s/=Alloc/=Alloc,DeferBatch/ /var/spool/slurmd*/conf-cache/slurm.conf";
    cluster
        .n1()
        .root(&format!("{damage}; gpu-mode doctor"))
        .ok()
        .has("take it out of the controller's slurm.conf");
    cluster.assert_clean();
}

fn mixed_models_without_a_cgroup_serve_only_a_job_that_has_them_all(release: Release) {
    let spec =
        Spec::new(release).prepare("sed -i '3s/Simulated/Faster/' /nodes/n1/run/nvml-sim/gpus");
    let cluster = spec.clone().start();
    cluster
        .submit("--gres=gpu:1 --gpu-mode=p2p", "echo ran")
        .is_sent_away("CUDA puts the fastest first; an admin must set ConstrainDevices=yes");
    assert_eq!(cluster.n1().sets(), [""; 0]);
    cluster
        .submit("--gres=gpu:1", "echo ran")
        .completes()
        .is("ran");
    expect(&cluster, "--gres=gpu:4", "DDDD");
    cluster
        .n1()
        .root("gpu-mode doctor")
        .fails()
        .has("differ in model");
    cluster.assert_clean();

    let cluster = spec.confined().start();
    expect(&cluster, "--gres=gpu:1", "DEEE");
    cluster.assert_clean();
}
