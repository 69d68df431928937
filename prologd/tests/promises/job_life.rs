//! A job's life as Slurm runs it with `PrologFlags=Alloc`, through the plugin's real hooks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gpu_mode_core::util::join;
use gpu_mode_job::exit::Exit;
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::plugin_args::Args;
use gpu_mode_job::step::{BATCH_STEP_ID, Step};
use gpu_mode_node::step::NoStart;
use gpu_mode_node::{epilog, prolog};

use crate::checks;
use crate::processes::Process;
use crate::world::{
    Controller, GPUS, Hold, Hook, Job, JobState, LAST_GPU, NODE_WITH_SHARDS, NODES, Party, Place,
    State, World, is_mig, name_of, unless_killed,
};

/// Few, so that they are used again.
const JOB_IDS: u32 = 8;

impl Job {
    pub fn on(&self, node: usize) -> Option<&Place> {
        self.places.iter().find(|place| place.node == node)
    }
}

fn places_on(state: &State, node: usize) -> impl Iterator<Item = &Place> {
    state.jobs.values().filter_map(move |job| job.on(node))
}

pub fn free_gpus(state: &State, node: usize) -> Vec<usize> {
    (0..GPUS)
        .filter(|gpu| places_on(state, node).all(|place| !place.gpus.contains(gpu)))
        .collect()
}

fn find_place(state: &mut State, node: usize) -> Option<Place> {
    let is_only_shared =
        places_on(state, node).all(|place| place.is_shard || !place.gpus.contains(&LAST_GPU));
    let is_shard = node == NODE_WITH_SHARDS && is_only_shared && state.rng.u8(..3) == 0;
    let mut gpus = if is_shard {
        vec![LAST_GPU]
    } else {
        free_gpus(state, node)
    };
    state.rng.shuffle(&mut gpus);
    gpus.truncate(state.rng.usize(1..=2));
    if gpus.iter().any(|gpu| is_mig(node, *gpu)) {
        gpus = vec![LAST_GPU];
    }
    gpus.sort();
    let is_usable = !gpus.is_empty() && state.nodes[node].drain_reason.is_none();
    is_usable.then_some(Place {
        node,
        gpus,
        is_shard,
        prolog: Hook::Due,
        epilog: Hook::Due,
        tasks_starting: 0,
        steps: Vec::new(),
        has_processes: false,
        has_step_asked: false,
        over_before_prolog: Vec::new(),
    })
}

fn new_job(state: &mut State, id: u32) -> Job {
    let modes = [
        None,
        None,
        None,
        Some(JobMode::P2p),
        Some(JobMode::P2p),
        Some(JobMode::Exclusive),
        Some(JobMode::Exclusive),
        Some(JobMode::Prohibited),
        Some(JobMode::Mps),
        Some(JobMode::Mps),
    ];
    Job {
        id,
        named: state.rng.choice(modes).unwrap(),
        is_batch: state.rng.u8(..4) > 0,
        node_count: state.rng.choice([1, 1, 2]).unwrap(),
        state: JobState::Pending,
        places: Vec::new(),
        start_time: 0,
        restarts: 0,
        has_started: false,
        started_at: Duration::ZERO,
        hold: Hold::Never,
        is_untold: false,
        is_excused: false,
        comment: String::new(),
        excluded: Vec::new(),
        steps: 0,
    }
}

/// Gives nodes to a new job or to a requeued one, from this node on.
pub fn submit(world: &World, first_node: usize) {
    let mut state = world.state();
    let pending = state
        .jobs
        .values()
        .find(|job| job.state == JobState::Pending)
        .map(|job| job.id);
    let any_id = state.rng.u32(1..=JOB_IDS);
    let id = pending.filter(|_| state.rng.bool()).unwrap_or(any_id);
    let mut job = match state.jobs.get(&id) {
        Some(job) if job.state == JobState::Pending => job.clone(),
        Some(_) => return,
        // An id comes again only when no command is still at work that has heard of its last job.
        None if state.depth > 0 => return,
        None => new_job(&mut state, id),
    };
    let nodes = (0..NODES)
        .map(|offset| (first_node + offset) % NODES)
        .filter(|node| !job.excluded.contains(node));
    job.places = nodes
        .filter_map(|node| find_place(&mut state, node))
        .take(job.node_count)
        .collect();
    if job.places.len() < job.node_count || state.controller != Controller::Up {
        return;
    }
    state.starts += 1;
    (job.state, job.start_time, job.has_started, job.is_excused) =
        (JobState::Running, state.starts, false, false);
    (job.started_at, job.hold, job.is_untold) = (state.clock, Hold::Never, false);
    state.jobs.insert(id, job.clone());
    drop(state);
    world.tell(&format!("{job:?}"));
}

