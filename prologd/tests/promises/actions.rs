//! What can happen next on a node: what Slurm does with its jobs, what admins do, and harm.

use std::sync::Arc;
use std::time::Duration;

use gpu_mode_admin::restore::Restore;
use gpu_mode_admin::{Output, reconcile, restore};
use gpu_mode_core::protocol::{Request, Trial};
use gpu_mode_daemon::engine::{Engine, Parts};
use gpu_mode_job::mode::{ComputeMode, JobMode};

use crate::driver::{NodeDriver, gpu_id};
use crate::processes::{Process, in_daemon, send};
use crate::world::{Controller, Fault, LAST_GPU, NODES, Party, World, unless_killed};
use crate::{checks, job_life};

type Action = fn(&World, usize);

/// Each with its weight.
const ACTIONS: [(Action, u32); 23] = [
    (launch_job, 12),
    (finish_job, 8),
    (job_life::submit, 10),
    (job_life::prolog, 22),
    (job_life::second_prolog, 2),
    (job_life::start_job, 12),
    (job_life::hold, 3),
    (job_life::step, 14),
    (job_life::end_steps, 3),
    (job_life::end_job, 5),
    (job_life::epilog, 16),
    (run_reconcile, 6),
    (run_restore, 3),
    (run_selftest, 1),
    (break_gpu, 3),
    (drift, 4),
    (break_node, 3),
    (break_mps, 2),
    (break_controller, 1),
    (mend, 8),
    (start_daemon, 6),
    (recover, 3),
    (deliver_late_request, 4),
];

const FAULTS: [Fault; 6] = [
    Fault::Lost,
    Fault::NotSupported,
    Fault::NotSupported,
    Fault::IgnoresSets,
    Fault::HangsBeforeSet,
    Fault::HangsAfterSet,
];

/// Runs inside another action. The moments at which an admin can overtake a request are so few that
/// the usual weights would seldom meet one.
pub fn overlap(world: &World, busy_node: usize) {
    if world.one_in(6) {
        run_restore(world, busy_node);
    } else {
        act(world, busy_node);
    }
}

/// Mostly on the node where something else is under way.
fn act(world: &World, busy_node: usize) {
    let node = if world.one_in(4) {
        world.state().rng.usize(..NODES)
    } else {
        busy_node
    };
    let total: u32 = ACTIONS.iter().map(|(_, weight)| weight).sum();
    let mut ticket = world.state().rng.u32(..total);
    for (action, weight) in ACTIONS {
        if ticket < weight {
            return action(world, node);
        }
        ticket -= weight;
    }
}

pub fn act_from_rest(world: &World) {
    let is_calm = world.one_in(2);
    world.state().is_calm = is_calm;
    let node = world.state().rng.usize(..NODES);
    act(world, node);
    for node in 0..NODES {
        checks::no_task_would_get_a_wrong_mode(world, node);
        checks::no_job_with_processes_is_taken_to_be_over(world, node);
        checks::every_change_is_held_and_on_record(world, node);
    }
}

/// Mends everything, and ends every job.
pub fn wind_up(world: &World) {
    world.state().is_calm = true;
    world.tell("winding up");
    for node in 0..NODES {
        mend(world, node);
        start_daemon(world, node);
        recover(world, node);
    }
    job_life::end_all_jobs(world);
    for node in 0..NODES {
        run_reconcile(world, node);
    }
}

/// Takes a job through Slurm's steps in their order, which single actions seldom do before some
/// harm has ended the job.
fn launch_job(world: &World, node: usize) {
    job_life::submit(world, node);
    if world.one_in(4) {
        break_mps(world, node);
    }
    job_life::prolog(world, node);
    if world.one_in(4) {
        job_life::hold(world, node);
    }
    job_life::start_job(world, node);
    for other in 0..NODES {
        job_life::prolog(world, other);
    }
    job_life::start_job(world, node);
    job_life::step(world, node);
    job_life::step(world, node);
}

/// Harm can come between the job's end and its epilogs, and the timer right after them.
fn finish_job(world: &World, node: usize) {
    job_life::end_job(world, node);
    if world.one_in(3) {
        break_node(world, node);
    }
    for other in 0..NODES {
        job_life::epilog(world, other);
    }
    reconcile_perhaps(world, node);
}

pub fn start_daemon(world: &World, node: usize) {
    let can_start = {
        let here = &world.state().nodes[node];
        here.engine.is_none() && here.requests_at_work == 0
    };
    if !can_start {
        return;
    }
    world.tell(&format!("n{node}: the daemon starts"));
    let driver = NodeDriver {
        world: world.clone(),
        node,
    };
    // An action that overlaps another runs inside it, so waiting for that one would be in vain.
    let parts = Parts {
        driver: Box::new(driver.clone()),
        sink: Box::new(driver),
        queue_limit: |_| Duration::ZERO,
        owners_at_once: 1,
    };
    let engine = Engine::open(&world.run_dir(node), world.0.config.clone(), parts).unwrap();
    let here = &mut world.state().nodes[node];
    here.engine = Some(Arc::new(engine));
    here.has_to_recover = true;
}

/// Requests can overtake this.
fn recover(world: &World, node: usize) {
    let is_due = std::mem::take(&mut world.state().nodes[node].has_to_recover);
    if is_due {
        world.tell(&format!("n{node}: the daemon recovers"));
        in_daemon(world, node, Engine::recover);
    }
}

fn deliver_late_request(world: &World, node: usize) {
    let request = world.state().nodes[node].late_requests.pop();
    // What an admin has asked for cannot be taken back, however late it comes.
    if let Some(request @ (Request::Apply(_) | Request::Restore { admin: None, .. })) = request {
        world.count("a request came late");
        world.tell(&format!("n{node}: {request:?}"));
        send(world, node, request);
    }
}

