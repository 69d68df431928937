//! What the helper and the repair commands need of the node around them. The property test puts a
//! model behind this.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use gpu_mode_core::audit::Record;
use gpu_mode_core::client;
use gpu_mode_core::gpu::{Minor, Uuid};
use gpu_mode_core::groups::Groups;
use gpu_mode_core::ledger::Ledger;
use gpu_mode_core::policy::Policy;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::{Greeting, Reply, Report, Request};
use gpu_mode_job::jobs::Jobs;
use gpu_mode_job::verdict::Facts;
use gpu_mode_slurm::controller::commands::{Commands, TimeLimits};
use gpu_mode_slurm::node::Node;

/// Who wants to know the node. That decides how far what is stored may be read afresh.
#[derive(Clone, Copy)]
pub enum NodeFor<'a> {
    Prolog(&'a Facts),
    Step(&'a Facts),
    /// An admin's command that needs only the node's name.
    Name(&'a Node),
    /// An admin's command that may change GPUs.
    Admin(&'a Node),
}

pub trait Surroundings {
    fn run_dir(&self) -> &Path;
    /// A variable of this process.
    fn variable(&self, name: &str) -> Option<String>;
    fn now(&self) -> Instant;
    fn sleep(&self, length: Duration);
    /// How long this process has been running.
    fn age(&self) -> Duration;

    /// What was captured of slurmd, as it is stored.
    fn stored_node(&self) -> Option<Node>;
    /// The node as slurmd has it now.
    fn current_node(&self, purpose: NodeFor<'_>) -> Result<Node, Problem>;
    /// Slurm's commands, with the slurm.conf that a job's prolog was given, or else slurmd's.
    fn slurm(&self, job: Option<&Facts>, limits: TimeLimits) -> io::Result<Box<dyn Commands + '_>>;

    fn greeting(&self) -> Result<Greeting, Problem>;
    fn ask_daemon(&self, request: &Request) -> Result<Reply, Problem>;
    /// By the configuration on disk. `None` if that cannot be loaded.
    fn policy(&self) -> Option<Policy>;

    fn user_name(&self, uid: u32) -> String;
    fn groups_of(&self, job: &Facts) -> Groups;
    /// The GPUs that have a device file.
    fn present_gpus(&self) -> Vec<Minor>;

    /// Fails if NVIDIA's MPS programs are missing.
    fn find_mps_programs(&self) -> Result<(), Problem>;
    /// Makes sure that the job has an MPS daemon for these GPUs that answers.
    fn ensure_mps(&self, job: &Facts, step_id: u32, gpus: &[Uuid]) -> Result<(), Problem>;
    fn jobs_with_mps(&self) -> Vec<u32>;
    fn remove_mps(&self, job_id: u32) -> io::Result<()>;

    /// Removes the empty cgroups of ended jobs that a helper has made Slurm forget.
    fn remove_left_cgroups(&self);

    /// These two write to the system log alone.
    fn log_record(&self, record: &Record);
    fn log_error(&self, job_id: u32, text: &str);

    fn jobs(&self) -> Jobs {
        Jobs::under(self.run_dir())
    }

    fn ledger(&self) -> io::Result<Ledger> {
        Ledger::load(self.run_dir())
    }

    /// Asks the daemon for work whose result is audit records.
    fn have_done(&self, request: &Request) -> Report {
        client::report_in(self.ask_daemon(request))
    }
}
