//! A private MPS daemon, started as a job's is, and CUDA processes that run through it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use gpu_mode_core::util::{exits_within, join};
use gpu_mode_hooks::mps::program;
use gpu_mode_job::mode::ComputeMode;
use gpu_mode_job::{mps, wait};
use nix::sys::prctl;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::clients::{Client, Folder, kernel_rate};
use crate::cuda::Failure;
use crate::nvml::Gpu;
use crate::report::{Outcome, Report};

const ASSUMPTIONS: [&str; 6] = [
    "An ordinary user's MPS daemon serves two processes at once",
    "An MPS client gets the GPU that it names by UUID",
    "An MPS client's numbers count the daemon's GPUs from 0",
    "Small kernels run through MPS, from 1 process",
    "Small kernels run through MPS, from 4 processes",
    "Small kernels run through MPS, from 16 processes",
];
const PROCESS_COUNTS: [usize; 3] = [1, 4, 16];
const LIMIT: Duration = Duration::from_secs(10);

struct Daemon<'a> {
    process: Child,
    folder: &'a Folder,
}

#[allow(unsafe_code)]
fn end_with_this_program(command: &mut Command) {
    // SAFETY: this is one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGTERM)?)) };
}

impl<'a> Daemon<'a> {
    fn start(gpus: &[&Gpu], folder: &'a Folder) -> io::Result<Daemon<'a>> {
        let path = folder.path();
        fs::create_dir_all(mps::log_folder(&path))?;
        let log = File::create(format!("{path}/output"))?;
        let mut command = program::daemon(&path, &join(gpus.iter().map(|gpu| &gpu.uuid), ","));
        command
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log);
        end_with_this_program(&mut command);
        let process = command.process_group(0).spawn()?;
        let daemon = Daemon { process, folder };
        let listens = || mps::is_listening(&mps::pipe_folder(&path));
        if !wait::until(program::START_LIMIT, wait::SHORT_PAUSE, listens) {
            let words = daemon.last_words();
            return Err(io::Error::other(format!(
                "the daemon does not start: {words}"
            )));
        }
        Ok(daemon)
    }

    fn last_words(&self) -> String {
        let output = fs::read_to_string(format!("{}/output", self.folder.path()));
        let output = output.unwrap_or_default();
        format!(
            "{:.120}",
            output.trim().lines().last().unwrap_or("it said nothing")
        )
    }

    /// The daemon starts a server only for a client.
    fn has_server(&self) -> io::Result<bool> {
        let mut control = program::command();
        control.envs(mps::variables(&self.folder.path()));
        let mut control = control
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        if let Some(mut input) = control.stdin.take() {
            input.write_all(b"get_server_list\n")?;
        }
        if !exits_within(&mut control, LIMIT) {
            control.kill()?;
        }
        let servers = String::from_utf8_lossy(&control.wait_with_output()?.stdout).into_owned();
        Ok(servers
            .lines()
            .any(|line| line.trim().parse::<u32>().is_ok()))
    }

    /// Fails for processes that run without MPS, which CUDA does not tell them.
    fn clients(&self, gpu: &str, count: usize) -> Result<Vec<Client>, Failure> {
        let clients = self
            .folder
            .clients(gpu, count)
            .map_err(|failure| match failure {
                failure if failure.is_out_of_memory() => failure,
                failure => format!("{failure}; the daemon: {}", self.last_words()).into(),
            })?;
        let say_so = clients.iter().all(|it| it.opened.has_mps == Some(true));
        if !say_so && !self.has_server().unwrap_or(false) {
            return Err("CUDA runs without MPS".to_owned().into());
        }
        Ok(clients)
    }

    /// Whether each GPU is opened by a process that has its `name` in `CUDA_VISIBLE_DEVICES`.
    fn finds_by(&self, gpus: &[&Gpu], name: fn(usize, &Gpu) -> String) -> Outcome {
        for (number, gpu) in gpus.iter().enumerate() {
            match self.clients(&name(number, gpu), 1) {
                Ok(clients) if clients[0].opened.uuid == gpu.uuid => {}
                Ok(_) => return Outcome::Refuted(format!("it got another than GPU {}", gpu.minor)),
                Err(failure) => return Outcome::Refuted(failure.to_string()),
            }
        }
        Outcome::Confirmed(format!(
            "on GPU {}",
            join(gpus.iter().map(|it| it.minor), " and ")
        ))
    }
}

