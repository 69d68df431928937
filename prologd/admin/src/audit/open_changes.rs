//! Finds the changes in a stream of records that were never undone. It remembers one change for
//! each GPU.

use std::collections::BTreeMap;

use gpu_mode_shared::audit::{Event, GpuChange, Outcome, Record};
use gpu_mode_shared::gpu::Uuid;

/// By node and GPU: the record that changed it, cut down to that GPU.
#[derive(Default)]
pub struct OpenChanges(BTreeMap<(String, Uuid), Record>);

impl OpenChanges {
    /// Takes in the next record. Returns earlier changes that it proves will have no restore.
    pub fn follow(&mut self, record: &Record) -> Vec<Record> {
        let mut abandoned = Vec::new();
        let is_restore = matches!(record.event, Event::Restore | Event::Reclaim);
        // A drift record with no job is an idle GPU going to the baseline, where it is meant to
        // stay.
        let is_baseline = record.event == Event::Drift && record.job_id.is_none();
        for gpu in &record.gpus {
            let key = (record.node.clone(), gpu.uuid.clone());
            let changed = gpu.pending || (record.result == Outcome::Ok && gpu.before != gpu.after);
            match self.0.get(&key).filter(|open| open.job_id == record.job_id) {
                Some(open) => {
                    let is_back = |first: &GpuChange| first.before == gpu.after;
                    if !gpu.pending && (is_restore || open.gpus.iter().all(is_back)) {
                        self.0.remove(&key);
                    }
                }
                None if changed && !is_baseline && (gpu.pending || !is_restore) => {
                    abandoned.extend(self.0.insert(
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
        let mut open: Vec<Record> = self.0.into_values().collect();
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
