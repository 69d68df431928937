//! The verdict: what the prolog learned of a job on this node, and whether its tasks may start.
//!
//! Its parts can be read by anyone. They change only by the methods in `transitions.rs`, and a
//! stored verdict only through [`Jobs::change`](crate::jobs::Jobs::change).

mod facts;
mod format;
mod transitions;

pub use facts::{Facts, PROLOG_VARIABLES, new_run, requested_mode};
pub use transitions::{Granted, Superseded};

use crate::device_check::{Access, DeviceCheck};
use crate::mode::JobMode;
use crate::plugin_args::OnNodeFault;

/// One run of one job on this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    facts: Facts,
    gpus: Gpus,
    status: Status,
}

impl Verdict {
    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    pub fn gpus(&self) -> &Gpus {
        &self.gpus
    }

    pub fn status(&self) -> &Status {
        &self.status
    }

    /// A GPU that this process can open although it was not set for the job.
    pub fn unset_gpu(&self, access: impl Fn(u32) -> Access) -> Option<u32> {
        self.status.device_check.as_ref()?.unset_gpu(access)
    }

    /// Whether the job may be due a mode, and no prolog has said yet if it has it.
    pub fn awaits_mode(&self) -> bool {
        let may_be_due = self.status.named.is_some() || self.gpus.known != Known::NotAtAll;
        self.status.state == State::Pending && may_be_due
    }
}

/// What Slurm has said of the job's GPUs on this node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gpus {
    /// Positions in slurmd's GRES list, with commas.
    pub positions: String,
    /// The prolog's `CUDA_VISIBLE_DEVICES`.
    pub cuda_devices: String,
    pub known: Known,
    /// The node has no `PrologFlags=Alloc`, so a step's launch may have started the prolog. A step
    /// from outside the job does not know the job's mode.
    pub without_alloc: bool,
}

/// How far [`Gpus::positions`] can be believed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Known {
    /// They are the prolog's environment, which on some nodes is wrong.
    #[default]
    FromProlog,
    /// They are exactly the job's GPUs, and whole ones.
    Exactly,
    /// No prolog wrote this verdict.
    NotAtAll,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub state: State,
    /// The mode that the job, or one of its steps, asked for.
    pub named: Option<JobMode>,
    /// `named` is a step's, and each step that names it holds the job's [stage
    /// lock](crate::jobs::Jobs::join_stage). A later step may name another once they have all
    /// ended.
    pub is_stage: bool,
    /// The prolog gave the job the site's default or baseline. A step may have replaced it since.
    pub has_default: bool,
    /// The mode that the job's GPUs were verified to be in.
    pub in_force: Option<JobMode>,
    /// What is checked before each step starts. The first release wrote none.
    pub device_check: Option<DeviceCheck>,
    /// Goes up with each request to the daemon and whatever overtakes one. An answer counts only
    /// under the number of its request.
    pub request: u32,
    /// The daemon may hold GPUs for this job id, so the epilog must tell it.
    pub daemon_may_hold: bool,
    pub notices: Vec<String>,
}

/// Whether the job's tasks may start.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// The prolog has not finished.
    #[default]
    Pending,
    Running,
    Refused(Refusal),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// What happened, and what to do.
    pub text: String,
    /// `None` if the job goes on, and only its later steps are refused.
    pub stop: Option<Stop>,
}

/// How Slurm is to stop a refused job. It stays in the verdict until the job's epilog, so that
/// whoever meets it can tell Slurm again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    Fail,
    /// A batch job is requeued without this node. Any other fails.
    Requeue,
    /// With the name of the cause, which leads the node's reason.
    Drain(String),
}

impl Stop {
    pub fn is_drain(&self) -> bool {
        matches!(self, Stop::Drain(_))
    }

    /// Whether a prolog has to fail if it cannot tell the controller of this, so that Slurm stops
    /// the job. What a user has typed never drains a node.
    pub fn fails_hook_if_untold(&self, setting: OnNodeFault) -> bool {
        match self {
            Stop::Fail => false,
            Stop::Requeue => setting == OnNodeFault::Drain,
            Stop::Drain(_) => true,
        }
    }
}

impl Status {
    pub fn refusal(&self) -> Option<&Refusal> {
        match &self.state {
            State::Refused(refusal) => Some(refusal),
            State::Pending | State::Running => None,
        }
    }

    pub fn stop(&self) -> Option<&Stop> {
        self.refusal()?.stop.as_ref()
    }

    /// Whether the job is due a mode on this node, whoever chose it.
    pub fn is_due_mode(&self) -> bool {
        self.named.is_some() || self.has_default || self.in_force.is_some()
    }
}