impl Drop for Daemon<'_> {
    /// Its server is in its process group, and may outlive it.
    fn drop(&mut self) {
        let group = Pid::from_raw(self.process.id() as i32);
        let _ = killpg(group, Signal::SIGTERM);
        let has_ended = || self.process.try_wait().is_ok() && killpg(group, None).is_err();
        if !wait::until(LIMIT, wait::SHORT_PAUSE, has_ended) {
            let _ = killpg(group, Signal::SIGKILL);
        }
    }
}

fn rate_without_mps(gpu: &Gpu, count: usize, folder: &Folder) -> Result<f64, String> {
    if count > 1 && gpu.mode == Ok(ComputeMode::ExclusiveProcess) {
        return Err("exclusive mode admits only one".to_owned());
    }
    let rate = folder.clients(&gpu.uuid.0, count).and_then(kernel_rate);
    rate.map_err(|failure| failure.to_string())
}

fn in_words(without: &Result<f64, String>) -> String {
    match without {
        Ok(rate) => format!("{rate:.0} without"),
        Err(why) => format!("without MPS, {why}"),
    }
}

fn kernels(daemon: &Daemon<'_>, gpu: &Gpu, count: usize, without: &str) -> Outcome {
    match daemon.clients(&gpu.uuid.0, count).and_then(kernel_rate) {
        Ok(rate) => Outcome::Confirmed(format!("{rate:.0} a second with MPS; {without}")),
        Err(failure) if failure.is_out_of_memory() => {
            Outcome::not_tried("the GPU's memory is too small")
        }
        Err(failure) => Outcome::Refuted(format!("{failure}; {without}")),
    }
}

/// Each of these is tried only where a client could get a wrong GPU.
fn naming(daemon: &Daemon<'_>, gpus: &[&Gpu]) -> [Outcome; 2] {
    let by_uuid = match gpus.len() {
        1 => Outcome::not_tried("it needs two idle GPUs"),
        _ => daemon.finds_by(gpus, |_, gpu| gpu.uuid.to_string()),
    };
    let by_number = if gpus.iter().enumerate().all(|(at, gpu)| gpu.index == at) {
        Outcome::not_tried("the daemon's numbers are the machine's here")
    } else {
        daemon.finds_by(gpus, |number, _| number.to_string())
    };
    [by_uuid, by_number]
}

fn outcomes(gpus: &[&Gpu], folder: &Folder) -> Vec<Outcome> {
    let first = gpus[0];
    // These come first, because a server keeps its GPUs for as long as its daemon runs.
    let without = PROCESS_COUNTS.map(|count| rate_without_mps(first, count, folder));
    let started = match program::check_installed() {
        Ok(()) => Daemon::start(gpus, folder).map_err(|error| Outcome::Refuted(error.to_string())),
        Err(problem) => Err(Outcome::NotTried(problem.what_happened)),
    };
    let daemon = match started {
        Ok(daemon) => daemon,
        Err(outcome) => {
            let no_daemon = || Outcome::not_tried("there is no daemon");
            let only_without = without
                .map(|rate| Outcome::not_tried(format!("there is no daemon; {}", in_words(&rate))));
            return [outcome, no_daemon(), no_daemon()]
                .into_iter()
                .chain(only_without)
                .collect();
        }
    };
    let shared = match (daemon.clients(&first.uuid.0, 2), &first.mode) {
        (Ok(_), Ok(mode)) => Outcome::Confirmed(format!("in {mode} mode")),
        (Ok(_), Err(_)) => Outcome::Confirmed("in an unknown mode".to_owned()),
        (Err(failure), _) => Outcome::Refuted(failure.to_string()),
    };
    let mut outcomes = vec![shared];
    outcomes.extend(naming(&daemon, gpus));
    for (count, rate) in PROCESS_COUNTS.into_iter().zip(&without) {
        outcomes.push(match without[0] {
            Ok(_) => kernels(&daemon, first, count, &in_words(rate)),
            // The kernel does not run here at all.
            Err(_) => Outcome::NotTried(in_words(&without[0])),
        });
    }
    outcomes
}

/// `gpus` are one or two that are idle, or why there is none.
pub fn check(gpus: &Result<Vec<&Gpu>, String>, folder: &Folder, report: &mut Report) {
    let outcomes = match gpus {
        Ok(gpus) => outcomes(gpus, folder),
        Err(why) => ASSUMPTIONS.map(|_| Outcome::not_tried(why)).into(),
    };
    for (assumption, outcome) in ASSUMPTIONS.into_iter().zip(outcomes) {
        report.add(assumption, outcome);
    }
}
