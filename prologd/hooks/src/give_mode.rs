//! What the prolog and a step have in common: find the job's GPUs, ask the daemon, and store its
//! answer in the verdict.

use std::time::Duration;

use gpu_mode_core::allocation::{Allocation, Device};
use gpu_mode_core::audit::Record;
use gpu_mode_core::client;
use gpu_mode_core::gpu::Minor;
use gpu_mode_core::owner::Owner;
use gpu_mode_core::policy::{Grant, Source};
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::{Applied, Apply, MoreFacts, Reply, Request};
use gpu_mode_job::STEP_HOLDS_STAGE;
use gpu_mode_job::cause::Cause;
use gpu_mode_job::device_check::DeviceCheck;
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::verdict::{Gpus, Granted, Superseded, Verdict};
use gpu_mode_slurm::node::Node;

use crate::surroundings::{NodeFor, Surroundings};
use crate::{due, find_gpus, rule_facts};

/// How long a job that may be due a change waits for a daemon that is restarting, before that
/// counts as a node fault.
const RESTART_GRACE: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Why a job did not get its mode.
pub enum Denial {
    /// The helper's own finding, which is not on record yet.
    Helpers(Problem),
    /// The daemon's answer, which it has put on record.
    Daemons {
        problem: Problem,
        request: u32,
        gpus_are_unchanged: bool,
    },
}

impl Denial {
    pub fn problem(&self) -> &Problem {
        match self {
            Denial::Helpers(problem) | Denial::Daemons { problem, .. } => problem,
        }
    }
}

impl<P: Into<Problem>> From<P> for Denial {
    fn from(problem: P) -> Denial {
        Denial::Helpers(problem.into())
    }
}

/// One request of a job or a step for a mode.
pub struct ModeRequest<'a> {
    on: &'a dyn Surroundings,
    asked: Option<Grant>,
    /// As this process last read or changed it.
    pub verdict: Verdict,
    /// The job's GPUs, once they have been found.
    pub allocation: Option<Allocation>,
}

/// The mode that the job has named.
pub(crate) fn asked_by(verdict: &Verdict) -> Option<Grant> {
    let mode = verdict.status().named?;
    Some(Grant {
        mode,
        source: Source::Option,
    })
}

/// Takes other vendors' GPUs out of an allocation. Returns what a job that has named a mode is told
/// of those, or of having no GPU at all.
fn keep_nvidia(
    allocation: &mut Allocation,
    asked: Option<JobMode>,
) -> Result<Option<String>, Problem> {
    let count = allocation.positions.len();
    let layout = &allocation.layout;
    allocation
        .positions
        .retain(|at| layout.device(*at) != Ok(Device::Foreign));
    match asked {
        None => Ok(None),
        Some(mode) if count == 0 => Ok(Some(format!(
            "--gpu-mode={mode} has no effect, as the job has no GPU on this node; ask for some \
             with --gpus-per-node=N"
        ))),
        Some(_) if allocation.positions.len() == count => Ok(None),
        Some(JobMode::P2p) => Ok(Some(
            "the job has GPUs that are not NVIDIA's and have no compute mode, so none was set there"
                .to_owned(),
        )),
        Some(mode) => Err(Problem::new(
            Cause::NotNvidia,
            format!("the job has GPUs that are not NVIDIA's and have no {mode} mode"),
        )
        .advise("drop --gpu-mode")),
    }
}

/// Sends a refusal to the daemon's audit log, or failing that to the system log.
pub fn put_on_record(
    on: &dyn Surroundings,
    verdict: &Verdict,
    asked: Option<Grant>,
    problem: &Problem,
) {
    let record = Record::denial(&Owner::Job(verdict.facts().into()), asked, problem);
    let sent = match problem.cause {
        Cause::Daemon => Err(problem.clone()),
        _ => on.ask_daemon(&Request::Record(record.clone())),
    };
    if sent.is_err() {
        on.log_record(&record);
    }
}