/// One of the jobs on this node that pass the test.
fn pick_job(world: &World, node: usize, test: impl Fn(&Job, &Place) -> bool) -> Option<Job> {
    let jobs = world
        .state()
        .jobs
        .values()
        .filter(|job| job.on(node).is_some_and(|place| test(job, place)))
        .cloned()
        .collect();
    world.pick(jobs)
}

fn change_place(world: &World, job: &Job, node: usize, change: impl FnOnce(&mut Place)) {
    let mut state = world.state();
    change(
        state
            .jobs
            .get_mut(&job.id)
            .unwrap()
            .places
            .iter_mut()
            .find(|place| place.node == node)
            .unwrap(),
    );
}

fn args(world: &World) -> Args {
    // The program that `helper=` names is the one that can go missing.
    Args::parse([
        format!("on_node_fault={}", world.0.on_node_fault.name()),
        "helper=/usr/bin/gpu-mode".to_owned(),
    ])
}

fn process_of(world: &World, job: &Job, node: usize) -> Process {
    let gpus = job.on(node).unwrap().gpus.clone();
    let mut environment = BTreeMap::from([
        ("SLURM_JOB_ID", job.id.to_string()),
        ("SLURM_JOB_UID", "1000".to_owned()),
        ("SLURM_JOB_GPUS", join(&gpus, ",")),
        ("SLURM_JOB_START_TIME", job.start_time.to_string()),
        ("SLURM_JOB_RESTART_COUNT", job.restarts.to_string()),
        ("SLURMD_NODENAME", name_of(node)),
        ("SLURM_JOB_NUM_NODES", job.node_count.to_string()),
    ]);
    environment.extend(job.named.map(|mode| ("SPANK_GPU_MODE", mode.to_string())));
    let mut process = Process::new(world, node);
    process.environment.extend(
        environment
            .into_iter()
            .map(|(name, value)| (name.to_owned(), value)),
    );
    process.gpus = gpus;
    process
}

/// Slurm's answer to a prolog or an epilog that fails.
fn drain_and_end(world: &World, job: &Job, node: usize) {
    let mut state = world.state();
    assert!(
        state.nodes[node].has_been_harmed,
        "a hook fails on a healthy node"
    );
    state.nodes[node]
        .drain_reason
        .get_or_insert("Prolog error".into());
    state.jobs.get_mut(&job.id).unwrap().end(false);
}

pub fn prolog(world: &World, node: usize) {
    let Some(job) = pick_job(world, node, |job, place| {
        job.state == JobState::Running && place.prolog == Hook::Due
    }) else {
        return;
    };
    run_prolog(world, job, node);
}

/// Runs the job's prologs that have not begun. Returns whether none is still at work.
pub fn finish_prologs(world: &World, job_id: u32) -> bool {
    for node in 0..NODES {
        let job = world.state().jobs[&job_id].clone();
        let is_due = job.on(node).is_some_and(|place| place.prolog == Hook::Due);
        if is_due && job.state == JobState::Running {
            world.state().depth += 1;
            run_prolog(world, job, node);
            world.state().depth -= 1;
        }
    }
    !world.state().jobs[&job_id].is_in_prolog()
}

fn run_prolog(world: &World, job: Job, node: usize) {
    world.tell(&format!("n{node}: the prolog of job {}", job.id));
    let mut over = world.ledger(node).holdings;
    over.retain(|holding| holding.is_over(&world.jobs(node)));
    change_place(world, &job, node, |place| {
        place.prolog = Hook::AtWork;
        place.over_before_prolog = over.iter().map(|holding| holding.owner.id()).collect();
    });
    let process = process_of(world, &job, node);
    let result = unless_killed(&[Party::Plugin], || prolog::run(&process, &args(world)));
    if result != Some(Ok(())) {
        drain_and_end(world, &job, node);
    }
    checks::a_refusal_has_reached_slurm(world, job.id, node);
    change_place(world, &job, node, |place| place.prolog = Hook::Done);
}

