//! Drives the real engine with random jobs, faults and crashes, and checks the promises after each step.
//!
//! `SEEDS=1000..9000` runs other seeds than the usual ones.

#![allow(clippy::unwrap_used)]

mod world;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use gpu_mode_admin::audit::open_changes::OpenChanges;
use gpu_mode_common::jobs::Jobs;
use gpu_mode_common::mode::Mode;
use gpu_mode_common::verdict::{Outcome, Verdict};
use gpu_mode_daemon::engine::Engine;
use gpu_mode_shared::allocation::{Allocation, Device, Layout};
use gpu_mode_shared::audit::{self, Event};
use gpu_mode_shared::config::Config;
use gpu_mode_shared::gpu::{Minor, Position};
use gpu_mode_shared::ledger::{Job, Ledger, Phase, RunId};
use gpu_mode_shared::policy::{Grant, Source};
use gpu_mode_shared::protocol::{Apply, Reconcile};
use tempfile::TempDir;
use world::{Crash, Fault, MINORS, State, World};

const STEPS: usize = 60;
const FAULTS: [Fault; 5] = [
    Fault::Lost,
    Fault::NotSupported,
    Fault::IgnoresSets,
    Fault::HangsBeforeSet,
    Fault::HangsAfterSet,
];

/// A job that Slurm has on the node.
struct Running {
    verdict: Verdict,
    minors: Vec<u32>,
}

struct Node {
    rng: Rng,
    dir: TempDir,
    jobs: Jobs,
    world: World,
    config: Config,
    engine: Option<Engine>,
    found: Vec<Mode>,
    running: BTreeMap<u32, Running>,
    /// Runs that are over, as the controller would tell `reconcile`.
    over: Vec<RunId>,
    crashes: usize,
}

fn allocation(minors: &[u32]) -> Allocation {
    let devices = (0..MINORS.len() as u32)
        .map(|minor| Device::Whole(Minor(minor)))
        .collect();
    let positions = minors.iter().copied().map(Position).collect();
    Allocation {
        layout: Layout {
            devices,
            confined: true,
            ..Layout::default()
        },
        positions,
        ..Allocation::default()
    }
}

fn index_of(minor: u32) -> usize {
    MINORS.iter().position(|known| *known == minor).unwrap()
}

impl Node {
    fn new(seed: u64) -> Node {
        let (mut rng, dir) = (
            Rng::with_seed(seed),
            tempfile::tempdir_in("/dev/shm").unwrap(),
        );
        let found: Vec<Mode> = MINORS
            .iter()
            .map(|_| rng.choice(Mode::ALL).unwrap())
            .collect();
        let mut config = Config::default();
        config.policy.baseline = rng.choice([None, None, Some(Mode::Exclusive)]).unwrap();
        let (faults, run_dir) = (vec![None; MINORS.len()], dir.path().join("run"));
        let jobs = Jobs::under(&run_dir);
        let world = World(Arc::new(Mutex::new(State {
            modes: found.clone(),
            faults,
            records: Vec::new(),
            fuse: None,
            run_dir,
        })));
        Node {
            rng,
            dir,
            jobs,
            world,
            config,
            engine: None,
            found,
            running: BTreeMap::new(),
            over: Vec::new(),
            crashes: 0,
        }
    }

    /// Gives the daemon some work, starting it first if it is down. `None` if it crashed.
    fn daemon<T>(&mut self, work: impl FnOnce(&Engine) -> T) -> Option<T> {
        let (world, config, run_dir) = (
            self.world.clone(),
            self.config.clone(),
            self.dir.path().join("run"),
        );
        // A request can overtake the recovery.
        let (engine, recover_first) = (self.engine.take(), self.rng.bool());
        let result = catch_unwind(AssertUnwindSafe(|| {
            let started = engine.is_none();
            let engine = engine.unwrap_or_else(|| {
                Engine::open(&run_dir, config, Box::new(world.clone()), Box::new(world)).unwrap()
            });
            if started && recover_first {
                engine.recover();
            }
            let result = work(&engine);
            if started {
                engine.recover();
            }
            engine.tidy();
            (engine, result)
        }));
        self.world.state().fuse = None;
        match result {
            Ok((engine, result)) => {
                self.engine = Some(engine);
                Some(result)
            }
            Err(crash) if crash.is::<Crash>() => {
                self.crashes += 1;
                None
            }
            Err(failure) => resume_unwind(failure),
        }
    }

