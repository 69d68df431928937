//! The promises, as they can be seen from outside.

use gpu_mode_admin::audit::open_changes::OpenChanges;
use gpu_mode_core::audit::{Event, Outcome};
use gpu_mode_core::ledger::{Holding, Ledger};
use gpu_mode_core::owner::OwnerId;
use gpu_mode_core::util::join;
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::mps;
use gpu_mode_job::plugin_args::OnNodeFault;
use gpu_mode_job::step::Step;
use gpu_mode_job::verdict::{Stop, Verdict};
use gpu_mode_node::step::StepStart;

use crate::driver::gpu_id;
use crate::world::{Controller, Fault, Hold, Hook, Job, JobState, NODES, State, World, is_mig};

/// The verdict of the job's present run.
fn verdict_of(world: &World, job: &Job, node: usize) -> Option<Verdict> {
    let verdict = world.jobs(node).read(job.id)?;
    let start_time = verdict.facts().launch.split('/').nth(2)?;
    (start_time == job.start_time.to_string()).then_some(verdict)
}

fn running_on(state: &State, node: usize) -> impl Iterator<Item = &Job> {
    state
        .jobs
        .values()
        .filter(move |job| job.state == JobState::Running && job.on(node).is_some())
}

/// The mode that the job named, or else the site's default, unless a step may have replaced that.
fn due_mode(world: &World, job: &Job, node: usize) -> Option<JobMode> {
    let place = job.on(node).unwrap();
    if job.named.is_some() || place.has_step_asked || place.is_shard || is_mig(node, place.gpus[0])
    {
        return job.named;
    }
    let (policy, gpus) = (&world.0.config.policy, place.gpus.len() as u32);
    let mut rules = policy.rules.iter();
    let rule = rules.find(|rule| (rule.gpus.min..=rule.gpus.max).contains(&gpus));
    rule.and_then(|rule| rule.default).or(policy.baseline)
}

#[track_caller]
fn assert_gpus_have(state: &State, job: &Job, node: usize, mode: JobMode) {
    for minor in &job.on(node).unwrap().gpus {
        let gpu = &state.nodes[node].gpus[*minor];
        let has_it = gpu.mode == mode.compute_mode() || gpu.has_drifted;
        assert!(
            has_it,
            "job {} is told of {mode}, and GPU {minor} of n{node} is {}",
            job.id, gpu.mode
        );
    }
}

/// A task can start at any moment, so this holds for the verdicts at every point.
pub fn no_task_would_get_a_wrong_mode(world: &World, node: usize) {
    let state = world.state();
    for job in running_on(&state, node) {
        let Some(verdict) = verdict_of(world, job, node) else {
            continue;
        };
        let task = Step {
            job_mode: job.named.map(|mode| mode.to_string()),
            ..Step::default()
        };
        if !task.is_allowed_by(&verdict) {
            continue;
        }
        let told = verdict.status().in_force;
        let due = due_mode(world, job, node);
        assert!(
            due.is_none() || told == due,
            "job {} would run without its mode on n{node}",
            job.id
        );
        if let Some(mode) = told {
            assert_gpus_have(&state, job, node, mode);
        }
    }
}

pub fn the_task_has_what_it_asked_for(
    world: &World,
    job: &Job,
    node: usize,
    task: &Step,
    told: Option<JobMode>,
) {
    let asked = task.step_mode.as_ref().map(|mode| mode.parse().unwrap());
    for mode in asked.into_iter().chain(due_mode(world, job, node)) {
        assert_eq!(
            told,
            Some(mode),
            "a task of job {} runs without its mode",
            job.id
        );
    }
    if let Some(mode) = told {
        assert_gpus_have(&world.state(), job, node, mode);
        if job.on(node).unwrap().is_shard {
            world.count("a share was granted");
        }
    }
}

