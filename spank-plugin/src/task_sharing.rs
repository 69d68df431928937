//! Lets the bound tasks of a `p2p` step open each other's GPUs.
//!
//! With `ConstrainDevices=yes`, Slurm denies a task the GPUs that it is not bound to, unless `srun` has
//! `--gres-flags=allow-task-sharing`. A plugin can give it that flag only through a variable, and
//! only before `srun` has read its options. So this has to go by the words of the command line.

use std::time::Duration;

use gpu_mode_job::device_check::{self, Access};
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::mps::DEVICES_VARIABLE;
use gpu_mode_job::variable;
use gpu_mode_node::{Host, helper};

use crate::host::{self, Spank};
use crate::real_host::RealHost;

/// Slurm has the flag from 23.11 on.
const SLURM_HAS_FLAG: bool = slurm_sys::SLURM_VERSION_NUMBER >= 0x17_0b_00;
const FLAG: &str = "allow-task-sharing";
/// `--gres-flags` replaces the other flags of this variable, and keeps ours.
const FLAGS_VARIABLE: &str = "SLURM_GRES_FLAGS";
/// Tells the tasks that the last of those flags is ours.
const ADDED_VARIABLE: &str = "SLURM_STEP_GPU_MODE_SHARING";

const BINDING_OPTIONS: [&str; 5] = [
    "--gpus-per-task",
    "--gpu-bind",
    "--ntasks-per-gpu",
    "--tres-bind",
    "--tres-per-task",
];
/// By these, `sbatch` and `salloc` pass the same options on.
const BINDING_VARIABLES: [&str; 5] = [
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
];
const OTHER_JOBS_GPU: &str = "Slurm has bound this task to a GPU that is not its step's; use \
    --gpus-per-node, and tell your admin that this node may lack ConstrainDevices=yes";
const HELPER_LIMIT: Duration = Duration::from_secs(5);

/// The options before the user's command, each with what may be its value.
fn options(words: &[String]) -> Vec<(&str, &str)> {
    let mut found = Vec::new();
    let mut words = words.iter().map(String::as_str).peekable();
    while let Some(word) = words.next_if(|word| word.starts_with('-') && *word != "--") {
        let may_take_next = word.starts_with("--") || word.len() == 2;
        found.push(word.split_once('=').unwrap_or_else(|| {
            let next = words.next_if(|next| may_take_next && !next.starts_with('-'));
            (word, next.unwrap_or_default())
        }));
    }
    found
}

/// With the flag, Slurm binds `closest` and MIG instances as if the step had the node's first GPUs.
fn wants_flag(
    words: &[String],
    mode_so_far: Option<String>,
    variable: &dyn Fn(&str) -> Option<String>,
) -> bool {
    let options = options(words);
    let values_of = |names: &'static [&str]| {
        let named = options.iter().filter(|(name, _)| names.contains(name));
        named.map(|(_, value)| (*value).to_owned())
    };
    let mode = values_of(&["--gpu-mode", "--gpu_cmode"]).next_back();
    let mut bindings: Vec<String> = values_of(&BINDING_OPTIONS).collect();
    bindings.extend(BINDING_VARIABLES.into_iter().filter_map(variable));
    mode.or(mode_so_far).and_then(|it| it.parse().ok()) == Some(JobMode::P2p)
        && !bindings.is_empty()
        && !bindings.iter().any(|binding| binding.contains("closest"))
        && !variable(DEVICES_VARIABLE).is_some_and(|gpus| gpus.contains("MIG-"))
}

/// Without device cgroups the flag is not needed, and Slurm would name other jobs' GPUs for it.
fn site_constrains_devices() -> bool {
    let program = helper::installed_program(&RealHost);
    let environment = Vec::from_iter(variable("SLURM_CONF").map(|path| ("SLURM_CONF", path)));
    let end = RealHost.run(
        &[&program, "constrains-devices"],
        &environment,
        HELPER_LIMIT,
    );
    end.is_ok_and(|end| end.code == Some(0))
}

