//! Gets a job or a step its mode: finds the job's GPUs, asks the daemon, and stores the answer in
//! the verdict. [`ModeRequest::run`] is the whole of it.

use std::path::Path;
use std::time::Duration;

use gpu_mode_core::allocation::Allocation;
use gpu_mode_core::cause::Cause;
use gpu_mode_core::client;
use gpu_mode_core::node::Node;
use gpu_mode_core::policy::{Grant, Policy, Source};
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::{Applied, Apply, Reply, Request};
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::verdict::{Granted, Superseded, Verdict};
use gpu_mode_slurm::slurmd::setup;

use crate::system::System;
use crate::{due, find_gpus, rule_facts};

/// How long a job that may be due a change waits for a daemon that is restarting, before that
/// counts as a node fault.
const RESTART_GRACE: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Why a job did not get its mode.
pub enum Denial {
    /// The helper's own finding, which is not on record yet.
    ByHelper(Problem),
    /// The daemon's answer, which it has put on record.
    ByDaemon {
        problem: Problem,
        gpus_are_unchanged: bool,
    },
}

impl<P: Into<Problem>> From<P> for Denial {
    fn from(problem: P) -> Denial {
        Denial::ByHelper(problem.into())
    }
}

/// One request of a job or a step for a mode.
pub struct ModeRequest<'a> {
    pub system: &'a dyn System,
    /// As this process last read or changed it.
    pub verdict: Verdict,
    pub asked: Option<Grant>,
    /// Whether a later step may replace the mode.
    pub is_stage: bool,
    /// The job's GPUs, once they have been found.
    pub allocation: Option<Allocation>,
}

impl ModeRequest<'_> {
    /// On success, the verdict lets the job's steps start.
    pub fn run(&mut self) -> Result<(), Denial> {
        let (system, named) = (self.system, self.asked.map(|asked| asked.mode));
        let node = self.node()?;
        let mut notices = Vec::from_iter(find_gpus::check_heterogeneous(&node, &self.verdict)?);

        let (mut allocation, gpus) = find_gpus::find(system, &node, &self.verdict, named)?;
        notices.extend(find_gpus::keep_nvidia(&mut allocation, named)?);
        self.allocation = Some(allocation.clone());
        // This is stored whatever comes next, since it tells `status` and `reconcile` whose GPUs
        // these are.
        self.change(|verdict| verdict.learn_gpus(gpus))?;

        let (request, applied) = if allocation.positions.is_empty() {
            let applied = Applied {
                minors: named.map(|_| Vec::new()),
                ..Applied::default()
            };
            (self.verdict.status().request, applied)
        } else {
            self.ask_daemon(&node, allocation)?
        };
        notices.extend(applied.notices);

        let answer = Granted {
            named,
            is_stage: self.is_stage,
            in_force: applied.grant.map(|grant| grant.mode),
            device_check: applied
                .minors
                .map(|set| node.device_check(&set, &system.present_gpus())),
            notices: self.not_told_yet(notices),
        };
        let granted = self.change(|verdict| verdict.grant(request, &answer))?;
        granted.map_err(|Superseded| Problem::overtaken().into())
    }

    fn is_for_step(&self) -> bool {
        self.asked.is_some_and(|asked| asked.source == Source::Step)
    }

    fn node(&self) -> Result<Node, Problem> {
        let (run_dir, job) = (self.system.run_dir(), self.verdict.facts());
        let node = if self.is_for_step() {
            setup::for_step(run_dir, &job.node)?
        } else {
            setup::for_prolog(run_dir, Path::new(&job.slurm_conf), &job.node)?
        };
        node.check_consumable()?;
        Ok(node)
    }

    /// Returns the request's number in the verdict, and what was granted.
    fn ask_daemon(
        &mut self,
        node: &Node,
        allocation: Allocation,
    ) -> Result<(u32, Applied), Denial> {
        let (system, asked) = (self.system, self.asked);
        let policy = self.through_restart(|| system.daemons_policy())?;
        self.change(|verdict| verdict.begin_request(asked.map(|asked| asked.mode)))?;
        let request = self.verdict.status().request;
        let apply = Request::Apply(self.build_request(&policy, node, allocation));
        let Reply::Applied(applied) = self.through_restart(|| system.ask_daemon(&apply))? else {
            return Err(client::unexpected().into());
        };
        if !applied.held {
            let _ = self.change(|verdict| verdict.nothing_is_held(request));
        }
        match applied.problem {
            None => Ok((request, applied)),
            Some(problem) if applied.unrecorded => Err(Denial::ByHelper(problem)),
            Some(problem) => Err(Denial::ByDaemon {
                problem,
                gpus_are_unchanged: applied.unchanged,
            }),
        }
    }

    /// The request, with all that the daemon's rules need to know.
    fn build_request(&self, policy: &Policy, node: &Node, allocation: Allocation) -> Apply {
        let check_mps = || {
            node.check_can_give_mps()?;
            self.system.mps().check_installed()
        };
        let may_get_mps = policy.may_allow(JobMode::Mps)
            && self.asked.is_none_or(|asked| asked.mode == JobMode::Mps);
        let gpu_count = allocation.positions.len() as u32;
        let mut apply = Apply {
            job: self.verdict.facts().into(),
            asked: self.asked,
            allocation,
            request: self.verdict.status().request,
            facts: rule_facts::known_on_node(policy, self.verdict.facts(), Some(gpu_count)),
            failure: None,
            mps: may_get_mps.then(check_mps),
        };
        apply.failure = rule_facts::complete(self.system, policy, &self.verdict, &mut apply).err();
        apply
    }

    /// Tries again for a while after the first failure to reach the daemon, if the job needs it.
    /// One of another version is about to be restarted by the upgrade.
    fn through_restart<T>(&self, attempt: impl Fn() -> Result<T, Problem>) -> Result<T, Problem> {
        let is_away = |result: &Result<T, Problem>| {
            result.as_ref().is_err_and(|problem| {
                problem.cause == Cause::Daemon || *problem == client::other_version()
            })
        };
        let mut result = attempt();
        if is_away(&result) && self.needs_daemon() {
            self.system.wait_until(RESTART_GRACE, RETRY_PAUSE, &mut || {
                result = attempt();
                !is_away(&result)
            });
        }
        result
    }

    fn needs_daemon(&self) -> bool {
        self.asked.is_some()
            || due::may_be_due_change(self.system, &self.verdict, self.allocation.as_ref())
    }

    /// A notice of the prolog's that still holds for a step is not shown twice.
    fn not_told_yet(&self, mut notices: Vec<String>) -> Vec<String> {
        if self.is_for_step() && self.system.jobs().was_told(self.verdict.facts().job_id) {
            notices.retain(|notice| !self.verdict.status().notices.contains(notice));
        }
        notices
    }

    fn change<T>(&mut self, transition: impl FnOnce(&mut Verdict) -> T) -> Result<T, Problem> {
        let job = self.verdict.facts();
        let (verdict, result) = self.system.jobs().change(job.job_id, job.run, transition)?;
        self.verdict = verdict;
        Ok(result)
    }
}
