//! The real surroundings: slurmd, the controller, the daemon's socket and the name service.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use gpu_mode_core::audit::Record;
use gpu_mode_core::client::Control;
use gpu_mode_core::config::Config;
use gpu_mode_core::gpu::{Minor, Uuid};
use gpu_mode_core::groups::{self, Groups};
use gpu_mode_core::policy::Policy;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::{Greeting, Reply, Request};
use gpu_mode_core::{devices, logging, unanswered};
use gpu_mode_job::RUN_DIR;
use gpu_mode_job::cause::Cause;
use gpu_mode_job::verdict::Facts;
use gpu_mode_slurm::controller::Controller;
use gpu_mode_slurm::controller::commands::{Commands, TimeLimits};
use gpu_mode_slurm::node::Node;
use gpu_mode_slurm::slurmd::process::Slurmd;
use gpu_mode_slurm::slurmd::setup;

use crate::surroundings::{NodeFor, Surroundings};
use crate::{left_cgroups, mps};

pub struct ThisNode {
    started: Instant,
}

impl Default for ThisNode {
    fn default() -> ThisNode {
        ThisNode {
            started: Instant::now(),
        }
    }
}

impl Surroundings for ThisNode {
    fn run_dir(&self) -> &Path {
        Path::new(RUN_DIR)
    }

    fn variable(&self, name: &str) -> Option<String> {
        gpu_mode_job::variable(name)
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn sleep(&self, length: Duration) {
        std::thread::sleep(length);
    }

    fn age(&self) -> Duration {
        self.started.elapsed()
    }

    fn stored_node(&self) -> Option<Node> {
        Node::stored()
    }

    fn current_node(&self, purpose: NodeFor<'_>) -> Result<Node, Problem> {
        match purpose {
            NodeFor::Prolog(job) => setup::for_prolog(Path::new(&job.slurm_conf), &job.node),
            NodeFor::Step(job) => setup::for_step(&job.node),
            NodeFor::Name(stored) => setup::completed(stored),
            NodeFor::Admin(stored) => setup::for_admin(stored),
        }
    }

    fn slurm(&self, job: Option<&Facts>, limits: TimeLimits) -> io::Result<Box<dyn Commands + '_>> {
        let node = Node::stored();
        let jobs_conf = job
            .map(|job| Path::new(&job.slurm_conf))
            .filter(|path| path.is_absolute());
        let slurmds_conf = node.as_ref().map(|node| node.slurm_conf.as_path());
        // With no capture, the program that started this one shows where Slurm is.
        let slurmd = node
            .as_ref()
            .map_or_else(Slurmd::beside_parent, |node| node.slurmd.clone());
        let controller = Controller::beside(Some(&slurmd), jobs_conf.or(slurmds_conf))?;
        Ok(Box::new(controller.within(limits)))
    }

    fn greeting(&self) -> Result<Greeting, Problem> {
        Control::open()?.greeting()
    }

    fn ask_daemon(&self, request: &Request) -> Result<Reply, Problem> {
        Control::open()?.ask(request)
    }

    fn policy(&self) -> Option<Policy> {
        Config::load().ok().map(|config| config.policy)
    }

    fn user_name(&self, uid: u32) -> String {
        groups::user_name(uid).unwrap_or_default()
    }

    fn groups_of(&self, job: &Facts) -> Groups {
        groups::of(&job.user, job.gid)
    }

    fn present_gpus(&self) -> Vec<Minor> {
        devices::present()
    }

    fn find_mps_programs(&self) -> Result<(), Problem> {
        mps::program::check_installed()
    }

    fn ensure_mps(&self, job: &Facts, step_id: u32, gpus: &[Uuid]) -> Result<(), Problem> {
        mps::ensure(job, step_id, gpus)
    }

    fn jobs_with_mps(&self) -> Vec<u32> {
        mps::job_ids()
    }

    fn remove_mps(&self, job_id: u32) -> io::Result<()> {
        mps::remove(job_id)
    }

    fn remove_left_cgroups(&self) {
        let jobs = self.jobs();
        let has_no_verdict = |job_id| jobs.read(job_id).is_none();
        left_cgroups::remove(Path::new(left_cgroups::SLICE), &has_no_verdict);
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
