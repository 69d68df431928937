//! One request's use of the engine: its claims, its NVML session and its audit records.

use std::sync::Arc;
use std::time::Instant;

use gpu_mode_core::audit::Record;
use gpu_mode_core::config::{Config, Sees};
use gpu_mode_core::ledger::Holding;
use gpu_mode_core::owner::OwnerId;
use gpu_mode_core::problem::Problem;
use gpu_mode_core::protocol::Report;

use super::Engine;
use super::claims::{Claim, Key};
use crate::nvml::fallback::WithFallback;
use crate::nvml::{Purpose, Session, Terms};

/// NVML is shut down when this is dropped, which a hook need not wait for.
pub struct Work<'a> {
    pub engine: &'a Engine,
    pub config: Arc<Config>,
    pub session: Box<dyn Session + 'a>,
    /// Who ran the command, if it is an admin's.
    pub admin: Option<String>,
    started: Instant,
    records: Vec<Record>,
}

impl Engine {
    pub(super) fn work(&self, admin: Option<&str>) -> Work<'_> {
        let terms = self.terms_of_a_change();
        let driver = &*self.parts.driver;
        let session: Box<dyn Session> = match terms.sees {
            Sees::Own => Box::new(WithFallback::new(driver, terms, &self.hiding_failure)),
            Sees::All => driver.session(terms),
        };
        self.work_in(session, admin)
    }

    /// For a selftest of one way to see the GPUs, which must not fall back on the other.
    pub(super) fn work_seeing(&self, admin: &str, sees: Sees) -> Work<'_> {
        let terms = Terms {
            sees,
            ..self.terms_of_a_change()
        };
        self.work_in(self.parts.driver.session(terms), Some(admin))
    }

    fn terms_of_a_change(&self) -> Terms {
        let config = self.config();
        Terms {
            purpose: Purpose::Change,
            limit: config.nvml_timeout,
            sees: config.nvml_sees,
        }
    }

    fn work_in<'a>(&'a self, session: Box<dyn Session + 'a>, admin: Option<&str>) -> Work<'a> {
        Work {
            engine: self,
            config: self.config(),
            session,
            admin: admin.map(str::to_owned),
            started: Instant::now(),
            records: Vec::new(),
        }
    }

    /// Works for each owner under its claim, side by side, so that a GPU that hangs holds up no
    /// other owner's.
    pub(super) fn for_each_owner(
        &self,
        owners: &[OwnerId],
        admin: Option<&str>,
        act: impl Fn(&mut Work<'_>, OwnerId) -> Result<(), Problem> + Sync,
    ) -> Report {
        let for_one = |id: OwnerId| {
            let mut work = self.work(admin);
            let result = work
                .claim(vec![Key::owner(id.job_id())])
                .and_then(|_claim| act(&mut work, id));
            if let Err(problem) = &result {
                tracing::warn!(
                    job_id = id.job_id(),
                    "{}: {problem}",
                    Key::owner(id.job_id())
                );
            }
            work.report(result)
        };
        let mut report = Report::default();
        for group in owners.chunks(self.parts.owners_at_once) {
            std::thread::scope(|scope| {
                let threads: Vec<_> = group[1..]
                    .iter()
                    .map(|id| scope.spawn(|| for_one(*id)))
                    .collect();
                report.add(for_one(group[0]));
                for thread in threads {
                    report.add(
                        thread
                            .join()
                            .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                    );
                }
            });
        }
        self.clear_marks();
        report
    }
}

impl<'a> Work<'a> {
    pub fn claim(&self, keys: Vec<Key>) -> Result<Claim<'a>, Problem> {
        let limit = (self.engine.parts.queue_limit)(self.config.nvml_timeout);
        self.engine.claims.take(keys, limit)
    }

    /// Claims an owner's GPUs, and returns its holding as it is then. `None` if it has none.
    pub fn claim_holding(&self, id: OwnerId) -> Result<Option<(Holding, Claim<'a>)>, Problem> {
        let Some(holding) = self.engine.holding(id) else {
            return Ok(None);
        };
        let claim = self.claim(Key::gpus(holding.gpu_ids()))?;
        Ok(self.engine.holding(id).map(|holding| (holding, claim)))
    }

    pub fn audit(&mut self, mut record: Record) {
        record.duration_ms = self.started.elapsed().as_millis() as u64;
        record.admin = record.admin.or_else(|| self.admin.clone());
        self.engine.record(&record);
        self.records.push(record);
    }

    /// The records so far, together with any problem.
    pub fn report(&mut self, result: Result<(), Problem>) -> Report {
        Report {
            records: std::mem::take(&mut self.records),
            problem: result.err(),
        }
    }
}
