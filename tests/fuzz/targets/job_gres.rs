//! Whatever a user puts in a job's text, `scontrol`'s output gives the job's real GPUs or none.

#![no_main]

use gpu_mode_core::gpu::Position;
use gpu_mode_slurm::controller::job_gres::{count_all, parse};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = parse(text, 7, "n1");
    let (name, comment) = text.split_once('\0').unwrap_or((text, ""));
    let show = |state: &str, row: &str| {
        format!(
            "JobId=7 JobName={name}\n   JobState={state} Reason=None\n   \
             NodeList=n[1-2]\n{row}   Comment={comment}\n"
        )
    };
    if let Ok(gres) = parse(
        &show(
            "RUNNING",
            "     Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES=gpu:a:2(IDX:2-3)\n",
        ),
        7,
        "n1",
    ) {
        assert_eq!(
            (gres.gpus, gres.part),
            (vec![Position(2), Position(3)], None)
        );
    }
    let count = count_all(
        &show(
            "RUNNING",
            "     Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES=gpu:2(IDX:2-3)\n",
        ),
        7,
    );
    assert_eq!(count.unwrap_or(4), 4);
    assert!(parse(&show("PENDING", ""), 7, "n1").is_err());
});
