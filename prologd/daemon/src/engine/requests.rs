//! Hands each request of a connection to the part of the engine that carries it out.

use gpu_mode_core::owner::{NO_JOB, Owner, OwnerId};
use gpu_mode_core::protocol::{Greeting, Reply, Report, Request};
use gpu_mode_core::util::lock;

use super::Engine;

/// One client, from its greeting until it hangs up.
pub struct Connection<'a> {
    engine: &'a Engine,
    /// The admin whose selftest holds a GPU for as long as this connection lasts.
    selftest: Option<Owner>,
    has_applied: bool,
}

impl Engine {
    pub fn connection(&self) -> Connection<'_> {
        Connection {
            engine: self,
            selftest: None,
            has_applied: false,
        }
    }

    pub fn greeting(&self) -> Greeting {
        let config = self.config();
        Greeting {
            nvml_timeout_secs: config.nvml_timeout.as_secs() as u32,
            config_sha256: config.sha256.clone(),
            reload_error: lock(&self.reload_error).clone(),
        }
    }
}

impl Connection<'_> {
    pub fn is_selftest(&self) -> bool {
        self.selftest.is_some()
    }

    /// Sends one reply. A hook has it before NVML is shut down.
    pub fn answer(&mut self, request: Request, send: &mut dyn FnMut(Reply)) {
        let engine = self.engine;
        match request {
            Request::Apply(apply) => {
                self.has_applied = true;
                let mut work = engine.work(None);
                send(Reply::Applied(work.apply(&apply)));
            }
            Request::Policy => send(Reply::Policy(engine.config().policy.clone())),
            Request::Restore { job_id, admin } => {
                let mut work = engine.work(admin.as_deref());
                let result = work.restore(Some(job_id).filter(|id| *id != NO_JOB));
                send(Reply::Report(work.report(result)));
            }
            Request::Release(run) => send(Reply::Report(engine.release(OwnerId::Job(run)))),
            Request::Record(record) => {
                engine.record(&record);
                send(Reply::Report(Report::default()));
            }
            Request::Reconcile(reconcile) => send(Reply::Report(engine.reconcile(&reconcile))),
            Request::Trial(trial) => send(Reply::Report(engine.trial(&mut self.selftest, &trial))),
            Request::Status => match engine.snapshot_for_root() {
                Ok(snapshot) => send(Reply::Status(engine.status(&snapshot, 0))),
                Err(problem) => send(Reply::Error(problem)),
            },
        }
    }

    /// Does what the client need not wait for.
    pub fn close(self) {
        if let Some(admin) = self.selftest {
            self.engine.release(admin.id());
        }
        if self.has_applied {
            self.engine.finish_reclaims();
        }
    }
}
