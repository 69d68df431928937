//! `prologd`: start-up, signals and systemd. The sockets are in `serve`, which hands requests to the [`engine`].

pub mod engine;
pub mod nvml;
pub mod report;
mod serve;

use std::error::Error;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Parser;
use gpu_mode_core::config::{Config, deadlines};
use gpu_mode_core::logging;
use gpu_mode_job::RUN_DIR;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use sd_notify::NotifyState;

use crate::engine::{Engine, Parts};
use crate::nvml::child;
use crate::nvml::session::Children;
use crate::report::audit_writer::Logs;
use crate::serve::run_dir::RunDir;
use crate::serve::sockets::Sockets;
use crate::serve::workers::Workers;
use crate::serve::{control, public};

/// More than a node has GPUs.
const OWNERS_AT_ONCE: usize = 64;
/// For whatever is emptying `/run/gpu-mode` to finish, and then between attempts to fill it again.
const BEFORE_REPAIR: Duration = Duration::from_millis(50);
const BETWEEN_REPAIRS: Duration = Duration::from_secs(5);

/// No new request is answered during a stop, so only work that is nearly done is waited for. The next
/// daemon finishes the rest from the ledger, and hooks ask it again.
const STOP_LIMIT: Duration = Duration::from_secs(1);

/// Sets and restores the compute mode of Slurm jobs' GPUs
///
/// prologd runs as root, in the foreground, and takes its requests from gpu-mode(1). It reads
/// /etc/gpu-mode/prologd.toml if that exists, and again on SIGHUP. On SIGTERM it exits within a
/// second; running jobs keep their modes, and the next prologd finishes what was in hand.
#[derive(Parser)]
#[command(name = "prologd", version)]
pub struct Cli {
    #[arg(long, hide = true, value_name = "DAEMON_PID")]
    nvml_child: Option<u32>,
}

struct Daemon {
    engine: Arc<Engine>,
    workers: Arc<Workers>,
    run_dir: RunDir,
    sockets: Sockets,
    signals: SignalFd,
    /// When systemd's watchdog is to hear from us next, if it is on.
    next_beat: Option<Instant>,
    /// When to make again what is missing from `/run/gpu-mode`.
    next_repair: Option<Instant>,
}

fn notify(states: &[NotifyState<'_>]) {
    let _ = sd_notify::notify(states);
}

fn time_of_next_beat() -> Option<Instant> {
    sd_notify::watchdog_enabled().map(|period| Instant::now() + period / 2)
}

fn is_due(time: Option<Instant>) -> bool {
    time.is_some_and(|time| time <= Instant::now())
}

impl Daemon {
    fn start() -> Result<Daemon, Box<dyn Error>> {
        // Blocked before any thread starts, so that they all arrive at the descriptor.
        let wanted = SigSet::from_iter([Signal::SIGHUP, Signal::SIGTERM, Signal::SIGINT]);
        wanted.thread_block()?;
        let signals =
            SignalFd::with_flags(&wanted, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;

        let config = Config::load()?;
        let run_dir = RunDir::open()?;
        let sockets = Sockets::open()?;
        let parts = Parts {
            driver: Box::<Children>::default(),
            sink: Box::new(Logs::start()?),
            queue_limit: deadlines::queue_limit,
            owners_at_once: OWNERS_AT_ONCE,
        };
        let engine = Arc::new(Engine::open(Path::new(RUN_DIR), config, parts)?);
        let workers = Workers::new(engine.clone());
        workers.start(Engine::recover)?;
        public::start(engine.clone(), &sockets.status)?;
        Ok(Daemon {
            engine,
            workers,
            run_dir,
            sockets,
            signals,
            next_beat: time_of_next_beat(),
            next_repair: None,
        })
    }

    fn reload(&self) {
        let mut states = vec![NotifyState::Reloading];
        states.extend(NotifyState::monotonic_usec_now());
        notify(&states);
        let loaded = Config::load().map_err(|error| error.to_string());
        self.engine.reconfigure(loaded.clone());
        match loaded {
            Ok(_) => tracing::info!("configuration reloaded"),
            Err(error) => tracing::error!("keeping the old configuration: {error}"),
        }
        notify(&[NotifyState::Ready]);
        // Each worker ends by writing the metrics.
        let _ = self.workers.start(|_| {});
    }

    /// Waits for a connection, a signal, a removed file or the next thing that is due.
    fn wait(&self) {
        let next = self.next_beat.into_iter().chain(self.next_repair).min();
        let left = next
            .map(|time| time.saturating_duration_since(Instant::now()) + Duration::from_millis(1));
        let timeout = left.and_then(|left| PollTimeout::try_from(left).ok());
        let sources = [
            Some(self.sockets.control.as_fd()),
            Some(self.signals.as_fd()),
            self.run_dir.descriptor(),
        ];
        let mut watched: Vec<PollFd<'_>> = sources
            .into_iter()
            .flatten()
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        let _ = poll(&mut watched, timeout.unwrap_or(PollTimeout::NONE));
    }

    fn beat(&mut self) {
        // A ledger that stays locked is the one way for all requests to hang, and the watchdog
        // should see it.
        self.engine.ledger();
        notify(&[NotifyState::Watchdog]);
        self.next_beat = time_of_next_beat();
    }

    fn watch_run_dir(&mut self) {
        let has_lost_files = self.run_dir.take_removals()
            && (!self.run_dir.is_whole() || self.engine.has_lost_ledger());
        if has_lost_files {
            self.next_repair = Some(Instant::now() + BEFORE_REPAIR);
        }
        if !is_due(self.next_repair) {
            return;
        }
        match self.repair_run_dir() {
            Ok(()) => {
                tracing::warn!(
                    "files were removed from {RUN_DIR}, and prologd has made its own again; run \
                     `gpu-mode doctor`"
                );
                self.next_repair = None;
            }
            Err(error) => {
                tracing::error!(
                    "files were removed from {RUN_DIR}, and cannot be made again yet: {error}"
                );
                self.next_repair = Some(Instant::now() + BETWEEN_REPAIRS);
            }
        }
    }

    fn repair_run_dir(&mut self) -> io::Result<()> {
        self.run_dir.make()?;
        self.sockets
            .replace_missing(|listener| public::start(self.engine.clone(), listener))?;
        self.engine.write_ledger_again()?;
        self.workers.start(Engine::write_verdicts_again)
    }

    /// Returns when a signal tells the daemon to stop.
    fn serve(&mut self) -> nix::Result<()> {
        loop {
            self.wait();
            if is_due(self.next_beat) {
                self.beat();
            }
            self.watch_run_dir();
            match self.signals.read_signal()? {
                Some(signal) if signal.ssi_signo == Signal::SIGHUP as u32 => self.reload(),
                Some(_) => return Ok(()),
                None => control::accept(&self.workers, &self.sockets.control),
            }
        }
    }
}

fn run() -> Result<(), Box<dyn Error>> {
    if !nix::unistd::geteuid().is_root() {
        return Err("prologd must run as root".into());
    }
    let mut daemon = Daemon::start()?;
    notify(&[NotifyState::Ready]);
    daemon.serve()?;
    notify(&[NotifyState::Stopping]);
    daemon.workers.wait_until_idle(STOP_LIMIT);
    Ok(())
}

pub fn main() -> ExitCode {
    if let Some(daemon_pid) = Cli::parse().nvml_child {
        return if child::serve(daemon_pid).is_ok() {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        };
    }
    logging::init(logging::To::SystemLogAndStderr);
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
    }
}