/// A `Prolog=` script runs the helper again. Slurm still counts the job as in its prolog.
pub fn second_prolog(world: &World, node: usize) {
    let is_due = |job: &Job, place: &Place| {
        let is_starting = job.has_started || job.places[0].tasks_starting > 0;
        job.is_in_prolog() && place.prolog == Hook::Done && !is_starting
    };
    let Some(job) = pick_job(world, node, is_due) else {
        return;
    };
    change_place(world, &job, node, |place| place.prolog = Hook::AtWork);
    let process = process_of(world, &job, node);
    let exit = unless_killed(&[Party::Plugin], || {
        process.run_helper(&["gpu-mode", "prolog"])
    });
    match exit {
        None | Some(Some(Exit::NodeFault(_))) => drain_and_end(world, &job, node),
        Some(None) => world.state().jobs.get_mut(&job.id).unwrap().is_excused = true,
        Some(Some(_)) => {}
    }
    change_place(world, &job, node, |place| place.prolog = Hook::Done);
}

/// Whether the task starts.
fn run_task(world: &World, job: &Job, node: usize, task: &Step) -> bool {
    world.tell(&format!("n{node}: {task:?}"));
    let mut process = process_of(world, job, node);
    process.script_of = task.is_script().then_some(job.id);
    change_place(world, job, node, |place| {
        place.tasks_starting += 1;
        place.has_step_asked |= task.step_mode.is_some();
    });
    let result = unless_killed(&[Party::Plugin], || {
        match gpu_mode_node::step::decide(&process, &args(world), task) {
            Err(NoStart::NotYet(_)) => {
                gpu_mode_node::step::keep_waiting(&process, &args(world), task.clone())
            }
            answer => answer,
        }
    });
    change_place(world, job, node, |place| place.tasks_starting -= 1);
    let now = world.state().jobs[&job.id].clone();
    let (Some(Ok(admission)), JobState::Running) = (result, now.state) else {
        return false;
    };
    let told = admission.in_force;
    checks::mps_serves_the_tasks_gpus(world, &now, node, &admission);
    checks::the_task_has_what_it_asked_for(world, &now, node, task, told);
    checks::no_earlier_mode_is_left(world, &now, node);
    change_place(world, job, node, |place| place.has_processes = true);
    true
}

fn task_of(job: &Job, step_id: u32) -> Step {
    Step {
        job_id: job.id,
        step_id,
        uid: 1000,
        has_gpus: true,
        nodes: job.node_count as u32,
        job_mode: job.named.map(|mode| mode.to_string()),
        ..Step::default()
    }
}

/// Whether a step with a task on each of the job's nodes succeeds.
pub fn empty_step(world: &World, job_id: u32) -> bool {
    world.state().jobs.get_mut(&job_id).unwrap().steps += 1;
    let job = world.state().jobs[&job_id].clone();
    let task = task_of(&job, job.steps);
    let starts = |place: &Place| run_task(world, &job, place.node, &task);
    job.state == JobState::Running && job.places.iter().all(starts)
}

/// The user holds a job that has not started, and may release it at once.
pub fn hold(world: &World, node: usize) {
    let is_starting = |job: &Job, _: &Place| job.state == JobState::Running && !job.has_started;
    if let Some(job) = pick_job(world, node, is_starting) {
        let hold = world.pick(vec![Hold::Held, Hold::Released]).unwrap();
        world.tell(&format!("job {} is {hold:?}", job.id));
        world.state().jobs.get_mut(&job.id).unwrap().hold = hold;
    }
}

/// The batch script starts, for which Slurm waits only for its own node, or `salloc` runs its
/// command.
pub fn start_job(world: &World, node: usize) {
    let is_due = |job: &Job, place: &Place| {
        job.state == JobState::Running
            && place.prolog == Hook::Done
            && (job.is_batch || !job.is_in_prolog())
            && !job.has_started
            && job.places[0].node == node
            && place.tasks_starting == 0
    };
    let is_up = world.state().controller == Controller::Up;
    let Some(job) = pick_job(world, node, is_due).filter(|_| is_up) else {
        return;
    };
    let starts = !job.is_batch || run_task(world, &job, node, &task_of(&job, BATCH_STEP_ID));
    if starts {
        checks::every_node_gave_its_mode(world, job.id);
    }
    let mut state = world.state();
    let job = state.jobs.get_mut(&job.id).unwrap();
    if starts {
        job.has_started = true;
    } else {
        job.end(false);
    }
}

