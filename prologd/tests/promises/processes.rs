//! What the real plugin and the real helper are given in place of a node.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Parser;
use gpu_mode_core::audit::Record;
use gpu_mode_core::cause::Cause;
use gpu_mode_core::gpu::{Minor, Uuid};
use gpu_mode_core::policy::Policy;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::{Reply, Request};
use gpu_mode_daemon::engine::Engine;
use gpu_mode_hooks::mps::Mps;
use gpu_mode_hooks::{Hook, System};
use gpu_mode_job::child::Finished;
use gpu_mode_job::device_check::Access;
use gpu_mode_job::exit::Exit;
use gpu_mode_job::jobs::Jobs;
use gpu_mode_job::plugin_args::HELPER_PROGRAM;
use gpu_mode_job::verdict::Facts;
use gpu_mode_node::Host;
use gpu_mode_slurm::controller::commands::{Commands, TimeLimits};

use crate::controller::ModelCommands;
use crate::world::{GPUS, Job, JobState, Party, World, name_of, unless_killed};

/// One process on a node.
pub struct Process {
    world: World,
    node: usize,
    run_dir: PathBuf,
    pub environment: BTreeMap<String, String>,
    /// What its device cgroup admits.
    pub gpus: Vec<usize>,
    /// The job whose batch step this is.
    pub script_of: Option<u32>,
}

#[derive(Parser)]
struct Helper {
    #[command(subcommand)]
    hook: Hook,
}

/// Has the node's daemon do some work. `None` if it is not running, or is killed meanwhile.
pub fn in_daemon<T>(world: &World, node: usize, work: impl FnOnce(&Engine) -> T) -> Option<T> {
    let engine = world.state().nodes[node].engine.clone()?;
    world.state().nodes[node].requests_at_work += 1;
    let result = unless_killed(&[Party::Daemon], || work(&engine));
    world.state().nodes[node].requests_at_work -= 1;
    result
}

/// A reply that was sent counts, even if the daemon is killed right after it.
pub fn send(world: &World, node: usize, request: Request) -> Option<Reply> {
    let mut reply = None;
    in_daemon(world, node, |engine| {
        let mut connection = engine.connection();
        connection.answer(request, &mut |sent| reply = Some(sent));
        connection.close();
    });
    reply
}

fn no_answer() -> Problem {
    Problem::new(Cause::Daemon, "prologd does not answer")
}

impl Process {
    pub fn new(world: &World, node: usize) -> Process {
        Process {
            world: world.clone(),
            node,
            run_dir: world.run_dir(node),
            environment: BTreeMap::new(),
            gpus: Vec::new(),
            script_of: None,
        }
    }

    fn point(&self) {
        self.world.point(Party::Helper, self.node);
    }

    /// `None` if the helper is killed.
    pub fn run_helper(&self, words: &[&str]) -> Option<Exit> {
        let hook = Helper::try_parse_from(words).unwrap().hook;
        self.world
            .tell(&format!("n{}: {}", self.node, words.join(" ")));
        let exit = unless_killed(&[Party::Helper], || {
            let exit = hook.run(self);
            self.point();
            exit
        });
        self.world
            .tell(&format!("n{}: the helper ends: {exit:?}", self.node));
        exit
    }

    /// A refusal that cannot be told to the controller may drain the node.
    fn note_untold(&self, job_id: u32, change: fn(&mut Job)) {
        let mut state = self.world.state();
        state.nodes[self.node].has_been_harmed = true;
        state.jobs.entry(job_id).and_modify(change);
    }
}

impl Host for Process {
    fn jobs(&self) -> Jobs {
        self.world.jobs(self.node)
    }

    fn variable(&self, name: &str) -> Option<String> {
        self.environment.get(name).cloned()
    }

    fn process_id(&self) -> u32 {
        1
    }

    fn hostname(&self) -> String {
        name_of(self.node)
    }

    fn plugin_folder(&self) -> String {
        String::new()
    }

    fn run(&self, words: &[&str], _: &[(&str, String)], _: Duration) -> io::Result<Finished> {
        let is_there =
            words[0].ends_with(HELPER_PROGRAM) || self.world.state().nodes[self.node].has_helper;
        if !is_there {
            return Err(io::ErrorKind::NotFound.into());
        }
        let exit = self.run_helper(words);
        let end = exit.as_ref().map(Exit::code_and_line);
        Ok(Finished {
            code: end.map(|(code, _)| code.into()),
            output: end.map(|(_, line)| line.to_owned()).unwrap_or_default(),
        })
    }

    fn access_to_gpu(&self, minor: u32) -> Access {
        if self.gpus.contains(&(minor as usize)) {
            Access::Open
        } else {
            Access::Denied
        }
    }