fn run_reconcile(world: &World, node: usize) {
    world.tell(&format!("n{node}: reconcile"));
    let before = checks::Before::reconcile(world, node);
    let process = Process::new(world, node);
    let repairs = unless_killed(&[Party::Helper, Party::Plugin], || {
        reconcile::reconcile(&process, "root").unwrap()
    });
    world.tell(&format!(
        "n{node}: reconcile ends: {:?}",
        repairs.as_ref().map(|it| (&it.remarks, &it.failures))
    ));
    if repairs.is_some_and(|repairs| !repairs.remarks.is_empty()) {
        world.count("reconcile stopped a job");
    }
    if let Some(before) = before {
        before.check_that_reconcile_did_its_work(world, node);
    }
}

fn run_restore(world: &World, node: usize) {
    let which = Restore {
        job: None,
        all: true,
        force: !world.one_in(3),
        output: Output { json: false },
    };
    world.tell(&format!("n{node}: restore --all, forced: {}", which.force));
    let process = Process::new(world, node);
    unless_killed(&[Party::Helper, Party::Plugin], || {
        restore::restore(&process, "root", &which).unwrap()
    });
}

fn run_selftest(world: &World, node: usize) {
    let idle = job_life::free_gpus(&world.state(), node);
    let Some(gpu) = world.pick(idle).filter(|gpu| *gpu != LAST_GPU) else {
        return;
    };
    world.tell(&format!("n{node}: selftest on GPU {gpu}"));
    in_daemon(world, node, |engine| {
        let mut connection = engine.connection();
        for mode in [JobMode::Prohibited, JobMode::P2p] {
            let trial = Trial {
                admin: "root".into(),
                gpu: gpu_id(gpu).uuid,
                mode,
                sees: None,
            };
            connection.answer(Request::Trial(trial), &mut drop);
            world.point(Party::Daemon, node);
        }
        connection.close();
    });
}

fn break_gpu(world: &World, node: usize) {
    let fault = world.pick(FAULTS.to_vec());
    let gpu = world.state().rng.usize(..=LAST_GPU);
    world.tell(&format!("n{node}: GPU {gpu} gets {fault:?}"));
    let here = &mut world.state().nodes[node];
    here.gpus[gpu].fault = fault;
    here.has_been_harmed = true;
}

/// Root changes a running job's GPU, which may then stop taking modes.
fn drift(world: &World, node: usize) {
    let is_at_rest = world.state().depth == 0;
    let holdings = world.ledger(node).holdings;
    let held = holdings
        .iter()
        .filter(|holding| holding.is_held() && !holding.is_share)
        .flat_map(|holding| &holding.gpus);
    let minors = held
        .map(|gpu| gpu.id.minor.0 as usize)
        .filter(|gpu| *gpu != LAST_GPU);
    let Some(minor) = world.pick(minors.collect()).filter(|_| is_at_rest) else {
        return;
    };
    let fault = world
        .pick(vec![
            None,
            Some(Fault::IgnoresSets),
            Some(Fault::NotSupported),
        ])
        .unwrap();
    let mode = world.pick(ComputeMode::ALL.to_vec()).unwrap();
    world.tell(&format!(
        "n{node}: GPU {minor} drifts to {mode}, and gets {fault:?}"
    ));
    let mut state = world.state();
    let here = &mut state.nodes[node];
    here.has_been_harmed = true;
    let gpu = &mut here.gpus[minor];
    (gpu.mode, gpu.fault, gpu.has_drifted, gpu.logged) = (mode, fault, true, None);
    drop(state);
    reconcile_perhaps(world, node);
}

fn break_node(world: &World, node: usize) {
    let kind = world
        .pick(vec!["NVML", "helper", "daemon", "daemon"])
        .unwrap();
    world.tell(&format!("n{node}: loses its {kind}"));
    let mut state = world.state();
    let here = &mut state.nodes[node];
    match kind {
        "NVML" => here.nvml_loads = false,
        "helper" => here.has_helper = false,
        _ => here.engine = None,
    }
    here.has_been_harmed |= kind != "helper";
    drop(state);
    reconcile_perhaps(world, node);
}

/// Left to the weights, most harm would be mended before the timer's `reconcile` came.
fn reconcile_perhaps(world: &World, node: usize) {
    if world.one_in(2) {
        run_reconcile(world, node);
    }
}

/// The users kill their daemons between two steps, and new ones may not start.
fn break_mps(world: &World, node: usize) {
    let is_at_rest = world.state().depth == 0;
    let starts_again = world.one_in(2);
    world.tell(&format!(
        "n{node}: MPS daemons are killed: {is_at_rest}; new ones start: {starts_again}"
    ));
    let here = &mut world.state().nodes[node];
    here.mps_starts = starts_again;
    if is_at_rest {
        here.mps.values_mut().for_each(|daemon| *daemon = None);
    }
}

fn break_controller(world: &World, _: usize) {
    let outage = world
        .pick(vec![Controller::AwayBriefly, Controller::AwayForLong])
        .unwrap();
    world.tell(&format!("the controller is {outage:?}"));
    world.state().controller = outage;
}

fn mend(world: &World, node: usize) {
    world.tell(&format!("n{node} and the controller are mended"));
    let mut state = world.state();
    state.controller = Controller::Up;
    let is_at_rest = state.depth == 0;
    let here = &mut state.nodes[node];
    (here.nvml_loads, here.has_helper, here.mps_starts) = (true, true, true);
    here.gpus.iter_mut().for_each(|gpu| gpu.fault = None);
    if is_at_rest {
        here.drain_reason = None;
    }
}
