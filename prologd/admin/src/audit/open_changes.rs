//! Finds the changes in a stream of records that were never undone. It remembers one change for
//! each GPU.

use std::collections::BTreeMap;

use gpu_mode_core::audit::{Boot, Event, GpuChange, Outcome, Record};
use gpu_mode_core::gpu::Uuid;

#[derive(Default)]
pub struct OpenChanges {
    /// By node and GPU: the record that changed it, cut down to that GPU.
    changes: BTreeMap<(String, Uuid), Record>,
    /// By node: the last boot that a record has told of.
    boot_ids: BTreeMap<String, String>,
}

impl OpenChanges {
    /// A reboot has ended every change that came before it. The times decide only where the log
    /// does not tell of the last boot, since a clock can be wrong.
    fn follow_boot(&mut self, node: &str, boot: &Boot) {
        let last_boot = self.boot_ids.insert(node.to_owned(), boot.id.clone());
        let is_ended = |change: &Record| match &last_boot {
            Some(id) => *id != boot.id,
            None => change.time < boot.time,
        };
        self.changes
            .retain(|(its_node, _), change| its_node != node || !is_ended(change));
    }

    /// Takes in the next record. Returns earlier changes that it proves will have no restore.
    pub fn follow(&mut self, record: &Record) -> Vec<Record> {
        if let Some(boot) = &record.boot {
            self.follow_boot(&record.node, boot);
        }
        let mut abandoned = Vec::new();
        let is_restore = matches!(record.event, Event::Restore | Event::Reclaim);
        // A drift record with no job is an idle GPU going to the baseline, where it is meant to
        // stay.
        let is_baseline = record.event == Event::Drift && record.job_id.is_none();
        for gpu in &record.gpus {
            let key = (record.node.clone(), gpu.uuid.clone());
            let changed = gpu.pending || (record.result == Outcome::Ok && gpu.before != gpu.after);
            match self
                .changes
                .get(&key)
                .filter(|open| open.job_id == record.job_id)
            {
                Some(open) => {
                    let is_back = |first: &GpuChange| first.before == gpu.after;
                    if !gpu.pending && (is_restore || open.gpus.iter().all(is_back)) {
                        self.changes.remove(&key);
                    }
                }
                None if changed && !is_baseline && (gpu.pending || !is_restore) => {
                    abandoned.extend(self.changes.insert(
                        key,
                        Record {
                            gpus: vec![gpu.clone()],
                            ..record.clone()
                        },
                    ));
                }
                None => {}
            }
        }
        abandoned
    }

    /// What is still open, oldest first, with the GPUs of one record together again.
    pub fn finish(self) -> Vec<Record> {
        let mut open: Vec<Record> = self.changes.into_values().collect();
        open.sort_by_key(|record| {
            (
                record.time,
                record.node.clone(),
                record.job_id,
                record.gpus.first().map(|it| it.minor),
            )
        });
        open.dedup_by(|later, kept| {
            let same =
                (later.time, &later.node, later.job_id) == (kept.time, &kept.node, kept.job_id);
            if same {
                kept.gpus.append(&mut later.gpus);
            }
            same
        });
        open
    }
}