    fn tell_user(&self, line: &str) {
        self.world.tell(line);
    }

    fn log_error(&self, line: &str) {
        self.world.tell(line);
    }

    fn syslog(&self, line: &str) {
        self.world.tell(line);

        if let Some((job, _)) = line.split_once(": cannot stop the refused job yet") {
            let job_id = job.trim_start_matches("gpu-mode: job ").parse().unwrap();
            self.note_untold(job_id, |job| job.is_excused = true);
        }
    }
}

impl System for Process {
    fn run_dir(&self) -> &Path {
        &self.run_dir
    }

    fn variable(&self, name: &str) -> Option<String> {
        self.environment.get(name).cloned()
    }

    fn age(&self) -> Duration {
        Duration::ZERO
    }

    /// The helper waits only for a daemon that may be restarting, for a controller, or for a step
    /// that may be ending or that this one has overtaken.
    fn wait_until(
        &self,
        limit: Duration,
        pause: Duration,
        is_done: &mut dyn FnMut() -> bool,
    ) -> bool {
        let deadline = self.world.now() + limit;
        while !is_done() {
            if self.world.now() >= deadline {
                return false;
            }
            self.world.state().clock += pause.max(Duration::from_secs(2));
            if self.world.one_in(3) {
                crate::actions::start_daemon(&self.world, self.node);
            }
        }
        true
    }

    fn access_to_gpu(&self, minor: u32) -> Access {
        Host::access_to_gpu(self, minor)
    }

    fn mps(&self) -> &dyn Mps {
        self
    }

    fn slurm(&self, _: Option<&Facts>, limits: TimeLimits) -> io::Result<Box<dyn Commands + '_>> {
        let deadline = self.world.now() + limits.waiting;
        Ok(Box::new(ModelCommands {
            world: self.world.clone(),
            node: self.node,
            deadline,
            script_of: self.script_of,
        }))
    }

    fn ask_daemon(&self, request: &Request) -> Result<Reply, Problem> {
        self.point();
        let is_calm = self.world.state().is_calm;
        if !is_calm && *request != Request::Policy && self.world.one_in(20) {
            let node = &mut self.world.state().nodes[self.node];
            node.late_requests.push(request.clone());
            node.has_been_harmed = true;
            return Err(no_answer());
        }
        let reply = send(&self.world, self.node, request.clone());
        self.point();
        match reply.ok_or_else(no_answer)? {
            Reply::Error(problem) => Err(problem),
            reply => Ok(reply),
        }
    }

    fn policy_on_disk(&self) -> Option<Policy> {
        Some(self.world.0.config.policy.clone())
    }

    fn present_gpus(&self) -> Vec<Minor> {
        (0..GPUS as u32).map(Minor).collect()
    }

    fn log_record(&self, record: &Record) {
        self.world.state().nodes[self.node]
            .system_log
            .push(record.clone());
        self.point();
    }

    fn log_error(&self, job_id: u32, text: &str) {
        self.world.tell(text);
        if text.starts_with("cannot stop the refused job yet") {
            self.note_untold(job_id, |job| job.is_untold = true);
        }
    }
}

impl Mps for Process {
    fn check_installed(&self) -> Result<(), Problem> {
        Ok(())
    }

    fn announce(&self, job: &Facts) -> Result<(), Problem> {
        self.point();
        let here = &mut self.world.state().nodes[self.node];
        if here.mps_runs.insert(job.job_id, job.run) != Some(job.run) {
            here.mps.remove(&job.job_id);
        }
        here.mps.entry(job.job_id).or_default();
        Ok(())
    }

    fn ensure(&self, job: &Facts, gpus: &[Uuid]) -> Result<(), Problem> {
        self.announce(job)?;
        let here = &mut self.world.state().nodes[self.node];
        let daemon = here.mps.entry(job.job_id).or_default();
        if daemon.is_none() && here.mps_starts {
            *daemon = Some(gpus.to_vec());
        }
        daemon
            .as_ref()
            .map(drop)
            .ok_or_else(|| Problem::new(Cause::Mps, "the MPS daemon does not start"))
    }

    fn jobs(&self) -> Vec<u32> {
        self.world.state().nodes[self.node]
            .mps
            .keys()
            .copied()
            .collect()
    }

    fn remove(&self, job_id: u32) -> io::Result<()> {
        let mut state = self.world.state();
        let is_running = state
            .jobs
            .get(&job_id)
            .is_some_and(|job| job.state == JobState::Running && job.on(self.node).is_some());
        let daemon = state.nodes[self.node].mps.remove(&job_id).flatten();
        assert!(
            !is_running || daemon.is_none(),
            "job {job_id} loses its MPS daemon"
        );
        Ok(())
    }
}
