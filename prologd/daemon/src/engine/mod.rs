//! What the daemon does with a request, which comes in at [`requests`].
//!
//! `plan`, `choose` and `notices` decide, in pure functions. `apply`, `restore`, `reconcile` and
//! `selftest` carry out one kind of request each, and change GPUs only through `set` and `undo`.
//! The driver and the logs come in as traits, so that tests can crash the engine at any point.

#![forbid(unsafe_code)]

mod apply;
mod choose;
mod claims;
mod drive;
mod locate;
mod notices;
mod plan;
mod reconcile;
pub mod requests;
mod restore;
mod selftest;
mod set;
mod snapshot;
mod status;
mod survival;
mod undo;
mod work;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gpu_mode_core::audit::{Boot, Event, Record};
use gpu_mode_core::cause::Cause;
use gpu_mode_core::config::{self, Config};
use gpu_mode_core::gpu::Inventory;
use gpu_mode_core::ledger::{Holding, LEDGER_FILE, Ledger, SET_ASIDE};
use gpu_mode_core::node::node_name;
use gpu_mode_core::owner::{Admin, Owner, OwnerId};
use gpu_mode_core::problem::Problem;
use gpu_mode_core::unanswered;
use gpu_mode_core::util::lock;
use gpu_mode_job::files;
use gpu_mode_job::jobs::Jobs;
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::verdict::new_run;

use crate::nvml::Driver;
use crate::nvml::fallback::HidingFailure;
use crate::report::Sink;
use crate::report::metrics::{About, Metrics};
use claims::{Claims, Key};

pub use snapshot::Snapshot;

const METRICS_LIMIT: Duration = Duration::from_secs(1);

/// What an engine works with.
pub struct Parts {
    pub driver: Box<dyn Driver>,
    pub sink: Box<dyn Sink>,
    /// How long a request waits for another one on the same job or GPU, given the NVML timeout.
    pub queue_limit: fn(Duration) -> Duration,
    /// For how many owners one request works side by side, each in a thread.
    pub owners_at_once: usize,
}

pub struct Engine {
    run_dir: PathBuf,
    jobs: Jobs,
    parts: Parts,
    config: Mutex<Arc<Config>>,
    /// Why the last reload was turned down.
    reload_error: Mutex<Option<String>>,
    ledger: Mutex<Ledger>,
    inventory: Mutex<Option<Inventory>>,
    hiding_failure: HidingFailure,
    claims: Claims,
    metrics: Mutex<Metrics>,
    /// Counts the ledger's changes, so that a [`Snapshot`] can tell that it is out of date.
    changes: AtomicU64,
}

/// A ledger that cannot be read is all that is known of those changes, so it is kept for the admin.
fn set_aside(run_dir: &Path, error: &io::Error) -> io::Result<Problem> {
    let kept = run_dir.join(format!("{SET_ASIDE}{}", new_run()));
    std::fs::rename(run_dir.join(LEDGER_FILE), &kept).map_err(files::at(&kept))?;
    let what_happened = format!(
        "the ledger is corrupt ({error}) and was kept as {}",
        kept.display()
    );
    Ok(Problem::new(Cause::Ledger, what_happened)
        .advise("`gpu-mode audit --check` lists the GPUs to put back"))
}

