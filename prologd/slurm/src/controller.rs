//! The questions and orders that go to the Slurm controller.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use gpu_mode_common::text::printable;

use crate::command;
use crate::job_gres::{self, JobGres};
use crate::node::Node;
use crate::slurmd::Slurmd;
use gpu_mode_shared::config::Config;
use gpu_mode_shared::hostlist;
use gpu_mode_shared::util::{hostname, short_hostname};

/// Slurm's commands retry for minutes if they are left to.
const LIMIT: Duration = Duration::from_secs(20);
/// In any other state, one that we do not know included, a job may still be on its nodes.
const ENDED_STATES: [&str; 13] = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PENDING",
    "PREEMPTED",
    "REQUEUED",
    "REQUEUE_HOLD",
    "SPECIAL_EXIT",
    "TIMEOUT",
];

pub struct Controller {
    /// The folder of `scontrol` and its siblings.
    pub bin: PathBuf,
    slurm_conf: Option<PathBuf>,
    library_path: Option<String>,
}

impl Controller {
    /// The commands under `slurm_prefix`, or else beside this slurmd, or else on `PATH`.
    pub fn beside(slurmd: Option<&Slurmd>, slurm_conf: Option<&Path>) -> io::Result<Controller> {
        let library_path = slurmd.and_then(|slurmd| slurmd.library_path.clone());
        let slurmd = slurmd.map(|slurmd| slurmd.program.as_path());
        let prefix = Config::load().ok().and_then(|config| config.slurm_prefix);
        let mut folders: Vec<PathBuf> = prefix.iter().map(|prefix| prefix.join("bin")).collect();
        folders.extend(
            slurmd
                .iter()
                .flat_map(|path| path.ancestors().skip(1).take(2))
                .map(|up| up.join("bin")),
        );
        folders.extend(slurmd.and_then(Path::parent).map(Path::to_owned));
        folders.extend(
            std::env::var_os("PATH")
                .iter()
                .flat_map(std::env::split_paths)
                .filter(|dir| dir.is_absolute()),
        );
        folders.push("/usr/bin".into());
        let bin = folders
            .into_iter()
            .find(|folder| folder.join("scontrol").is_file());
        let bin = bin.ok_or_else(|| {
            io::Error::other("scontrol is not beside slurmd; set slurm_prefix in prologd.toml")
        })?;
        Ok(Controller {
            bin,
            slurm_conf: slurm_conf.map(Path::to_owned),
            library_path,
        })
    }

    pub fn of(node: &Node) -> io::Result<Controller> {
        Controller::beside(Some(&node.slurmd), Some(&node.slurm_conf))
    }

    pub fn command(&self, program: &str) -> Command {
        command::new(
            &self.bin.join(program),
            self.slurm_conf.as_deref(),
            self.library_path.as_deref(),
        )
    }

    pub fn run(&self, program: &str, words: &[&str]) -> io::Result<String> {
        let mut command = self.command(program);
        command.args(words);
        command::output(command, LIMIT)
    }

    /// The node that the controller made of this host's `slurmd -F`.
    pub fn name_of_this_host(&self) -> io::Result<String> {
        let output = self.run(
            "sinfo",
            &["--noheader", "--all", "--Node", "--format=node %N %n"],
        )?;
        let own_names = [hostname(), short_hostname()];
        let mut nodes = BTreeSet::new();
        for line in output.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["node", node, host] if own_names.iter().any(|own| own == host) => {
                    nodes.insert(node)
                }
                _ => continue,
            };
        }
        match Vec::from_iter(nodes)[..] {
            [node] => Ok(node.to_owned()),
            _ => Err(io::Error::other(format!(
                "the controller does not have one node on the host {}",
                own_names[0]
            ))),
        }
    }

    /// How to name exactly this job. One element of an array, and the leader of a heterogeneous job, have an id that
    /// also names all their siblings.
    pub fn address(&self, job_id: u32) -> io::Result<String> {
        let id = job_id.to_string();
        let output = self.run(
            "squeue",
            &[
                "--noheader",
                "--all",
                "--states=all",
                "--format=%A %i",
                "--jobs",
                &id,
            ],
        )?;
        let address = output
            .lines()
            .find_map(|line| line.trim().strip_prefix(&id)?.strip_prefix(' '));
        let is_one_job = |address: &&str| {
            address
                .bytes()
                .all(|byte| byte.is_ascii_digit() || b"_+".contains(&byte))
        };
        address
            .filter(is_one_job)
            .map(str::to_owned)
            .ok_or_else(|| io::Error::other(format!("job {id} is not known")))
    }

    pub fn job_gres(&self, job_id: u32, node: &str) -> Result<JobGres, String> {
        let show = |address: &str| self.run("scontrol", &["--details", "show", "job", address]);
        let silent = |error: io::Error| format!("the controller did not tell ({error}); try again");
        let mut output = show(&job_id.to_string()).map_err(silent)?;
        if output.matches("JobState=").count() > 1 {
            output = self
                .address(job_id)
                .and_then(|address| show(&address))
                .map_err(silent)?;
        }
        job_gres::parse(&output, job_id, node)
    }

    /// The jobs that are, or may still be, on a node. squeue's own `--nodelist` is no use: it takes a name for that of
    /// another node's host if there is one, and `localhost` for this host's.
    pub fn jobs_on(&self, node: &str) -> io::Result<Vec<u32>> {
        let output = self.run(
            "squeue",
            &[
                "--noheader",
                "--all",
                "--states=all",
                "--format=job %A %T %N",
            ],
        )?;
        let mut jobs = Vec::new();
        for line in output.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["job", _, state, ..] if ENDED_STATES.contains(&state) => {}
                ["job", _, _, nodes] if hostlist::contains(nodes, node) == Some(false) => {}
                ["job", id, _, _] => jobs.push(id.parse().map_err(io::Error::other)?),
                _ if line.contains("error: Invalid") => {
                    return Err(io::Error::other(format!("squeue: {line:.200}")));
                }
                _ => {}
            }
        }
        // An empty list ends every job, so it must not come of a wrong name. This fails for a node that is not known.
        if jobs.is_empty() {
            self.run("scontrol", &["--all", "show", &format!("node={node}")])?;
        }
        Ok(jobs)
    }

    /// Drains a node with our reason, unless it has one. Slurm's own "Prolog error" then leaves ours in place.
    pub fn drain(&self, node: &str, reason: &str) -> io::Result<()> {
        let now = self.run(
            "sinfo",
            &[
                "--noheader",
                "--all",
                "--Node",
                "--format=reason %E",
                &format!("--nodes={node}"),
            ],
        )?;
        if now.lines().any(|line| line.trim_end() == "reason none") {
            self.run(
                "scontrol",
                &[
                    "update",
                    &format!("NodeName={node}"),
                    "State=DRAIN",
                    &printable(&format!("Reason=gpu-mode: {reason}")),
                ],
            )?;
        }
        Ok(())
    }
}
