//! Stands in for one rank of a multi-GPU program, which opens its peers' GPUs as well as its own.

use std::process::ExitCode;
use std::time::Duration;

use nvml_sim::cuda;

/// Long enough for the other ranks to start.
const RUN_TIME: Duration = Duration::from_secs(1);

fn main() -> ExitCode {
    let gpus = cuda::devices();
    if gpus.is_empty() || !gpus.iter().all(cuda::open) {
        println!("error: all CUDA-capable devices are busy or unavailable");
        return ExitCode::FAILURE;
    }
    std::thread::sleep(RUN_TIME);
    println!("opened {} GPUs", gpus.len());
    if std::env::args().any(|word| word == "--which") {
        gpus.iter().for_each(|gpu| println!("{}", gpu.uuid));
    }
    ExitCode::SUCCESS
}
