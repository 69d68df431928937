//! `prologd`: start-up, signals and systemd. The sockets are served by [`control`] and [`public`].

mod audit_writer;
mod control;
pub mod engine;
mod metrics;
pub mod nvml;
mod public;
mod sockets;

use std::error::Error;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use clap::Parser;
use gpu_mode_common::{RUN_DIR, files};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use sd_notify::NotifyState;

use crate::audit_writer::Logs;
use crate::engine::Engine;
use crate::nvml::{child, session::Children};
use gpu_mode_shared::config::Config;
use gpu_mode_shared::logging;
use gpu_mode_shared::protocol;
use gpu_mode_shared::util::{lock, run_path};

/// Sets and restores the compute mode of Slurm jobs' GPUs
///
/// prologd runs as root, in the foreground, and takes its requests from gpu-mode(1). It reads
/// /etc/gpu-mode/prologd.toml if that exists, and again on SIGHUP. On SIGTERM it finishes the requests in hand and
/// exits; running jobs keep their modes, and the next prologd restores them.
#[derive(Parser)]
#[command(name = "prologd", version)]
pub struct Cli {
    #[arg(long, hide = true, value_name = "DAEMON_PID")]
    nvml_child: Option<u32>,
}

/// What the daemon's threads share.
struct Daemon {
    engine: Engine,
    reload_error: Mutex<Option<String>>,
    workers: control::Workers,
}

fn notify(states: &[NotifyState<'_>]) {
    let _ = sd_notify::notify(states);
}

impl Daemon {
    fn reload(&self) {
        notify(
            &[NotifyState::Reloading]
                .into_iter()
                .chain(NotifyState::monotonic_usec_now())
                .collect::<Vec<_>>(),
        );
        let result = Config::load().map(|config| self.engine.reconfigure(config));
        match &result {
            Ok(()) => tracing::info!("configuration reloaded"),
            Err(error) => tracing::error!("keeping the old configuration: {error}"),
        }
        *lock(&self.reload_error) = result.err().map(|error| error.to_string());
        notify(&[NotifyState::Ready]);
    }
}

fn run() -> Result<(), Box<dyn Error>> {
    if !nix::unistd::geteuid().is_root() {
        return Err("prologd must run as root".into());
    }
    // Blocked before any thread starts, so that they all arrive at the descriptor.
    let wanted = SigSet::from_iter([Signal::SIGHUP, Signal::SIGTERM, Signal::SIGINT]);
    wanted.thread_block()?;
    let signals = SignalFd::with_flags(&wanted, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;

    let config = Config::load()?;
    files::ensure_dir(Path::new(RUN_DIR), 0o755)?;
    files::ensure_dir(&run_path(child::BUSY_DIR), 0o700)?;
    let sockets = sockets::Sockets::open()?;
    let engine = Engine::open(
        Path::new(RUN_DIR),
        config,
        Box::<Children>::default(),
        Box::new(Logs::start()?),
    )?;
    let daemon = Arc::new(Daemon {
        engine,
        reload_error: Mutex::new(None),
        workers: control::Workers::default(),
    });

    control::in_worker(&daemon, |daemon| daemon.engine.recover());
    let (for_users, listener) = (daemon.clone(), sockets.status.try_clone()?);
    std::thread::Builder::new().spawn(move || public::serve(&for_users.engine, &listener))?;
    notify(&[NotifyState::Ready]);

    let beat = sd_notify::watchdog_enabled().map(|period| period / 2);
    let mut last_beat = Instant::now();
    loop {
        let left =
            beat.map(|beat| beat.saturating_sub(last_beat.elapsed()) + Duration::from_millis(1));
        let timeout = left
            .and_then(|left| PollTimeout::try_from(left).ok())
            .unwrap_or(PollTimeout::NONE);
        let _ = poll(
            &mut [sockets.control.as_fd(), signals.as_fd()]
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN)),
            timeout,
        );
        if beat.is_some_and(|beat| last_beat.elapsed() >= beat) {
            // A ledger that stays locked is the one way for all requests to hang, and the watchdog should see it.
            daemon.engine.ledger();
            notify(&[NotifyState::Watchdog]);
            last_beat = Instant::now();
        }
        match signals.read_signal()? {
            Some(signal) if signal.ssi_signo == Signal::SIGHUP as u32 => daemon.reload(),
            Some(_) => break,
            None => control::accept(&daemon, &sockets.control),
        }
    }
    notify(&[NotifyState::Stopping]);
    daemon
        .workers
        .wait_until_idle(protocol::patience(daemon.engine.config().nvml_timeout));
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
    logging::init(true);
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
    }
}
