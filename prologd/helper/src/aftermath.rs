//! What the controller is told after a refusal or a node fault.
//!
//! Failing tasks is not enough on a node where none may ever start, as with `salloc` and ssh, or mpirun. So a refused
//! job is also cancelled, after a moment in which a task that does start can print the reason.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use gpu_mode_common::jobs::Jobs;
use gpu_mode_common::text::message;
use gpu_mode_common::verdict::Verdict;

use crate::Ending;
use gpu_mode_shared::logging;
use gpu_mode_shared::problem::Problem;
use gpu_mode_slurm::controller::Controller;
use gpu_mode_slurm::node::Node;

/// For the job to start listening, and then for the message to arrive.
const BEFORE_NOTIFY: Duration = Duration::from_millis(1500);
const BEFORE_CANCEL: Duration = Duration::from_secs(1);
/// For a controller that is restarting.
const ATTEMPTS: u32 = 30;
const BETWEEN_ATTEMPTS: Duration = Duration::from_secs(4);

fn controller(slurm_conf: &str) -> io::Result<Controller> {
    let slurm_conf = Some(Path::new(slurm_conf)).filter(|path| path.is_absolute());
    Controller::beside(Node::stored().as_ref().map(|node| &node.slurmd), slurm_conf)
}

fn complain(job_id: u32, what: &str, error: &io::Error) {
    logging::init(false);
    tracing::error!(job_id, "job {job_id}: cannot {what}: {error}");
}

/// Puts our line in the job's `AdminComment`, after what the site has there and in place of an earlier line of ours.
fn comment(controller: &Controller, address: &str, line: &str) -> io::Result<String> {
    let words = [
        "--noheader",
        "--all",
        "--states=all",
        "--Format=JobID:0|,admin_comment:0",
        "--jobs",
        address,
    ];
    let rows = controller.run("squeue", &words)?;
    let old = rows
        .lines()
        .find_map(|row| row.split_once('|'))
        .map_or("", |(_, old)| old);
    let sites = old
        .split("gpu-mode: ")
        .next()
        .filter(|text| *text != "(null)")
        .unwrap_or_default()
        .trim();
    let new = format!("{sites} {line}");
    controller.run(
        "scontrol",
        &[
            "update",
            &format!("JobId={address}"),
            &format!("AdminComment={}", new.trim_start()),
        ],
    )
}

/// Gives the drain that the failing hook is about to cause a reason that an admin can act on.
pub fn drain(job: &Verdict, problem: &Problem) {
    let result = controller(&job.slurm_conf).and_then(|controller| {
        controller.drain(&job.node, &problem.text)?;
        comment(
            &controller,
            &controller.address(job.job_id)?,
            &message(&job.node, &problem.text),
        )
    });
    if let Err(error) = result {
        complain(
            job.job_id,
            "tell the controller why this node drains",
            &error,
        );
    }
}

/// The arguments of `gpu-mode end-job`.
#[derive(clap::Args)]
pub struct EndJob {
    job_id: u32,
    /// The job to cancel: this one, or the leader of its heterogeneous job.
    target: u32,
    /// The run to end, or 0 if it has no verdict.
    run: u64,
    slurm_conf: String,
    line: String,
}

/// Starts a process that outlives the hook, since the job cannot show the reason before its prolog has returned.
pub fn end_job_soon(verdict: &Verdict, problem: &Problem, has_verdict: bool) {
    let (target, run) = (
        verdict.het_leader.unwrap_or(verdict.job_id),
        if has_verdict { verdict.run } else { 0 },
    );
    let mut command = Command::new("/proc/self/exe");
    command.args([
        "end-job",
        "--",
        &verdict.job_id.to_string(),
        &target.to_string(),
        &run.to_string(),
    ]);
    command.args([&verdict.slurm_conf, &message(&verdict.node, &problem.text)]);
    // slurmd kills the hook's process group, and waits for everyone who holds its output open.
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    let spawned = command
        .env_clear()
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn();
    match spawned {
        Ok(child) => move_to_root_cgroup(child.id()),
        Err(error) => complain(verdict.job_id, "cancel the refused job", &error),
    }
}

/// With cgroup v2, systemd cannot start slurmd 26.05 again while any process is left in its cgroup. With v1 there is
/// no such file, and no such trouble.
fn move_to_root_cgroup(pid: u32) {
    let file = OpenOptions::new()
        .write(true)
        .open("/sys/fs/cgroup/cgroup.procs");
    let _ = file.and_then(|mut file| file.write_all(pid.to_string().as_bytes()));
}

impl EndJob {
    /// False once the epilog has run: the id may then be a requeued job's, on other nodes.
    fn is_still_here(&self) -> bool {
        self.run == 0
            || Jobs::default()
                .read(self.job_id)
                .is_some_and(|verdict| verdict.run == self.run)
    }

    fn attempt(&self, commented: &mut bool) -> io::Result<()> {
        let controller = controller(&self.slurm_conf)?;
        let address = controller.address(self.target)?;
        *commented = *commented || comment(&controller, &address, &self.line).is_ok();
        sleep(BEFORE_NOTIFY);
        if self.is_still_here() {
            // This fails if nothing of the job is listening yet.
            let _ = controller.run(
                "scontrol",
                &["notify", &self.target.to_string(), &self.line],
            );
            sleep(BEFORE_CANCEL);
        }
        if self.is_still_here() {
            // All of a heterogeneous job, but one element of an array.
            controller.run("scancel", &[address.split('+').next().unwrap_or(&address)])?;
        }
        Ok(())
    }

    pub fn run(&self) -> Ending {
        let mut commented = false;
        for _ in 0..ATTEMPTS {
            let Err(error) = self.attempt(&mut commented) else {
                break;
            };
            if !self.is_still_here() {
                break;
            }
            complain(self.job_id, "cancel the refused job yet", &error);
            sleep(BETWEEN_ATTEMPTS);
        }
        Ending::Done
    }
}
