//! `mps` in real Apptainer, which has the simulated GPUs' files and none of their CUDA.

use e2e::{Release, Spec, documented, host, root, skip, uuid};

use crate::mps::{assert_nothing_of_mps_is_left, with_mps};

scenarios![
    one_release: [
        apptainer_reaches_the_jobs_daemon,
    ],
];

/// It fails unless NVIDIA's own program finds a daemon.
const APP: &str = r#"#!/bin/bash
until words=$(nvidia-cuda-mps-control <<<get_server_list 2>&1); do [[ $words != *"Cannot find"* ]] || exit; done
echo served
"#;

/// The image is a folder with a shell, NVIDIA's program and their libraries.
const MAKE_IMAGE: &str = r"mkdir -p /work/app.sif/{etc,work,dev,proc,sys,tmp,var/tmp}
    programs='/bin/sh /bin/bash /usr/bin/nvidia-cuda-mps-control'
    cp -L --parents $programs /usr/local/bin/app /etc/{passwd,group} \
        $(ldd $programs | grep -o '/[^ ]*\.so[^ ]*' | sort -u) /work/app.sif";

fn apptainer_reaches_the_jobs_daemon(release: Release) {
    let fetched = root(release).with_file_name("apptainer");
    if !fetched.join("complete").exists() {
        skip("Apptainer is fetched with micromamba, which is not on PATH");
    }
    let cluster = with_mps(Spec::new(release))
        .file("/usr/local/bin/app", APP)
        .start();
    // conda's programs know the folder that they were installed in.
    let files = fetched.join("files").display().to_string();
    let inside = cluster.path(&files).display().to_string();
    host(&format!("mkdir -p {inside} && cp -aT {files} {inside}")).ok();
    let link = format!("ln -s {files}/bin/apptainer /usr/local/bin; chmod -R a+rX {files}");
    cluster.root(&link).ok();
    cluster.root(MAKE_IMAGE).ok();
    cluster.write(
        "/work/recipe",
        &documented("docs/user-guide.md", "MPS in a container"),
    );
    cluster.user("sbatch recipe").ok();
    let job = cluster.job(1);
    assert_eq!(
        job.end(),
        "COMPLETED",
        "{}",
        cluster.read("/work/slurm-1.out")
    );
    assert_eq!(
        cluster.read("/work/slurm-1.out").matches("served").count(),
        4
    );

    let clean = "apptainer --silent exec --nv --cleanenv app.sif";
    let script = format!(
        "{clean} app; srun -n2 --gpus-per-task=1 {clean} sh -c 'echo bound $CUDA_VISIBLE_DEVICES' | sort
        env -u CUDA_MPS_PIPE_DIRECTORY -u APPTAINERENV_CUDA_MPS_PIPE_DIRECTORY {clean} app || echo lost"
    );
    cluster
        .submit("-n2 --gpus=2 --gpu-mode=mps", &script)
        .completes()
        .is(&format!("served\nbound\nbound {}\nlost", uuid("n1", 1)));
    assert_nothing_of_mps_is_left(&cluster);
}
