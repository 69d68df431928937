//! The user guide's recipes for workflow tools, with the real tools.

use e2e::{Cluster, Release, Spec, documented};

scenarios![
    one_release: [
        submitit_passes_the_mode,
        dask_jobqueue_passes_the_mode,
        snakemake_passes_the_mode,
    ],
];

/// Runs a recipe whose `train` returns the node's modes.
fn run_python(release: Release, heading: &str) {
    let cluster = Spec::new(release).workflow_tools().start();
    let train = "import subprocess\ndef train(): return subprocess.getoutput('modes')\n";
    cluster.write(
        "/work/recipe.py",
        &format!("{train}{}", documented("docs/user-guide.md", heading)),
    );
    cluster.user("python3 recipe.py").ok().has("DDEE");
    cluster.assert_clean();
}

fn submitit_passes_the_mode(release: Release) {
    run_python(release, "submitit");
}

fn dask_jobqueue_passes_the_mode(release: Release) {
    run_python(release, "dask-jobqueue");
}

fn snakemake_passes_the_mode(release: Release) {
    // Snakemake follows its jobs with sacct.
    let cluster: Cluster = Spec::new(release)
        .workflow_tools()
        .accounting()
        .file("/usr/local/bin/train", "#!/bin/sh\nmodes\n")
        .start();
    cluster.write(
        "/work/Snakefile",
        &documented("docs/user-guide.md", "Snakemake"),
    );
    let options = "--executor slurm --jobs 1 --slurm-init-seconds-before-status-checks 1 \
                   --seconds-between-status-checks 1";
    cluster
        .user(&format!("python3 -m snakemake {options} >log 2>&1 &"))
        .ok();
    e2e::wait_until("the job", || {
        !cluster.root("squeue -h -t all").ok().text.is_empty()
    });
    let end = cluster.job(1).end();
    assert_eq!(
        end,
        "COMPLETED",
        "{}",
        cluster.read("/work/.snakemake/slurm_logs/rule_train/1.log")
    );
    assert_eq!(cluster.read("/work/model.txt").trim(), "DDEE");
    cluster.assert_clean();
}
