//! What the hooks and the repair commands need besides the files in `/run/gpu-mode`: the clock, the
//! controller, the daemon and the logs. The property test puts a model behind this.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use gpu_mode_core::audit::Record;
use gpu_mode_core::cause::Cause;
use gpu_mode_core::client::{self, Control};
use gpu_mode_core::config::Config;
use gpu_mode_core::gpu::Minor;
use gpu_mode_core::ledger::Ledger;
use gpu_mode_core::node::Node;
use gpu_mode_core::policy::Policy;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::{Reply, Report, Request};
use gpu_mode_core::{devices, logging, unanswered};
use gpu_mode_job::device_check::{self, Access};
use gpu_mode_job::jobs::Jobs;
use gpu_mode_job::verdict::Facts;
use gpu_mode_job::{RUN_DIR, wait};
use gpu_mode_slurm::controller::Controller;
use gpu_mode_slurm::controller::commands::{Commands, TimeLimits};
use gpu_mode_slurm::slurmd::process::slurmd_beside_parent;

use crate::mps::{Mps, RealMps};

pub trait System {
    fn run_dir(&self) -> &Path;
    /// A variable of this process.
    fn variable(&self, name: &str) -> Option<String>;
    /// How long this process has been running.
    fn age(&self) -> Duration;
    /// As [`wait::until`].
    fn wait_until(
        &self,
        limit: Duration,
        pause: Duration,
        is_done: &mut dyn FnMut() -> bool,
    ) -> bool;
    /// Slurm's commands, with the slurm.conf that a job's prolog was given, or else slurmd's.
    fn slurm(&self, job: Option<&Facts>, limits: TimeLimits) -> io::Result<Box<dyn Commands + '_>>;
    fn ask_daemon(&self, request: &Request) -> Result<Reply, Problem>;
    /// `None` if the configuration cannot be loaded.
    fn policy_on_disk(&self) -> Option<Policy>;
    /// The GPUs that have a device file.
    fn present_gpus(&self) -> Vec<Minor>;
    fn access_to_gpu(&self, minor: u32) -> Access;
    fn mps(&self) -> &dyn Mps;
    /// These two write to the system log alone.
    fn log_record(&self, record: &Record);
    fn log_error(&self, job_id: u32, text: &str);
}

impl dyn System + '_ {
    pub fn jobs(&self) -> Jobs {
        Jobs::under(self.run_dir())
    }

    pub fn ledger(&self) -> io::Result<Ledger> {
        Ledger::load(self.run_dir())
    }

    pub fn stored_node(&self) -> Option<Node> {
        Node::load(self.run_dir())
    }

    pub fn daemons_policy(&self) -> Result<Policy, Problem> {
        match self.ask_daemon(&Request::Policy)? {
            Reply::Policy(policy) => Ok(policy),
            _ => Err(client::unexpected()),
        }
    }

    /// Asks the daemon for work whose result is audit records.
    pub fn have_done(&self, request: &Request) -> Report {
        client::report_in(self.ask_daemon(request))
    }
}

pub struct RealSystem {
    started: Instant,
}

impl Default for RealSystem {
    fn default() -> RealSystem {
        RealSystem {
            started: Instant::now(),
        }
    }
}

impl System for RealSystem {
    fn run_dir(&self) -> &Path {
        Path::new(RUN_DIR)
    }

    fn variable(&self, name: &str) -> Option<String> {
        gpu_mode_job::variable(name)
    }

    fn age(&self) -> Duration {
        self.started.elapsed()
    }

    fn wait_until(
        &self,
        limit: Duration,
        pause: Duration,
        is_done: &mut dyn FnMut() -> bool,
    ) -> bool {
        wait::until(limit, pause, is_done)
    }

    fn slurm(&self, job: Option<&Facts>, limits: TimeLimits) -> io::Result<Box<dyn Commands + '_>> {
        let node = Node::stored();
        let jobs_conf = job
            .map(|job| Path::new(&job.slurm_conf))
            .filter(|path| path.is_absolute());
        let slurmds_conf = node.as_ref().map(|node| node.slurm_conf.as_path());
        // With no record of slurmd, the program that started this one shows where Slurm is.
        let slurmd = node
            .as_ref()
            .map_or_else(slurmd_beside_parent, |node| node.slurmd.clone());
        let controller = Controller::beside(Some(&slurmd), jobs_conf.or(slurmds_conf))?;
        Ok(Box::new(controller.within(limits)))
    }

    fn ask_daemon(&self, request: &Request) -> Result<Reply, Problem> {
        Control::open()?.ask(request)
    }

    fn policy_on_disk(&self) -> Option<Policy> {
        Config::load().ok().map(|config| config.policy)
    }

    fn present_gpus(&self) -> Vec<Minor> {
        devices::present()
    }

    fn access_to_gpu(&self, minor: u32) -> Access {
        device_check::access_to_gpu(minor)
    }

    fn mps(&self) -> &dyn Mps {
        &RealMps
    }

    fn log_record(&self, record: &Record) {
        logging::init(logging::To::SystemLog);
        logging::record(record);
        if record.cause == Some(Cause::Daemon) {
            let _ = unanswered::add_one(self.run_dir());
        }
    }

    fn log_error(&self, job_id: u32, text: &str) {
        logging::init(logging::To::SystemLog);
        tracing::error!(job_id, "job {job_id}: {text}");
    }
}
