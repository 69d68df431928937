//! Could a job have the `mps` that a rule allows, in all its processes?

use std::path::Path;

use gpu_mode_core::node::Node;
use gpu_mode_core::policy::Policy;
use gpu_mode_hooks::mps::program;
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::mps;
use gpu_mode_slurm::slurmd::conf::read_text;

use super::Diagnosis;
use super::site::{Site, installed};
use crate::script_search::{Search, scripts_of};

const CHECK: &str = "mps";
const SSHD_STACK: &str = "/etc/pam.d/sshd";
const MODULE: &str = "pam_gpu_mode.so";
/// The files from which a login can get its job's variables, and the word that shows it.
const LOGIN_FILES: [(&str, &str); 5] = [
    (SSHD_STACK, MODULE),
    ("/etc/pam.d/common-session", MODULE),
    ("/etc/pam.d/password-auth", MODULE),
    ("/etc/bash.bashrc", "mps-env"),
    ("/etc/bashrc", "mps-env"),
];

/// Whether a line of the file has the word, outside a comment.
fn has_word(file: &Path, word: &str) -> bool {
    let text = read_text(file).unwrap_or_default();
    let mut code = text.lines().filter_map(|line| line.split('#').next());
    code.any(|line| line.contains(word))
}

fn check_logins(report: &mut Diagnosis) {
    let serves_logins = |(file, word)| has_word(Path::new(file), word);
    if !Path::new(SSHD_STACK).exists() || LOGIN_FILES.into_iter().any(serves_logins) {
        return;
    }
    let module = installed("libexec/gpu-mode").join(MODULE);
    report.warning(
        CHECK,
        "a job's ssh logins, and ranks that mpirun starts through ssh, get no MPS",
        format!(
            "add `session optional {}` at the end of {SSHD_STACK}",
            module.display()
        ),
    );
}

/// Slurm's sample for `gres/mps` sets the node DOWN if any MPS daemon outlives its `quit`.
fn check_scripts(site: &Site, report: &mut Diagnosis) {
    for key in ["Prolog", "Epilog", "HealthCheckProgram"] {
        let files = Search::of(&scripts_of(&site.conf, key)).files_read;
        for script in files.iter().filter(|file| has_word(file, mps::CONTROL)) {
            report.warning(
                CHECK,
                format!(
                    "{key}: {} looks after MPS daemons, and may take a job's own for a stuck one",
                    script.display()
                ),
                "keep that script off the nodes whose rules allow mps",
            );
        }
    }
}

pub fn check(site: &Site, policy: &Policy, node: &Node, report: &mut Diagnosis) {
    if !policy.may_allow(JobMode::Mps) {
        return;
    }
    match node.check_can_give_mps().and(program::check_installed()) {
        Ok(()) => report.ok(CHECK, "the plugin and NVIDIA's programs are there"),
        Err(obstacle) => {
            let fix = obstacle.what_to_do.unwrap_or_default();
            report.error(CHECK, obstacle.what_happened, fix);
        }
    }
    check_logins(report);
    check_scripts(site, report);
}
