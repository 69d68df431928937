//! How long a step takes to launch in each mode.

use e2e::{Release, Spec};

use crate::{race, row};

const MODES: [&str; 3] = ["p2p", "exclusive", "mps"];

pub fn launches(release: Release) {
    let cluster = Spec::new(release)
        .confined()
        .minors(0..8)
        .config("[[rule]]\nallow = ['p2p', 'exclusive', 'mps']")
        .start();
    // Each job's own environment is what its script's `srun` would have.
    let start = |name: &str, option: String| {
        let script =
            format!("export -p >/work/{name}.env; : >/work/held-$SLURM_JOB_ID; sleep 9999");
        let options = format!("-n4 --gres=gpu:2 {option}");
        cluster.submit_as("root", &options, &script).held();
    };
    MODES
        .iter()
        .for_each(|mode| start(mode, format!("--gpu-mode={mode}")));
    start("none", String::new());

    for (tasks, rounds, goals) in [
        (8, 120, [Some(1.02), Some(1.02), None]),
        (192, 80, [Some(1.05); 3]),
    ] {
        let step = |name: &str, command: &str| {
            format!("(. /work/{name}.env; srun --overlap --overcommit -n{tasks} {command})")
        };
        for mode in MODES {
            let told = step(mode, "printenv SLURM_JOB_GPU_MODE");
            cluster
                .n1()
                .root(&told)
                .ok()
                .is(&vec![mode; tasks].join("\n"));
        }
        let steps = [MODES[0], MODES[1], MODES[2], "none"].map(|name| step(name, "true"));
        let steps = steps.each_ref().map(String::as_str);
        let [with @ .., without] = race(cluster.n1(), "", steps, rounds);
        for ((mode, with), goal) in MODES.iter().zip(with).zip(goals) {
            row(
                &format!("A step of {tasks} tasks, with {mode} to no mode"),
                format!("{with:.1} ms | {without:.1} ms"),
                with / without,
                goal,
            );
        }
    }
}
