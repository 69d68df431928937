//! `make demo` and `make demo-shell`.

use e2e::{Cluster, Spec, release_argument};

const JOB: &str = "#!/bin/bash
# Two ranks, each of which opens both GPUs, as those of multi-GPU AMBER do.
hold
srun --ntasks=2 --kill-on-bad-exit=0 open-gpus
";

fn show_modes(cluster: &Cluster, when: &str) {
    println!("\n{when}, NVIDIA's nvidia-smi on n1 reads:");
    let modes = cluster
        .n1()
        .root("nvidia-smi --query-gpu=index,compute_mode --format=csv,noheader")
        .ok()
        .text;
    modes.lines().for_each(|line| println!("    GPU {line}"));
}

fn run_job(cluster: &Cluster, option: &str) {
    let sbatch = format!("sbatch -w n1 --ntasks=2 --gres=gpu:2 {option}job.sh");
    println!("\n$ {sbatch}");
    let submitted = cluster
        .user(&format!("SBATCH_OUTPUT=%j.out {sbatch}"))
        .ok()
        .text;
    let job = cluster
        .job(submitted.rsplit(' ').next().unwrap().parse().unwrap())
        .held();
    show_modes(cluster, "During the job");
    let state = job.go().end();
    println!("\nThe job ends as {state}, with this output:");
    job.output()
        .text
        .lines()
        .for_each(|line| println!("    {line}"));
    show_modes(cluster, "After the job");
}

fn main() {
    let release = release_argument();
    println!(
        "Starting a throwaway cluster: real Slurm {release} on two nodes, with four GPUs each."
    );
    println!(
        "The GPUs are SIMULATED. No real driver is loaded, and nothing on this machine is changed."
    );
    let cluster = Spec::new(release).two_nodes().start();

    if std::env::args().nth(2).is_some_and(|word| word == "shell") {
        cluster.write(
            "/work/job.sh",
            &JOB.replace(
                "hold",
                "nvidia-smi --query-gpu=index,compute_mode --format=csv",
            ),
        );
        println!(
            "\nYou are root on the login node; `exit` ends the cluster. Try:\n    sbatch \
             --ntasks=2 --gres=gpu:2 --gpu-mode=p2p job.sh; sleep 3; cat slurm-*.out\n    ssh n1 \
             gpu-mode status\n    ssh n1 gpu-mode audit\n    ssh n1 gpu-mode doctor\n"
        );
        let mut shell = cluster.enter();
        shell
            .env("TERM", std::env::var("TERM").unwrap_or_default())
            .env("PS1", r"demo:\w\$ ");
        shell
            .args(["env", "--chdir=/work", "bash", "--norc"])
            .status()
            .unwrap();
        return;
    }

    cluster.write("/work/job.sh", JOB);
    show_modes(&cluster, "Before any job");
    println!("\n== 1. Without the option. The job's two ranks each open both its GPUs.");
    run_job(&cluster, "");
    println!("\n== 2. With the option.");
    run_job(&cluster, "--gpu-mode=p2p ");
    println!(
        "\n== 3. What is on record.\n\n$ gpu-mode audit\n{}",
        cluster.n1().root("gpu-mode audit").ok().text
    );
    println!(
        "\n$ gpu-mode audit --job 2 --json\n{}",
        cluster.n1().root("gpu-mode audit --job 2 --json").ok().text
    );
    cluster.assert_clean();
}
