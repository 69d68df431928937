//! What the prolog and a step have in common: find the job's GPUs, ask the daemon, and put a refusal on record.

use std::ffi::CString;
use std::path::Path;
use std::time::Duration;

use gpu_mode_common::jobs::Jobs;
use gpu_mode_common::verdict::Verdict;
use gpu_mode_common::{NODE_FILE, RUN_DIR};
use nix::unistd::{Gid, Group, getgrouplist};

use gpu_mode_common::mode::Mode;
use gpu_mode_shared::allocation::{Allocation, Device, uncertain};
use gpu_mode_shared::audit::Record;
use gpu_mode_shared::client::{self, Control};
use gpu_mode_shared::config::Config;
use gpu_mode_shared::devices;
use gpu_mode_shared::ledger::{Job, Ledger};
use gpu_mode_shared::logging;
use gpu_mode_shared::policy::{Facts, Grant, Source};
use gpu_mode_shared::problem::{Cause, Problem};
use gpu_mode_shared::protocol::{Applied, Apply, Reply, Request};
use gpu_mode_shared::util::{join, run_path};
use gpu_mode_slurm::capture;
use gpu_mode_slurm::controller::Controller;
use gpu_mode_slurm::node::Node;

/// How long a job that named a mode waits for a daemon that is restarting, before that counts as a node fault.
const RESTART_GRACE: Duration = Duration::from_secs(5);

/// Sends a refusal to the daemon's audit log, or failing that to the system log.
pub fn put_on_record(verdict: &Verdict, asked: Option<Grant>, problem: &Problem) {
    let record = Record::denial(&Job::from(verdict), asked, problem);
    let request = Request::Record(record.clone());
    if problem.cause == Cause::Daemon
        || Control::open()
            .and_then(|mut daemon| daemon.ask(&request))
            .is_err()
    {
        logging::init(false);
        logging::record(&record);
    }
}

/// The user's groups by name and number, from the node's name service.
fn groups_of(verdict: &Verdict) -> Vec<String> {
    let primary = Gid::from_raw(verdict.gid);
    let all = CString::new(verdict.user.as_str())
        .ok()
        .and_then(|user| getgrouplist(&user, primary).ok());
    let names = |gid: Gid| {
        Group::from_gid(gid)
            .ok()
            .flatten()
            .map(|group| group.name)
            .into_iter()
            .chain([gid.to_string()])
    };
    all.unwrap_or_else(|| vec![primary])
        .into_iter()
        .flat_map(names)
        .collect()
}

/// The job's GPUs by the controller's word, for nodes on which the prolog's environment can be wrong.
fn ask_controller(node: &Node, verdict: &mut Verdict) -> Result<Allocation, Problem> {
    let gres = Controller::of(node)?
        .job_gres(verdict.job_id, &verdict.node)
        .map_err(uncertain)?;
    let Some(part) = gres.part else {
        let positions = join(&gres.gpus, ",");
        if positions != verdict.positions {
            (verdict.positions, verdict.cuda_devices) = (positions, String::new());
        }
        verdict.exact = true;
        return node.allocation_of(verdict);
    };
    // The controller does not say which GPU a share is on. Unless the prolog can be believed, it may be on any: even
    // where gres.conf shares only some GPUs, the controller can spread the shares over all.
    let mut allocation = node.allocation_of(verdict)?;
    // A prolog is told of one type only.
    let is_on_one_type =
        node.gres.types.len() <= 1 || (gres.share_items == 1 && gres.gpus.is_empty());
    if !node.prolog_at_allocation || !is_on_one_type || allocation.positions.is_empty() {
        (allocation.positions, allocation.uuids) = (node.layout.whole_positions(), Vec::new());
    }
    Ok(Allocation {
        part: allocation.part.or(Some(part)),
        ..allocation
    })
}

/// Lets a job that named a mode run with no GPU set.
fn notice(text: String) -> Applied {
    Applied {
        notices: vec![text],
        minors: Some(Vec::new()),
        ..Applied::default()
    }
}

/// The answer for a job that has no NVIDIA GPU here, which needs no daemon.
fn without_nvidia(
    allocation: &Allocation,
    asked: Option<Grant>,
) -> Option<Result<Applied, Problem>> {
    if allocation
        .positions
        .iter()
        .any(|at| allocation.layout.device(*at) != Ok(Device::Foreign))
    {
        return None;
    }
    Some(match asked.map(|asked| asked.mode) {
        None => Ok(Applied::default()),
        Some(mode) if allocation.positions.is_empty() => Ok(notice(format!(
            "--gpu-mode={mode} has no effect, as the job has no GPU on this node; ask for some with --gpus-per-node=N"
        ))),
        Some(Mode::P2p) => Ok(notice(
            "the job's GPUs are not NVIDIA's and have no compute mode, so none was set".into(),
        )),
        Some(mode) => Err(Cause::NotNvidia.says(format!(
            "the job's GPUs are not NVIDIA's and have no {mode} mode; drop --gpu-mode"
        ))),
    })
}

/// One attempt to give a job its mode.
pub struct Attempt<'a> {
    pub verdict: &'a mut Verdict,
    pub asked: Option<Grant>,
}