    /// Does what the helper does for a prolog, or for a step that names a mode.
    fn ask(&mut self, job_id: u32, asked: Option<Grant>) {
        let Running { verdict, minors } = &self.running[&job_id];
        let request = Apply {
            job: Job::from(verdict),
            groups: Vec::new(),
            asked,
            allocation: allocation(minors),
        };
        let mut applied = self.daemon(|engine| engine.apply(&request).answer);
        if applied.is_none() && self.rng.bool() {
            applied = self.daemon(|engine| engine.apply(&request).answer);
        }
        let verdict = &mut self.running.get_mut(&job_id).unwrap().verdict;
        match applied.filter(|applied| applied.problem.is_none()) {
            Some(applied) => {
                assert!(asked.is_none_or(|asked| {
                    applied.grant.is_some_and(|grant| grant.mode == asked.mode)
                }));
                (verdict.in_force, verdict.outcome) =
                    (applied.grant.map(|grant| grant.mode), Outcome::Run);
                verdict.named = asked.map(|asked| asked.mode);
            }
            None => verdict.go_without("refused".into()),
        }
        self.jobs.write(verdict).unwrap();
    }

    fn start_job(&mut self) {
        // Few ids, so that they are reused as after a requeue.
        let job_id = self.rng.u32(1..6);
        let is_free = |minor: &u32| self.running.values().all(|job| !job.minors.contains(minor));
        let free: Vec<u32> = MINORS.into_iter().filter(is_free).collect();
        let minors: Vec<u32> = free.into_iter().filter(|_| self.rng.u8(..3) == 0).collect();
        if minors.is_empty() || self.running.contains_key(&job_id) {
            return;
        }
        let (named, run) = (
            self.rng
                .choice([None, Some(Mode::P2p), Some(Mode::Exclusive)])
                .unwrap(),
            self.rng.u64(..),
        );
        let fresh = Verdict {
            job_id,
            run,
            launch: run.to_string(),
            named,
            ..Verdict::default()
        };
        let verdict = Verdict {
            held: true,
            ..self.jobs.begin(fresh)
        };
        self.jobs.write(&verdict).unwrap();
        self.running.insert(job_id, Running { verdict, minors });
        self.ask(
            job_id,
            named.map(|mode| Grant {
                mode,
                source: Source::Option,
            }),
        );
    }

    fn end_job(&mut self, job_id: u32) {
        self.over
            .push(RunId::of(&self.running.remove(&job_id).unwrap().verdict));
        // The epilog runs; or finds the daemon away; or never runs.
        let kind = self.rng.u8(..5);
        if kind < 4 {
            self.jobs.end(job_id);
        }
        if kind < 3 {
            self.daemon(|engine| engine.restore(job_id, None).answer.unwrap());
        }
    }

    /// The request of a job whose epilog has run, as one that waited in a stopped daemon's socket.
    fn ask_too_late(&mut self) {
        let is_revoked = |id: &RunId| {
            self.jobs
                .read(id.job_id)
                .is_none_or(|verdict| verdict.run != id.run)
        };
        let Some(id) = self.over.iter().copied().rfind(is_revoked) else {
            return;
        };
        let (job, asked) = (
            Job {
                id,
                ..Job::default()
            },
            Some(Grant {
                mode: Mode::P2p,
                source: Source::Option,
            }),
        );
        let request = Apply {
            job,
            groups: Vec::new(),
            asked,
            allocation: allocation(&MINORS[..2]),
        };
        self.daemon(|engine| engine.apply(&request).answer);
    }

    fn reconcile(&mut self) {
        let idle: Vec<u32> = MINORS
            .into_iter()
            .filter(|minor| self.running.values().all(|it| !it.minors.contains(minor)))
            .collect();
        let request = Reconcile {
            admin: "root".into(),
            over: self.over.clone(),
            idle: allocation(&idle),
        };
        self.daemon(|engine| engine.reconcile(&request).unwrap());
    }