impl<'a> ModeRequest<'a> {
    pub fn new(
        on: &'a dyn Surroundings,
        verdict: Verdict,
        asked: Option<Grant>,
    ) -> ModeRequest<'a> {
        ModeRequest {
            on,
            asked,
            verdict,
            allocation: None,
        }
    }

    /// On success, the verdict lets the job's tasks start.
    pub fn run(&mut self) -> Result<(), Denial> {
        let node = self.node()?;
        let mut answer = Granted {
            named: self.asked.map(|asked| asked.mode),
            is_stage: self.is_for_step()
                && self.verdict.status().named.is_none()
                && self.on.variable(STEP_HOLDS_STAGE).is_some(),
            ..Granted::default()
        };
        let notice = find_gpus::check_heterogeneous(&node, &self.verdict)?;
        answer
            .notices
            .extend(notice.filter(|_| !self.is_for_step()));
        let (mut allocation, gpus) = match self.find_gpus(&node)? {
            Found::Gpus(allocation, gpus) => (allocation, gpus),
            Found::NoNeed(gpus) => return self.grant_without_daemon(gpus, answer),
        };
        let notice = keep_nvidia(&mut allocation, answer.named)?;
        answer.notices.extend(notice);
        self.allocation = Some(allocation.clone());
        if allocation.positions.is_empty() {
            answer.device_check = answer.named.map(|_| self.device_check(&node, &[]));
            return self.grant_without_daemon(gpus, answer);
        }
        let (request, applied) = self.ask_daemon(&node, gpus, allocation)?;
        answer.in_force = applied.grant.map(|grant| grant.mode);
        answer.device_check = applied
            .minors
            .as_ref()
            .map(|minors| self.device_check(&node, minors));
        answer.notices.extend(applied.notices);
        self.leave_out_what_was_told(&mut answer);
        let granted = self.change(|verdict| {
            if !applied.held {
                verdict.nothing_is_held(request);
            }
            verdict.grant(request, &answer)
        })?;
        granted.map_err(|Superseded| Problem::overtaken().into())
    }

    fn is_for_step(&self) -> bool {
        self.asked.is_some_and(|asked| asked.source == Source::Step)
    }

    fn node(&self) -> Result<Node, Problem> {
        let job = self.verdict.facts();
        let purpose = if self.is_for_step() {
            NodeFor::Step(job)
        } else {
            NodeFor::Prolog(job)
        };
        let node = self.on.current_node(purpose)?;
        node.check_consumable()?;
        Ok(node)
    }

    fn find_gpus(&self, node: &Node) -> Result<Found, Problem> {
        let gpus = find_gpus::as_told(node, &self.verdict);
        if !find_gpus::needs_controller(node, &gpus) {
            return Ok(Found::Gpus(node.allocation_of(&gpus)?, gpus));
        }
        let has_need =
            self.asked.is_some() || due::may_meet_leftovers(self.on, &self.verdict, None);
        if !has_need {
            let has_default = match self.on.greeting() {
                Ok(greeting) => greeting.has_default,
                Err(_) => due::may_have_default(self.on, &self.verdict, None),
            };
            if !has_default {
                return Ok(Found::NoNeed(gpus));
            }
        }
        let (allocation, gpus) =
            find_gpus::ask_controller(self.on, node, self.verdict.facts(), gpus)?;
        Ok(Found::Gpus(allocation, gpus))
    }

    /// Returns the request's number in the verdict, and what was granted.
    fn ask_daemon(
        &mut self,
        node: &Node,
        gpus: Gpus,
        allocation: Allocation,
    ) -> Result<(u32, Applied), Denial> {
        let (on, asked) = (self.on, self.asked);
        // This is stored even if the daemon does not answer, since it tells `status` and
        // `reconcile` whose GPUs these are.
        let greeting = self.through_restart(|| on.greeting());
        let is_asking = greeting.is_ok();
        self.change(|verdict| {
            verdict.learn_gpus(gpus);
            if is_asking {
                verdict.begin_request(asked.map(|asked| asked.mode));
            }
        })?;
        let request = self.verdict.status().request;
        let mut apply = Apply {
            job: self.verdict.facts().into(),
            groups: Vec::new(),
            asked,
            allocation,
            request,
            more: MoreFacts::default(),
        };
        let greeting = greeting?;
        rule_facts::add(on, &greeting, &self.verdict, &mut apply);
        apply.more.mps = greeting.allows_mps.then(|| self.check_node_for_mps(node));
        let apply = Request::Apply(apply);
        let Reply::Applied(applied) = self.through_restart(|| on.ask_daemon(&apply))? else {
            return Err(client::unexpected().into());
        };
        match applied.problem {
            None => Ok((request, applied)),
            Some(problem) if applied.unrecorded => Err(Denial::Helpers(problem)),
            Some(problem) => {
                if !applied.held {
                    let _ = self.change(|verdict| verdict.nothing_is_held(request));
                }
                Err(Denial::Daemons {
                    problem,
                    request,
                    gpus_are_unchanged: applied.unchanged,
                })
            }
        }
    }

    fn check_node_for_mps(&self, node: &Node) -> Result<(), Problem> {
        node.obstacles_to_mps()
            .into_iter()
            .next()
            .map_or_else(|| self.on.find_mps_programs(), Err)
    }

    /// Tries again for a while after the first failure to reach the daemon, if the job needs it.
    /// One of another version is about to be restarted by the upgrade.
    fn through_restart<T>(&self, attempt: impl Fn() -> Result<T, Problem>) -> Result<T, Problem> {
        let mut result = attempt();
        let is_away = |result: &Result<T, Problem>| {
            result.as_ref().is_err_and(|problem| {
                problem.cause == Cause::Daemon || *problem == client::other_version()
            })
        };
        if !is_away(&result) || !self.needs_daemon() {
            return result;
        }
        let deadline = self.on.now() + RESTART_GRACE;
        while is_away(&result) && self.on.now() + RETRY_PAUSE < deadline {
            self.on.sleep(RETRY_PAUSE);
            result = attempt();
        }
        result
    }

    fn needs_daemon(&self) -> bool {
        self.asked.is_some()
            || due::may_be_due_change(self.on, &self.verdict, self.allocation.as_ref())
    }

    fn grant_without_daemon(&mut self, gpus: Gpus, mut answer: Granted) -> Result<(), Denial> {
        let request = self.verdict.status().request;
        self.leave_out_what_was_told(&mut answer);
        let granted = self.change(|verdict| {
            verdict.learn_gpus(gpus);
            verdict.grant(request, &answer)
        })?;
        granted.map_err(|Superseded| Problem::overtaken().into())
    }

    /// A notice of the prolog's that still holds for a step is not shown twice.
    fn leave_out_what_was_told(&self, answer: &mut Granted) {
        let was_told = self.is_for_step() && self.on.jobs().was_told(self.verdict.facts().job_id);
        if was_told {
            answer
                .notices
                .retain(|notice| !self.verdict.status().notices.contains(notice));
        }
    }

    fn device_check(&self, node: &Node, set: &[Minor]) -> DeviceCheck {
        node.device_check(set, &self.on.present_gpus())
    }

    fn change<T>(&mut self, transition: impl FnOnce(&mut Verdict) -> T) -> Result<T, Problem> {
        let job = self.verdict.facts();
        let (verdict, result) = self.on.jobs().change(job.job_id, job.run, transition)?;
        self.verdict = verdict;
        Ok(result)
    }
}

enum Found {
    Gpus(Allocation, Gpus),
    /// It would take a call to the controller, and the job has no use for the answer.
    NoNeed(Gpus),
}