impl Attempt<'_> {
    fn is_in_prolog(&self) -> bool {
        self.asked.is_none_or(|asked| asked.source != Source::Step)
    }

    fn obtain(&mut self, has_default: &mut Option<bool>) -> Result<Applied, Problem> {
        Jobs::default().prepare()?;
        let is_needless = self.asked.is_none() && self.would_capture_in_vain();
        if is_needless {
            return Ok(Applied::default());
        }
        let verdict = &*self.verdict;
        let node = if self.is_in_prolog() {
            capture::for_prolog(Path::new(&verdict.slurm_conf), &verdict.node)?
        } else {
            capture::for_step(&verdict.node)?
        };
        node.check_consumable()?;
        let applied = self.obtain_on(&node, has_default)?;
        if let Some(minors) = &applied.minors {
            self.verdict.device_check = Some(node.device_check(minors, &devices::present()));
        }
        Ok(applied)
    }

    fn obtain_on(
        &mut self,
        node: &Node,
        has_default: &mut Option<bool>,
    ) -> Result<Applied, Problem> {
        let in_prolog = self.is_in_prolog();
        let (verdict, asked) = (&mut *self.verdict, self.asked);
        let grace = if asked.is_some() {
            RESTART_GRACE
        } else {
            Duration::ZERO
        };
        let greet = || client::persist(grace, || Control::open()?.greeting());
        verdict.exact |= node.is_ordinary();
        verdict.hearsay = !node.prolog_at_allocation && verdict.het_leader.is_none();
        // A step then starts a later component's prolog, with the first component's mode or none.
        if !node.prolog_at_allocation && verdict.het_leader.is_some() {
            let limit = "heterogeneous jobs can name a mode only with PrologFlags=Alloc; tell your admin if you need one";
            if verdict.named.is_some() {
                return Err(Cause::Uncertain.says(limit));
            } else if verdict.het_leader != Some(verdict.job_id)
                && in_prolog
                && verdict.notices.is_empty()
            {
                verdict.notices.push(format!(
                    "any --gpu-mode of this component was not applied: {limit}"
                ));
            }
        }

        let has_nvidia = node
            .layout
            .devices
            .iter()
            .any(|device| *device != Device::Foreign);
        let allocation = if verdict.exact || !has_nvidia {
            node.allocation_of(verdict)?
        } else if asked.is_some() || *has_default.insert(greet()?.has_default) {
            ask_controller(node, verdict)?
        } else {
            return Ok(Applied::default());
        };
        if let Some(answer) = without_nvidia(&allocation, asked) {
            return answer;
        }

        let greeting = greet()?;
        *has_default = Some(greeting.has_default);
        let groups = if greeting.needs_groups {
            groups_of(verdict)
        } else {
            Vec::new()
        };
        // From here on the epilog must tell the daemon, even if this process is killed.
        verdict.held = true;
        Jobs::default().write(verdict)?;
        let request = Request::Apply(Apply {
            job: Job::from(&*verdict),
            groups,
            asked,
            allocation,
        });
        let Reply::Applied(applied) = client::persist(grace, || Control::open()?.ask(&request))?
        else {
            return Err(client::unexpected());
        };
        verdict.held = applied.held;
        Ok(applied)
    }

    /// Whether a missing capture is of no use to this job, which names no mode: it has no default, and no GPU is left
    /// changed. Such a job is not to wait for a `slurmd -G` that may fail, or hang, for every job anew.
    fn would_capture_in_vain(&self) -> bool {
        let holds_nothing =
            || Ledger::load(Path::new(RUN_DIR)).is_ok_and(|ledger| ledger.holdings.is_empty());
        !run_path(NODE_FILE).exists() && holds_nothing() && !self.misses_default()
    }

    /// Whether the job would have had a default, as far as the file on disk tells.
    fn misses_default(&self) -> bool {
        let Ok(Config { policy, .. }) = Config::load() else {
            return false;
        };
        let groups = if policy.needs_groups() {
            groups_of(self.verdict)
        } else {
            Vec::new()
        };
        let gpus = self.verdict.positions.split(',').count();
        let facts = Facts {
            job: &Job::from(&*self.verdict),
            groups: &groups,
            gpus,
        };
        matches!(policy.decide(&facts, None), Ok(Some(_)))
    }

    /// On success the verdict has the mode and the notices. A problem is on record by the time it is returned.
    pub fn run(mut self) -> Result<(), Problem> {
        let mut has_default = None;
        let obtained = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            self.obtain(&mut has_default)
        }));
        let applied = match obtained.unwrap_or_else(|_| Err(super::crashed())) {
            Ok(applied) => applied,
            Err(_)
                if self.asked.is_none()
                    && (has_default == Some(false) || !self.misses_default()) =>
            {
                return Ok(());
            }
            Err(problem) => {
                put_on_record(self.verdict, self.asked, &problem);
                return Err(problem);
            }
        };
        if let Some(problem) = applied.problem {
            return Err(problem);
        }
        self.verdict.in_force = applied.grant.map(|grant| grant.mode);
        for notice in applied.notices {
            if !self.verdict.notices.contains(&notice) {
                self.verdict.notices.push(notice);
            }
        }
        Ok(())
    }
}