impl Engine {
    /// Takes up the ledger in `run_dir`. [`Engine::recover`] then finishes what an earlier daemon
    /// left.
    pub fn open(run_dir: &Path, config: Config, parts: Parts) -> io::Result<Engine> {
        let jobs = Jobs::under(run_dir);
        jobs.prepare()?;
        let (mut ledger, damage) = match Ledger::load(run_dir) {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                (Ledger::default(), Some(set_aside(run_dir, &error)?))
            }
            other => (other?, None),
        };
        // An admin's command holds a GPU only as long as its connection lasts.
        for holding in &mut ledger.holdings {
            if let Owner::Admin(_) = holding.owner {
                holding.begin_restore();
            }
        }
        let engine = Engine {
            run_dir: run_dir.to_owned(),
            jobs,
            parts,
            config: Mutex::new(Arc::new(config)),
            reload_error: Mutex::new(None),
            ledger: Mutex::new(ledger),
            inventory: Mutex::new(Inventory::load(run_dir)),
            hiding_failure: HidingFailure::default(),
            claims: Claims::default(),
            metrics: Mutex::new(Metrics::new()),
            changes: AtomicU64::new(0),
        };
        let start = Record {
            boot: Boot::current(),
            ..Record::new(Event::Start, &Owner::Admin(engine.admin("")), None)
        };
        engine.record(&match damage {
            Some(problem) => start.failed(&problem),
            None => start,
        });
        Ok(engine)
    }

    pub fn config(&self) -> Arc<Config> {
        lock(&self.config).clone()
    }

    /// Running jobs are not affected: the ledger has what each was given. After an error, the old
    /// configuration stays.
    pub fn reconfigure(&self, loaded: Result<Config, String>) {
        *lock(&self.reload_error) = loaded.as_ref().err().cloned();
        if let Ok(config) = loaded {
            *lock(&self.config) = Arc::new(config);
        }
    }

    /// A copy of the ledger.
    pub fn ledger(&self) -> Ledger {
        lock(&self.ledger).clone()
    }

    /// For a daemon that is about to stop because its files were removed. The next one then still
    /// knows which GPUs are to go back.
    pub fn write_ledger_again(&self) -> io::Result<()> {
        self.jobs.prepare()?;
        lock(&self.ledger).store(&self.run_dir)
    }

    pub fn has_lost_ledger(&self) -> bool {
        let ledger = lock(&self.ledger);
        !ledger.holdings.is_empty() && !self.run_dir.join(LEDGER_FILE).exists()
    }

    fn holding(&self, id: OwnerId) -> Option<Holding> {
        lock(&self.ledger).get(id).cloned()
    }

    /// The owners whose holdings pass the test.
    fn select(&self, test: impl Fn(&Holding) -> bool) -> Vec<OwnerId> {
        let holdings = self.ledger().holdings;
        holdings
            .iter()
            .filter(|holding| test(holding))
            .map(|holding| holding.owner.id())
            .collect()
    }

    /// Writes down a mode that is about to be set. If that fails, it must not be set.
    fn write_ledger_first(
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

    /// Makes a transition that goes ahead even if the disk is full, such as a step of an undo.
    fn change_holding(&self, id: OwnerId, transition: impl FnOnce(&mut Holding)) {
        let mut ledger = lock(&self.ledger);
        ledger.change(id, transition);
        self.changes.fetch_add(1, Relaxed);
        let stored = ledger.store(&self.run_dir);
        drop(ledger);
        if let Err(error) = stored {
            tracing::error!("cannot write the ledger: {error}");
        }
    }

    /// Removes the epilogs' marks of jobs that hold nothing any more.
    fn clear_marks(&self) {
        let marked = self.jobs.marked();
        let ledger = lock(&self.ledger);
        for job_id in marked {
            if !ledger.has_job(job_id) {
                self.jobs.clear_mark(job_id);
            }
        }
    }

    fn record(&self, record: &Record) {
        lock(&self.metrics).count(record);
        self.parts.sink.write(record, &self.config().audit_path);
    }

    /// Writes the metrics file, if the site wants one.
    pub fn publish_metrics(&self) {
        let config = self.config();
        let Some(template) = &config.metrics_path else {
            return;
        };
        // One writer at a time, so that the last file written has the latest counts.
        let claim = self.claims.take(vec![Key::Metrics], METRICS_LIMIT);
        if claim.is_err() {
            return;
        }
        let about = About {
            config_sha256: config.sha256.as_deref().unwrap_or_default(),
            has_reload_failed: lock(&self.reload_error).is_some(),
            mps_gpus: self.ledger().gpus_in(JobMode::Mps),
            unanswered_requests: unanswered::count(&self.run_dir),
        };
        let text = lock(&self.metrics).render(&about);
        let path = config::for_node(template, &node_name(&self.run_dir));
        let written = files::replace(&path, text.as_bytes(), 0o644);
        if let Err(error) = written {
            tracing::warn!("cannot write the metrics: {error}");
        }
    }

    fn admin(&self, name: &str) -> Admin {
        Admin {
            run: new_run(),
            name: name.to_owned(),
            node: node_name(&self.run_dir),
        }
    }
}
