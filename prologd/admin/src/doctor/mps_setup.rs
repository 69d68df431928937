//! Could a job have the `mps` that a rule allows?

use gpu_mode_core::node::Node;
use gpu_mode_core::policy::Policy;
use gpu_mode_hooks::mps::program;
use gpu_mode_job::mode::JobMode;

use super::Diagnosis;

const CHECK: &str = "mps";

pub fn check(policy: &Policy, node: &Node, report: &mut Diagnosis) {
    if !policy.may_allow(JobMode::Mps) {
        return;
    }
    let obstacles: Vec<_> = node
        .obstacles_to_mps()
        .into_iter()
        .chain(program::check_installed().err())
        .collect();
    if obstacles.is_empty() {
        report.ok(CHECK, "Slurm's settings and NVIDIA's programs are there");
    }
    for obstacle in obstacles {
        let fix = obstacle.what_to_do.unwrap_or_default();
        report.error(CHECK, obstacle.what_happened, fix);
    }
}