/// As `srun` starts. `mode_so_far` is what the step has if no option names a mode.
pub fn add_flag(mode_so_far: Option<String>) {
    let words = std::env::args_os().skip(1);
    let words = Vec::from_iter(words.map(|word| word.to_string_lossy().into_owned()));
    if SLURM_HAS_FLAG && wants_flag(&words, mode_so_far, &variable) && site_constrains_devices() {
        let flags = variable(FLAGS_VARIABLE).map_or(FLAG.to_owned(), |own| format!("{own},{FLAG}"));
        host::set_own_variable(FLAGS_VARIABLE, Some(&flags));
        host::set_own_variable(ADDED_VARIABLE, Some("1"));
    }
}

/// In each task, which gets the flags back that its user had. This node may have another cgroup.conf
/// than the one that `srun` has read, so the task's GPUs are checked too.
pub fn take_flag_back(spank: &Spank, steps_gpus: &str) -> Result<(), &'static str> {
    if spank.task_variable(ADDED_VARIABLE).is_none() {
        return Ok(());
    }
    let tasks_gpus = spank.long_task_variable(DEVICES_VARIABLE);
    let is_steps = |gpu| steps_gpus.split(',').any(|it| it == gpu);
    if tasks_gpus
        .as_deref()
        .is_some_and(|gpus| !gpus.split(',').all(is_steps))
    {
        return Err(OTHER_JOBS_GPU);
    }
    let flags = spank.long_task_variable(FLAGS_VARIABLE).unwrap_or_default();
    spank.set_task_variable(FLAGS_VARIABLE, flags.strip_suffix(&format!(",{FLAG}")));
    spank.set_task_variable(ADDED_VARIABLE, None);
    Ok(())
}

/// In a task of a step in `p2p` mode.
pub fn notice_of_hidden_peers(steps_gpus: &str, jobs_minors: &[u32]) -> Option<&'static str> {
    let is_open = |minor: &&u32| device_check::access_to_gpu(**minor) != Access::Denied;
    let wanted = steps_gpus.split_terminator(',').count();
    // MIG instances can outnumber their GPUs.
    if jobs_minors.iter().filter(is_open).count() >= wanted.min(jobs_minors.len()) {
        return None;
    }
    Some(if SLURM_HAS_FLAG {
        "this step's tasks cannot open each other's GPUs; give srun --gpus-per-task with \
         --gres-flags=allow-task-sharing, or --gpu-bind=none"
    } else {
        "this step's tasks cannot open each other's GPUs; give srun --gpu-bind=none"
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_p2p_step_with_bound_tasks_gets_the_flag() {
        // The words, the job's mode, whether the job binds its tasks, and the answer.
        for (line, jobs_mode, job_binds, expected) in [
            (
                "-n2 --gpus-per-task=1 --gpu-mode=p2p app",
                None,
                false,
                true,
            ),
            (
                "-n 2 --gpu-bind single:1 --gpu-mode p2p app",
                None,
                false,
                true,
            ),
            ("--overlap --gpus-per-task 1 app", Some("p2p"), false, true),
            ("app", Some("p2p"), true, true),
            ("app", Some("p2p"), false, false),
            ("app", Some("mps"), true, false),
            ("--gpu-mode=exclusive app", Some("p2p"), true, false),
            ("-n2 app --gpu-mode=p2p", None, true, false),
            ("-n 2 app --gpu-mode=p2p", None, true, false),
            ("--gpu-bind=verbose,closest app", Some("p2p"), true, false),
        ] {
            let words = Vec::from_iter(line.split(' ').map(str::to_owned));
            let variable =
                |name: &str| (job_binds && name == "SLURM_GPUS_PER_TASK").then(|| "1".to_owned());
            let answer = wants_flag(&words, jobs_mode.map(str::to_owned), &variable);
            assert_eq!(answer, expected, "{line}");
        }
    }
}