pub fn mps_serves_the_tasks_gpus(world: &World, job: &Job, node: usize, admission: &StepStart) {
    assert_eq!(
        admission.mps_gpus.is_some(),
        admission.in_force == Some(JobMode::Mps)
    );
    let Some(answer) = &admission.mps_gpus else {
        return;
    };
    let own: Vec<_> = job
        .on(node)
        .unwrap()
        .gpus
        .iter()
        .map(|gpu| gpu_id(*gpu).uuid)
        .collect();
    let daemon = world.state().nodes[node]
        .mps
        .get(&job.id)
        .cloned()
        .flatten();
    assert_eq!(
        daemon.as_ref(),
        Some(&own),
        "job {} is told of MPS on n{node}",
        job.id
    );
    assert_eq!(
        mps::visible_devices(answer, None, &|_| true),
        Some(join(own, ","))
    );
    world.count("a task was given MPS");
}

/// A share changes nothing, so it can be on a GPU whose job's epilog has never come. That job may
/// be found to be over, and be put back, at any time after the share's prolog.
pub fn no_earlier_mode_is_left(world: &World, job: &Job, node: usize) {
    let place = job.on(node).unwrap();
    let own = OwnerId::Job(verdict_of(world, job, node).unwrap().facts().into());
    let is_leftover = |holding: &Holding| {
        let is_a_jobs = holding.owner.id() != own && holding.owner.job().is_some();
        let was_known = place.over_before_prolog.contains(&holding.owner.id());
        is_a_jobs && !holding.is_share && (!place.is_shard || was_known)
    };
    let ledger = world.ledger(node);
    for gpu in place.gpus.iter().filter(|gpu| !is_mig(node, **gpu)) {
        assert!(
            !ledger.on(&gpu_id(*gpu).uuid).any(is_leftover),
            "job {} runs in an earlier job's mode",
            job.id
        );
    }
}

pub fn no_job_with_processes_is_taken_to_be_over(world: &World, node: usize) {
    for job in world.state().jobs.values() {
        let has_processes = job.on(node).is_some_and(|place| place.has_processes);
        assert!(
            !has_processes || verdict_of(world, job, node).is_some(),
            "job {} is taken to be over under its processes",
            job.id
        );
    }
}

/// When a prolog returns, a job that it has refused can no longer start.
pub fn a_refusal_has_reached_slurm(world: &World, job_id: u32, node: usize) {
    let job = world.state().jobs[&job_id].clone();
    let Some(stop) =
        verdict_of(world, &job, node).and_then(|verdict| verdict.status().stop().cloned())
    else {
        return;
    };
    if job.state == JobState::Running {
        assert!(
            !stop.is_drain(),
            "the prolog of job {job_id} has not failed"
        );
        let must_fail = stop == Stop::Requeue && world.0.on_node_fault == OnNodeFault::Drain;
        let is_left_to_batch_step =
            job.is_batch && job.comment.contains(&format!("[run {}", job.restarts + 1));
        assert!(
            is_left_to_batch_step || job.is_excused || (job.is_untold && !must_fail),
            "Slurm does not know that job {job_id} is refused"
        );
    }
}

pub fn every_node_gave_its_mode(world: &World, job_id: u32) {
    let job = world.state().jobs[&job_id].clone();
    // Only a script can wait for its other nodes.
    if job.is_excused || (job.is_untold && !job.is_batch) {
        return;
    }
    let is_due = |node: &usize| due_mode(world, &job, *node).is_some();
    let nodes = job.places.iter().map(|place| place.node);
    for node in nodes.clone().filter(is_due) {
        // A refusal that owes nothing is a mode that an admin, or a fault, took away after the
        // prolog.
        let was_given = verdict_of(world, &job, node)
            .is_some_and(|verdict| verdict.status().stop().is_none() && !verdict.awaits_mode());
        assert!(was_given, "job {job_id} starts without its mode on n{node}");
    }
    if job.is_batch && nodes.filter(is_due).count() > 1 {
        world.count(match (job.named, job.hold) {
            (_, Hold::Held | Hold::Released) => "a held job started on several nodes",
            (Some(_), Hold::Never) => "a job with a mode started on several nodes",
            (None, Hold::Never) => "a job with a default started on several nodes",
        });
    }
}

pub fn what_an_epilog_left_is_logged(
    world: &World,
    job_id: u32,
    node: usize,
    logged_before: usize,
) {
    let state = world.state();
    let here = &state.nodes[node];
    let is_left = world
        .ledger(node)
        .holdings
        .iter()
        .any(|holding| holding.owner.id().job_id() == Some(job_id) && !holding.is_share);
    if state.is_calm && here.engine.is_none() && here.has_helper && is_left {
        let is_logged = here.system_log[logged_before..]
            .iter()
            .any(|record| record.event == Event::Restore);
        assert!(
            is_logged,
            "no log says that job {job_id} has left GPUs changed"
        );
    }
}

