//! Writes again, from memory, what something has removed from `/run/gpu-mode` under the running
//! daemon.

use std::io;

use gpu_mode_core::ledger::{Holding, LEDGER_FILE};
use gpu_mode_core::owner::{Job, OwnerId};
use gpu_mode_core::problem::Problem;
use gpu_mode_core::util::lock;
use gpu_mode_job::verdict::{Facts, Granted, Verdict};

use super::Engine;
use super::work::Work;

fn facts_of(job: &Job) -> Facts {
    Facts {
        job_id: job.id.job_id,
        run: job.id.run,
        uid: job.uid,
        user: job.user.clone(),
        account: job.account.clone(),
        partition: job.partition.clone(),
        cluster: job.cluster.clone(),
        node: job.node.clone(),
        ..Facts::default()
    }
}

impl Engine {
    pub fn has_lost_ledger(&self) -> bool {
        let ledger = lock(&self.ledger);
        !ledger.holdings.is_empty() && !self.run_dir.join(LEDGER_FILE).exists()
    }

    /// With the ledger back, an epilog finds its job's GPUs again.
    pub fn write_ledger_again(&self) -> io::Result<()> {
        self.jobs.prepare()?;
        lock(&self.ledger).store(&self.run_dir)
    }

    /// With its verdict back, a running job's later steps can start.
    pub fn write_verdicts_again(&self) {
        let has_no_verdict = |holding: &Holding| {
            let job_id = holding.owner.id().job_id();
            job_id.is_some_and(|id| self.jobs.read(id).is_none() && !self.jobs.is_marked(id))
        };
        let owners = self.select(has_no_verdict);
        self.for_each_owner(&owners, None, |work, id| work.write_verdict_again(id));
    }
}

impl Work<'_> {
    fn write_verdict_again(&mut self, id: OwnerId) -> Result<(), Problem> {
        let claimed = self.claim_holding(id)?;
        let Some((holding, _claim)) = claimed.filter(|(holding, _)| holding.is_held()) else {
            return Ok(());
        };
        let Some(job) = holding.owner.job() else {
            return Ok(());
        };
        let grant = holding.grant();
        let named = Some(grant.mode).filter(|_| grant.source.is_named());
        let mut verdict = Verdict::without_prolog(facts_of(job), named);
        verdict.inherit_holding();
        let _ = verdict.grant(
            0,
            &Granted {
                in_force: Some(grant.mode),
                ..Granted::default()
            },
        );
        // The lost verdict may have been revoked, which only the GPUs can tell now.
        let readings = self.read_all(&holding.gpu_ids());
        let has_mode = readings.is_ok_and(|all| {
            all.iter()
                .all(|reading| reading.mode == grant.mode.compute_mode())
        });
        if !has_mode {
            verdict.revoke("this job's GPUs have lost their mode");
        }
        Ok(self.engine.jobs.create(&verdict)?)
    }
}
