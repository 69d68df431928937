//! What the daemon does with a request. [`plan`] decides, in pure functions; the other modules record, set, read
//! back and audit. The driver and the logs come in as traits, so that tests can crash the engine at any point.

mod admin;
mod apply;
mod choose;
mod claims;
mod drive;
mod locate;
mod look;
mod plan;
mod restore;
mod status;
mod survival;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use gpu_mode_common::files;
use gpu_mode_common::jobs::Jobs;
use gpu_mode_common::verdict::new_run;

use crate::metrics::Metrics;
use crate::nvml::{Driver, Purpose, Sees, Session, Terms};
use claims::{Claim, Claims, Key};
use gpu_mode_shared::audit::{Event, Record};
use gpu_mode_shared::config::{self, Config};
use gpu_mode_shared::gpu::Inventory;
use gpu_mode_shared::ledger::{Job, LEDGER_FILE, Ledger, Phase, RunId};
use gpu_mode_shared::problem::{Cause, Problem};
use gpu_mode_shared::protocol;
use gpu_mode_shared::util::lock;
pub use look::Look;

/// Where the engine's records go.
pub trait Sink: Send + Sync {
    /// Never fails and never waits long: a log must not stand in the way of a restore.
    fn write(&self, record: &Record, audit_path: &str);
}

pub struct Engine {
    run_dir: PathBuf,
    jobs: Jobs,
    driver: Box<dyn Driver>,
    sink: Box<dyn Sink>,
    config: Mutex<Arc<Config>>,
    ledger: Mutex<Ledger>,
    inventory: Mutex<Option<Inventory>>,
    claims: Claims,
    metrics: Mutex<Metrics>,
    /// Counts the ledger's changes, so that a stored [`Look`] can tell that it is out of date.
    changes: AtomicU64,
}

/// One request's use of the engine.
struct Work<'a> {
    engine: &'a Engine,
    config: Arc<Config>,
    session: Box<dyn Session + 'a>,
    started: Instant,
    /// Who ran the command, if it is an admin's.
    admin: Option<String>,
    records: Vec<Record>,
}

/// The answer to a request, with its NVML session. That ends when this is dropped, which a hook need not wait for.
pub struct Answered<'a, T> {
    pub answer: T,
    session: Box<dyn Session + 'a>,
}

impl<T> Answered<'_, T> {
    /// Hands the answer on, and only then ends the session.
    pub fn tell(self, send: impl FnOnce(T)) {
        send(self.answer);
        drop(self.session);
    }
}

/// A ledger that cannot be read is all that is known of those changes, so it is kept for the admin.
fn set_aside(run_dir: &Path, error: &io::Error) -> io::Result<Problem> {
    let kept = run_dir.join(format!("{LEDGER_FILE}.corrupt-{}", new_run()));
    std::fs::rename(run_dir.join(LEDGER_FILE), &kept).map_err(files::at(&kept))?;
    Ok(Cause::Internal.says(format!(
        "the ledger is corrupt ({error}) and was kept as {}; `gpu-mode audit --check` lists the GPUs to put back",
        kept.display()
    )))
}

