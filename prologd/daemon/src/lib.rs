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
use nix::sys::inotify::Inotify;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use sd_notify::NotifyState;

use crate::engine::{Engine, Parts};
use crate::nvml::child;
use crate::nvml::session::Children;
use crate::report::audit_writer::Logs;
use crate::serve::sockets::Sockets;
use crate::serve::workers::Workers;
use crate::serve::{control, public, run_dir};

/// More than a node has GPUs.
const OWNERS_AT_ONCE: usize = 64;
/// For whatever is emptying `/run/gpu-mode` to finish.
const BEFORE_RESCUE: Duration = Duration::from_millis(500);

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
pub struct DaemonCli {
    #[arg(long, hide = true, value_name = "DAEMON_PID")]
    nvml_child: Option<u32>,
}

struct Daemon {
    engine: Arc<Engine>,
    workers: Arc<Workers>,
    removals: Option<Inotify>,
    sockets: Sockets,
    signals: SignalFd,
    /// When systemd's watchdog is to hear from us next, if it is on.
    next_beat: Option<Instant>,
}

fn notify(states: &[NotifyState<'_>]) {
    let _ = sd_notify::notify(states);
}

fn time_of_next_beat() -> Option<Instant> {
    sd_notify::watchdog_enabled().map(|period| Instant::now() + period / 2)
}

impl Daemon {
    fn start() -> Result<Daemon, Box<dyn Error>> {
        // Blocked before any thread starts, so that they all arrive at the descriptor.
        let wanted = SigSet::from_iter([Signal::SIGHUP, Signal::SIGTERM, Signal::SIGINT]);
        wanted.thread_block()?;
        let signals =
            SignalFd::with_flags(&wanted, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;

        let config = Config::load()?;
        run_dir::make()?;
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
            removals: run_dir::watch_for_removals(),
            sockets,
            signals,
            next_beat: time_of_next_beat(),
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

    /// Waits for a connection, a signal, a removed file or the watchdog's next beat.
    fn wait(&self) {
        let left = self
            .next_beat
            .map(|time| time.saturating_duration_since(Instant::now()) + Duration::from_millis(1));
        let timeout = left.and_then(|left| PollTimeout::try_from(left).ok());
        let sources = [
            Some(self.sockets.control.as_fd()),
            Some(self.signals.as_fd()),
            self.removals.as_ref().map(Inotify::as_fd),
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

    /// Fails if files were removed from under the daemon. It then saves its ledger and stops, and the
    /// next daemon starts from that.
    fn check_run_dir(&self) -> io::Result<()> {
        let has_removals = self
            .removals
            .as_ref()
            .is_some_and(|watcher| watcher.read_events().is_ok());
        if !has_removals || (run_dir::is_whole() && !self.engine.has_lost_ledger()) {
            return Ok(());
        }
        std::thread::sleep(BEFORE_RESCUE);
        self.engine.write_ledger_again()?;
        Err(io::Error::other(format!(
            "files were removed from {RUN_DIR}, so prologd has saved its ledger and must be started again; then run `gpu-mode doctor`"
        )))
    }

    /// Returns when a signal tells the daemon to stop.
    fn serve(&mut self) -> io::Result<()> {
        loop {
            self.wait();
            if self.next_beat.is_some_and(|time| time <= Instant::now()) {
                self.beat();
            }
            self.check_run_dir()?;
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
    if let Some(daemon_pid) = DaemonCli::parse().nvml_child {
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
