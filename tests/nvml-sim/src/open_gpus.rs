//! Stands in for one rank of a multi-GPU program, which opens its peers' GPUs as well as its own.
//!
//! It keeps them open until every rank of its step has tried, so ranks always overlap, however late
//! one of them starts. `--twice` starts a second process that opens them too, and `--which` prints
//! their UUIDs.

use std::env;
use std::fs::OpenOptions;
use std::io::{Seek, Write};
use std::process::{Command, ExitCode};
use std::time::Duration;

use nvml_sim::cuda;

/// As mpirun tells it, or else srun.
fn rank_count() -> u64 {
    let count = env::var("OMPI_COMM_WORLD_SIZE").or(env::var("SLURM_STEP_NUM_TASKS"));
    count.map_or(1, |count| count.parse().unwrap())
}

/// Like `MPI_Barrier`. Each rank adds a byte to a file that all nodes share.
fn wait_for_all_ranks() {
    let ranks = rank_count();
    if ranks == 1 {
        return;
    }
    let [job, step] =
        ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(|name| env::var(name).unwrap_or_default());
    // The ranks that mpirun starts through ssh are not told of the job.
    let group = env::var("PMIX_NAMESPACE").unwrap_or(format!("{job}.{step}"));
    let mut arrivals = OpenOptions::new()
        .create(true)
        .append(true)
        .open(format!("/work/.ranks-{group}"))
        .unwrap();
    arrivals.write_all(b".").unwrap();
    // A requeued job finds the bytes of its earlier run.
    let all_here = arrivals.stream_position().unwrap().next_multiple_of(ranks);
    while arrivals.metadata().unwrap().len() < all_here {
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn has_option(name: &str) -> bool {
    env::args().any(|word| word == name)
}

fn main() -> ExitCode {
    let gpus = cuda::devices();
    let has_opened = !gpus.is_empty() && gpus.iter().all(cuda::open);
    wait_for_all_ranks();
    if !has_opened {
        println!("error: all CUDA-capable devices are busy or unavailable");
        return ExitCode::FAILURE;
    }
    println!("opened {} GPUs", gpus.len());
    if has_option("--which") {
        gpus.iter().for_each(|gpu| println!("{}", gpu.uuid));
    }
    if has_option("--twice") {
        let second = Command::new(env::current_exe().unwrap()).status().unwrap();
        return ExitCode::from(u8::from(!second.success()));
    }
    ExitCode::SUCCESS
}