impl Engine {
    /// Takes up the ledger in `run_dir`. [`Engine::recover`] then finishes what an earlier daemon left.
    pub fn open(
        run_dir: &Path,
        config: Config,
        driver: Box<dyn Driver>,
        sink: Box<dyn Sink>,
    ) -> io::Result<Engine> {
        let jobs = Jobs::under(run_dir);
        jobs.prepare()?;
        let (mut ledger, damage) = match Ledger::load(run_dir) {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                (Ledger::default(), Some(set_aside(run_dir, &error)?))
            }
            other => (other?, None),
        };
        // A selftest holds its GPU only as long as its connection lasts.
        for holding in ledger
            .holdings
            .iter_mut()
            .filter(|holding| holding.job.id.is_admin())
        {
            holding.phase = Phase::Restoring;
        }
        let engine = Engine {
            run_dir: run_dir.to_owned(),
            jobs,
            driver,
            sink,
            config: Mutex::new(Arc::new(config)),
            ledger: Mutex::new(ledger),
            inventory: Mutex::new(locate::stored_inventory(run_dir)),
            claims: Claims::default(),
            metrics: Mutex::default(),
            changes: AtomicU64::new(0),
        };
        let start = Record::new(Event::Start, &engine.admin_job(""), None);
        engine.record(&match damage {
            Some(problem) => start.failed(&problem),
            None => start,
        });
        Ok(engine)
    }

    pub fn config(&self) -> Arc<Config> {
        lock(&self.config).clone()
    }

    /// Running jobs are not affected: the ledger has what each was promised.
    pub fn reconfigure(&self, config: Config) {
        *lock(&self.config) = Arc::new(config);
    }

    /// A copy of the ledger.
    pub fn ledger(&self) -> Ledger {
        lock(&self.ledger).clone()
    }

    pub fn record(&self, record: &Record) {
        lock(&self.metrics).count(record);
        self.sink.write(record, &self.config().audit_path);
    }

    /// Writes the metrics file, if the site wants one.
    pub fn publish_metrics(&self) {
        let Some(template) = &self.config().metrics_path else {
            return;
        };
        // One writer at a time, so that the last file written has the latest counts.
        let Ok(_turn) = self
            .claims
            .take(vec![Key::Metrics], std::time::Duration::from_secs(1))
        else {
            return;
        };
        let text = lock(&self.metrics).render();
        if let Err(error) = files::replace(
            &config::for_node(template, &self.node_name()),
            text.as_bytes(),
            0o644,
        ) {
            tracing::warn!("cannot write the metrics: {error}");
        }
    }

    fn node_name(&self) -> String {
        gpu_mode_shared::node::node_name(&self.run_dir)
    }

    /// Stands where a job would for what an admin, or the daemon itself, does.
    pub fn admin_job(&self, admin: &str) -> Job {
        let id = RunId {
            job_id: RunId::ADMIN_JOB,
            run: new_run(),
        };
        Job {
            id,
            user: admin.to_owned(),
            node: self.node_name(),
            ..Job::default()
        }
    }

    fn work(&self, admin: Option<&str>) -> Work<'_> {
        self.work_seeing(admin, self.config().nvml_sees)
    }

    fn work_seeing(&self, admin: Option<&str>, sees: Sees) -> Work<'_> {
        let config = self.config();
        let session = self.driver.session(Terms {
            purpose: Purpose::Change,
            limit: config.nvml_timeout,
            sees,
        });
        let admin = admin.map(str::to_owned);
        Work {
            engine: self,
            config,
            session,
            started: Instant::now(),
            admin,
            records: Vec::new(),
        }
    }

    /// Records what is about to be done. If that fails, it must not be done.
    fn promise(
        &self,
        edit: impl FnOnce(&mut Ledger) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let mut ledger = lock(&self.ledger);
        let mut edited = ledger.clone();
        edit(&mut edited)?;
        edited.store(&self.run_dir)?;
        *ledger = edited;
        self.changes.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Records a step back, which goes ahead even if the disk is full.
    fn note(&self, edit: impl FnOnce(&mut Ledger)) {
        let mut ledger = lock(&self.ledger);
        edit(&mut ledger);
        self.changes.fetch_add(1, Relaxed);
        if let Err(error) = ledger.store(&self.run_dir) {
            drop(ledger);
            tracing::error!("cannot write the ledger: {error}");
        }
    }
}

impl<'a> Work<'a> {
    fn claim(&self, keys: Vec<Key>) -> Result<Claim<'a>, Problem> {
        self.engine
            .claims
            .take(keys, protocol::queue_limit(self.config.nvml_timeout))
    }

    fn answer<T>(self, answer: T) -> Answered<'a, T> {
        Answered {
            answer,
            session: self.session,
        }
    }

    fn audit(&mut self, mut record: Record) {
        record.duration_ms = self.started.elapsed().as_millis() as u64;
        record.admin = record.admin.or_else(|| self.admin.clone());
        self.engine.record(&record);
        self.records.push(record);
    }
}