    fn step(&mut self) {
        self.world.state().fuse = (self.rng.u8(..4) == 0).then(|| self.rng.u32(..16));
        let job_id = self
            .rng
            .choice(self.running.keys().copied().collect::<Vec<_>>());
        let (gpu, mode) = (
            self.rng.usize(..MINORS.len()),
            self.rng.choice([Mode::P2p, Mode::Exclusive]).unwrap(),
        );
        match (self.rng.u8(..16), job_id) {
            (0..=3, Some(job_id)) => self.end_job(job_id),
            (4 | 5, Some(job_id)) => match &self.running[&job_id].verdict {
                Verdict {
                    outcome: Outcome::Refused(_),
                    ..
                } => self.end_job(job_id),
                Verdict {
                    named: Some(mode), ..
                } => self.ask(
                    job_id,
                    Some(Grant {
                        mode: *mode,
                        source: Source::Option,
                    }),
                ),
                _ => self.ask(
                    job_id,
                    Some(Grant {
                        mode,
                        source: Source::Step,
                    }),
                ),
            },
            (6, _) => self.world.state().faults[gpu] = self.rng.choice(FAULTS),
            (7, _) => self.world.state().faults.fill(None),
            (8, _) => self.reconcile(),
            (10, _) => self.ask_too_late(),
            (9, _) => self.engine = None,
            _ => self.start_job(),
        }
    }

    fn check(&self) {
        let (state, ledger) = (
            self.world.state(),
            Ledger::load(&self.dir.path().join("run")).unwrap(),
        );
        for (job_id, job) in &self.running {
            let Some(mode) = job.verdict.in_force else {
                continue;
            };
            assert_eq!(
                self.jobs.read(*job_id).unwrap().in_force,
                Some(mode),
                "job {job_id} lost its verdict"
            );
            assert!(
                job.minors
                    .iter()
                    .all(|minor| state.modes[index_of(*minor)] == mode),
                "job {job_id} lost {mode}"
            );
            let is_its_apply = |it: &audit::Record| {
                (it.job_id, it.event, it.mode) == (Some(*job_id), Event::Apply, Some(mode))
            };
            assert!(
                state.records.iter().any(is_its_apply),
                "job {job_id} has {mode} with no record"
            );
        }
        for (index, mode) in state.modes.iter().enumerate() {
            let uuid = world::gpu(index).id.uuid;
            let holding = ledger.on(&uuid).next();
            let at_rest = *mode == self.found[index] || Some(*mode) == self.config.policy.baseline;
            assert!(
                at_rest || holding.is_some(),
                "GPU {index} is left in {mode}, and the ledger does not have it"
            );
            // The log tells each GPU's mode, unless the ledger shows a change that is still to be settled.
            let logged = state
                .records
                .iter()
                .flat_map(|record| &record.gpus)
                .rfind(|gpu| gpu.uuid == uuid);
            let logged = logged.map_or(self.found[index].nvml_name(), |gpu| &gpu.after);
            let unsettled = holding.is_some_and(|holding| holding.phase != Phase::Held);
            assert!(
                unsettled || [mode.nvml_name(), "unknown"].contains(&logged),
                "GPU {index} is {mode}, logged as {logged}"
            );
        }
    }

    /// With the faults mended and all jobs over, nothing may be left.
    fn finish(&mut self) {
        self.world.state().faults.fill(None);
        self.world.state().fuse = None;
        self.running
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|job_id| self.end_job(job_id));
        self.reconcile();
        self.check();
        assert_eq!(self.engine.as_ref().unwrap().ledger(), Ledger::default());
        assert_eq!(
            (self.jobs.live(), self.jobs.ended()),
            (Vec::new(), Vec::new())
        );
        let mut open = OpenChanges::default();
        let abandoned: Vec<_> = self
            .world
            .state()
            .records
            .iter()
            .flat_map(|record| open.follow(record))
            .collect();
        assert_eq!([abandoned, open.finish()].concat(), []);
    }
}

#[test]
fn the_promises_hold_through_random_jobs_faults_and_crashes() {
    let seeds = std::env::var("SEEDS").unwrap_or_else(|_| "0..400".into());
    let (first, end) = seeds.split_once("..").unwrap();
    let (mut crashes, mut events) = (0, BTreeMap::new());
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let mut node = Node::new(seed);
        let result = catch_unwind(AssertUnwindSafe(|| {
            for _ in 0..STEPS {
                node.step();
                node.check();
            }
            node.finish();
        }));
        let records = &node.world.state().records;
        assert!(
            result.is_ok(),
            "seed {seed} failed, after:\n{}",
            records
                .iter()
                .map(|it| it.to_json() + "\n")
                .collect::<String>()
        );
        crashes += node.crashes;
        records
            .iter()
            .for_each(|record| *events.entry((record.event, record.result)).or_insert(0) += 1);
    }
    println!("{crashes} crashes; records: {events:?}");
    assert!(
        crashes > 0 && events.len() >= 9,
        "the steps no longer reach every kind of record"
    );
}