pub fn every_change_is_held_and_on_record(world: &World, node: usize) {
    let (state, ledger) = (world.state(), world.ledger(node));
    let baseline = world.0.config.policy.baseline.map(JobMode::compute_mode);
    for (minor, gpu) in state.nodes[node].gpus.iter().enumerate() {
        let uuid = gpu_id(minor).uuid;
        let holding = ledger.on(&uuid).find(|holding| !holding.is_share);
        let is_at_rest = gpu.mode == gpu.found || Some(gpu.mode) == baseline;
        assert!(
            is_at_rest || holding.is_some(),
            "GPU {minor} of n{node} is left in {}, and is not in the ledger",
            gpu.mode
        );
        // The log tells each GPU's mode, unless the ledger shows a change that is still to be
        // settled.
        let is_unsettled = holding.is_some_and(|holding| !holding.is_held());
        let is_as_logged = gpu
            .logged
            .as_ref()
            .is_none_or(|logged| logged == gpu.mode.nvml_name());
        assert!(
            is_unsettled || is_as_logged,
            "GPU {minor} of n{node} is {}, and logged as {:?}",
            gpu.mode,
            gpu.logged
        );
    }
}

/// What is known of a node before a `reconcile` that nothing will disturb.
pub struct Before {
    records: usize,
    has_daemon: bool,
}

impl Before {
    pub fn reconcile(world: &World, node: usize) -> Option<Before> {
        let state = world.state();
        let here = &state.nodes[node];
        let is_undisturbed =
            state.is_calm && state.depth == 0 && state.controller == Controller::Up;
        is_undisturbed.then(|| Before {
            records: here.audit_log.len(),
            has_daemon: here.engine.is_some(),
        })
    }

    pub fn check_that_reconcile_did_its_work(&self, world: &World, node: usize) {
        let mut state = world.state();
        for job in running_on(&state, node)
            .filter(|job| job.places.iter().all(|place| place.prolog == Hook::Done))
        {
            let stop =
                verdict_of(world, job, node).and_then(|verdict| verdict.status().stop().cloned());
            assert_eq!(
                stop, None,
                "job {} was refused, and goes on after reconcile",
                job.id
            );
        }
        if !self.has_daemon {
            return;
        }
        let here = &mut state.nodes[node];
        let ledger = world.ledger(node);
        let mut must_drain = ledger.holdings.iter().any(Holding::is_stuck);
        for (minor, gpu) in here.gpus.iter_mut().enumerate() {
            if here.nvml_loads && gpu.fault != Some(Fault::Lost) {
                gpu.has_drifted = false;
                let uuid = gpu_id(minor).uuid;
                let is_unmended = ledger.on(&uuid).any(|it| {
                    !it.is_share && it.is_held() && it.grant().mode.compute_mode() != gpu.mode
                });
                must_drain |= is_unmended && world.0.on_node_fault == OnNodeFault::Drain;
            }
        }
        let has_failed = here.audit_log[self.records..]
            .iter()
            .any(|record| record.result != Outcome::Ok);
        assert!(
            !must_drain || has_failed,
            "reconcile has no record of what it could not do on n{node}"
        );
        assert!(
            !must_drain || here.drain_reason.is_some(),
            "n{node} is not drained"
        );
    }
}

/// With the faults mended and all jobs over.
pub fn nothing_is_left(world: &World) {
    for node in 0..NODES {
        every_change_is_held_and_on_record(world, node);
        let jobs = world.jobs(node);
        assert_eq!(world.ledger(node), Ledger::default());
        assert_eq!((jobs.live(), jobs.marked()), (Vec::new(), Vec::new()));
        assert_eq!(world.state().nodes[node].mps, Default::default());
        let mut open = OpenChanges::default();
        let abandoned: Vec<_> = world.state().nodes[node]
            .audit_log
            .iter()
            .flat_map(|record| open.follow(record))
            .collect();
        assert_eq!([abandoned, open.finish()].concat(), []);
    }
}
