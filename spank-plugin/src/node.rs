//! In slurmd, the prolog and the epilog: starts the helper when there is work for it.

use std::path::Path;
use std::time::Duration;

use gpu_mode_common::jobs::Jobs;
use gpu_mode_common::plugin_args::Args;
use gpu_mode_common::text::message;
use gpu_mode_common::verdict::{Outcome, Verdict, variable};
use gpu_mode_common::{NODE_FILE, RUN_DIR};

use crate::helper::{self, Ending};
use crate::{Failed, HookResult, host};

/// How long slurmd's start may be held up. Past it, the first job's prolog captures the GRES list instead.
const CAPTURE_LIMIT: Duration = Duration::from_secs(45);
const START_LIMIT: Duration = Duration::from_secs(5);
/// Starts the script `$0` outside slurmd's cgroup, where with v2 it would keep systemd from restarting slurmd 26.05.
const IN_BACKGROUND: &str = r#"procs=/sys/fs/cgroup/cgroup.procs; [ ! -e $procs ] || echo $$ >$procs
/bin/sh -c "$0" - "$@" >/dev/null &"#;

/// Puts on record what the helper could not.
pub fn report(job_id: u32, text: &str) {
    host::syslog(&format!("gpu-mode: job {job_id}: {text}"));
}

pub fn slurmd_starts(args: &Args) {
    for word in &args.not_understood {
        host::log_error(&format!(
            "gpu-mode: ignoring the plugin argument '{word}'; see gpu-mode(1)"
        ));
    }
    let _ = std::fs::remove_file(Path::new(RUN_DIR).join(NODE_FILE));
    // Nodes without GPUs need no helper.
    if Path::new(&args.helper).exists() {
        match helper::run_hook(args, &["capture"], CAPTURE_LIMIT) {
            Ending::Done(cause) if cause.is_empty() => {}
            Ending::Done(cause) | Ending::NodeFault(cause) | Ending::Broken(cause) => {
                host::log_error(&format!("gpu-mode: {cause}"));
            }
        }
    }
}

/// Leaves a process behind, in a session of its own, since slurmd kills the hook's process group.
fn end_job_soon(jobs: &Jobs, verdict: &Verdict, cause: &str) {
    let slurmstepd = std::env::current_exe().unwrap_or_default();
    let folder = slurmstepd.parent().unwrap_or(&slurmstepd).to_string_lossy();
    let (target, file) = (
        verdict.het_leader.unwrap_or(verdict.job_id).to_string(),
        jobs.path(verdict.job_id, ""),
    );
    let start = [
        "/usr/bin/setsid",
        "/bin/sh",
        "-c",
        IN_BACKGROUND,
        include_str!("end_job.sh"),
    ];
    let (file, line) = (file.to_string_lossy(), message(&verdict.node, cause));
    let words = [&start[..], &[&folder, &target, &file, &line]].concat();
    helper::run_program(
        &words,
        &[
            format!("SLURM_CONF={}", verdict.slurm_conf),
            "PATH=/usr/bin:/bin".to_owned(),
        ],
        START_LIMIT,
    );
}

pub fn prolog(args: &Args) -> HookResult {
    let Some(fresh) = Verdict::from_prolog(variable).filter(|_| !args.disabled) else {
        return Ok(());
    };
    let jobs = Jobs::default();
    let wanted = variable("SPANK_GPU_MODE").is_some() || !fresh.positions.is_empty();
    let mut cause = String::new();
    if wanted {
        match helper::run_hook(
            args,
            &["prolog", "--on-node-fault", args.on_node_fault],
            helper::JOB_LIMIT,
        ) {
            Ending::Done(_) => return Ok(()),
            Ending::NodeFault(fault) => return node_fault(&fault),
            Ending::Broken(why) => cause = why,
        }
        let consequence = if fresh.named.is_some() {
            "refused"
        } else {
            "runs with no default mode"
        };
        report(fresh.job_id, &format!("{consequence}: {cause}"));
    }
    // Even a CPU job gets a verdict: its tasks may carry the mode of another component of a heterogeneous job.
    let mut verdict = jobs.begin(fresh);
    if verdict.outcome == Outcome::Pending {
        verdict.go_without(cause);
        let _ = jobs.write(&verdict);
    }
    if let Outcome::Refused(cause) = &verdict.outcome {
        end_job_soon(&jobs, &verdict, cause);
    }
    Ok(())
}

/// Runs under `disabled=yes` too, for the jobs that started before.
pub fn epilog(args: &Args) -> HookResult {
    let Some(job_id) = variable("SLURM_JOB_ID").and_then(|id| id.parse().ok()) else {
        return Ok(());
    };
    let jobs = Jobs::default();
    let known = jobs.read(job_id).is_some();
    // The mark comes first, so the daemon restores at its next chance even if the helper never runs.
    let marked = jobs.end(job_id);
    if marked || !known {
        match helper::run_hook(args, &["epilog"], helper::JOB_LIMIT) {
            Ending::NodeFault(fault) => return node_fault(&fault),
            Ending::Broken(cause) if marked => {
                report(job_id, &format!("restore left to the daemon: {cause}"))
            }
            _ => {}
        }
    }
    Ok(())
}

fn node_fault(fault: &str) -> HookResult {
    host::log_error(&format!("gpu-mode: {fault}"));
    Err(Failed)
}