pub fn step(world: &World, node: usize) {
    let Some(job) = pick_job(world, node, |job, place| {
        job.state == JobState::Running && job.has_started && place.prolog == Hook::Done
    }) else {
        return;
    };
    world.state().jobs.get_mut(&job.id).unwrap().steps += 1;
    let step_mode = world
        .pick(vec![
            None,
            Some("p2p"),
            Some("exclusive"),
            Some("prohibited"),
            Some("mps"),
        ])
        .unwrap();
    let mode = step_mode.map(|mode| mode.parse().unwrap());
    let lock = mode.and_then(|mode| world.jobs(node).join_stage(job.id, mode));
    let task = Step {
        step_mode: step_mode.map(str::to_owned),
        holds_stage_lock: lock.is_some(),
        ..task_of(&job, job.steps)
    };
    let named_before = world
        .jobs(node)
        .read(job.id)
        .and_then(|verdict| verdict.status().named);
    let starts = run_task(world, &job, node, &task);
    let (true, Some(mode), Some(lock)) = (starts, mode, lock) else {
        return;
    };
    if job.named.is_none() {
        world.count("a step was given its mode");
    }
    if named_before.is_some_and(|before| before != mode) {
        world.count("a step began another stage");
    }
    let goes_on = world.one_in(2);
    change_place(world, &job, node, |place| {
        assert!(
            place.steps.iter().all(|(other, _)| *other == mode),
            "steps of job {} overlap in different modes",
            job.id
        );
        place
            .steps
            .extend(goes_on.then_some((mode, Arc::new(lock))));
    });
}

pub fn end_steps(world: &World, node: usize) {
    if let Some(job) = pick_job(world, node, |_, place| !place.steps.is_empty()) {
        world.tell(&format!("n{node}: the steps of job {} end", job.id));
        change_place(world, &job, node, |place| place.steps.clear());
    }
}

pub fn end_job(world: &World, node: usize) {
    let is_cancelled = world.one_in(4);
    let Some(job) = pick_job(world, node, |job, _| {
        job.state == JobState::Running && (job.has_started || is_cancelled)
    }) else {
        return;
    };
    world.tell(&format!("job {} ends", job.id));
    world.state().jobs.get_mut(&job.id).unwrap().end(false);
}

/// slurmd waits for the job's prolog and its steps. Now and then, the epilog never comes.
pub fn epilog(world: &World, node: usize) {
    let is_due = |job: &Job, place: &Place| {
        matches!(job.state, JobState::Completing { .. })
            && place.epilog == Hook::Due
            && place.prolog != Hook::AtWork
            && place.tasks_starting == 0
    };
    let Some(job) = pick_job(world, node, is_due) else {
        return;
    };
    change_place(world, &job, node, |place| {
        (place.epilog, place.has_processes) = (Hook::AtWork, false)
    });
    let is_skipped = world.one_in(8);
    world.tell(&format!(
        "n{node}: the epilog of job {}, skipped: {is_skipped}",
        job.id
    ));
    if !is_skipped {
        let process = process_of(world, &job, node);
        let logged_before = world.state().nodes[node].system_log.len();
        let result = unless_killed(&[Party::Plugin], || epilog::run(&process, &args(world)));
        if result != Some(Ok(())) {
            drain_and_end(world, &job, node);
        }
        checks::what_an_epilog_left_is_logged(world, job.id, node, logged_before);
    }
    change_place(world, &job, node, |place| place.epilog = Hook::Done);

    let mut state = world.state();
    let job = state.jobs.get_mut(&job.id).unwrap();
    if job.places.iter().all(|place| place.epilog == Hook::Done) {
        job.places.clear();
        let (id, is_requeued) = (
            job.id,
            job.state == JobState::Completing { is_requeued: true },
        );
        job.state = JobState::Pending;
        if !is_requeued {
            state.jobs.remove(&id);
        }
    }
}

pub fn end_all_jobs(world: &World) {
    world
        .state()
        .jobs
        .values_mut()
        .for_each(|job| job.end(false));
    for node in (0..NODES).cycle().take(NODES * JOB_IDS as usize) {
        epilog(world, node);
    }
}
