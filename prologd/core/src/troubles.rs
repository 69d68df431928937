//! What has gone wrong on this node for a cause of its own, and has not gone right since. The
//! daemon keeps this, and `doctor` reports it.

use std::path::Path;

use gpu_mode_job::cause::{Cause, Kind};
use gpu_mode_job::files;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::audit::{Event, GpuChange, Outcome, Record};
use crate::by_name;
use crate::gpu::Minor;

const FILE: &str = "troubles.json";
/// A job's own text can get it refused for a cause that is usually the node's, so a few such
/// refusals say little.
const TIMES_WITHOUT_GPU: u32 = 3;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trouble {
    /// `None` if it lies with the node as a whole.
    pub minor: Option<Minor>,
    #[serde(with = "by_name")]
    pub cause: Cause,
    /// These two are of the latest time.
    pub reason: String,
    pub time: Timestamp,
    pub times: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Troubles {
    troubles: Vec<Trouble>,
}

impl Trouble {
    /// Whether a record of success shows that this is over.
    fn is_ended_by(&self, success: &Record) -> bool {
        let Some(minor) = self.minor else {
            return success.event == Event::Apply;
        };
        // A GPU that is in a job's mode already is not set, which shows nothing of its sets.
        // DEFAULT cannot be forgotten.
        let shows_it = |gpu: &GpuChange| match self.cause {
            Cause::NotSupported | Cause::ReadBack => gpu.before != gpu.after,
            Cause::Forgotten => gpu.before != gpu.after && gpu.after != "default",
            _ => true,
        };
        success
            .gpus
            .iter()
            .any(|gpu| gpu.minor == minor && shows_it(gpu))
    }

    fn is_worth_telling(&self) -> bool {
        self.minor.is_some() || !self.cause.is_refusal() || self.times >= TIMES_WITHOUT_GPU
    }
}

impl Troubles {
    pub fn load(run_dir: &Path) -> Troubles {
        let bytes = files::read_trusted(&run_dir.join(FILE)).ok().flatten();
        bytes
            .and_then(|bytes| serde_json::from_slice(&bytes).ok())
            .unwrap_or_default()
    }

    pub fn worth_telling(&self) -> impl Iterator<Item = &Trouble> {
        self.troubles
            .iter()
            .filter(|trouble| trouble.is_worth_telling())
    }

    fn follow(&mut self, record: &Record) {
        if record.result == Outcome::Ok {
            return self.troubles.retain(|trouble| !trouble.is_ended_by(record));
        }
        // A daemon that writes records is running, and `doctor` has its own check of a failed
        // start.
        let is_the_nodes =
            |cause: &Cause| cause.kind() != Kind::JobsRefusal && *cause != Cause::Daemon;
        let Some(cause) = record
            .cause
            .filter(is_the_nodes)
            .filter(|_| record.event != Event::Start)
        else {
            return;
        };
        let minor = record.faulty_minor;
        let earlier = self
            .troubles
            .iter()
            .position(|it| (it.minor, it.cause) == (minor, cause));
        let times = earlier
            .map_or(0, |at| self.troubles.remove(at).times)
            .saturating_add(1);
        self.troubles.push(Trouble {
            minor,
            cause,
            reason: record.reason.clone().unwrap_or_default(),
            time: record.time,
            times,
        });
    }

    /// On a healthy node, this writes nothing.
    pub fn follow_and_store(&mut self, record: &Record, run_dir: &Path) {
        let before = self.clone();
        self.follow(record);
        if *self != before {
            let json = serde_json::to_vec(self).unwrap_or_default();
            let _ = files::replace(&run_dir.join(FILE), &json, 0o600);
        }
    }
}

#[cfg(test)]
mod tests {
    use gpu_mode_job::mode::ComputeMode::{self, Default, ExclusiveProcess};

    use super::*;
    use crate::examples::inventory;
    use crate::owner::{Job, Owner};
    use crate::problem::Problem;

    fn failure(problem: Problem) -> Record {
        Record::denial(&Owner::Job(Job::default()), None, &problem)
    }

    fn success(minor: u32, after: ComputeMode) -> Record {
        let gpu = inventory(&[minor]).known().next().unwrap().id.clone();
        let gpus = vec![GpuChange::new(&gpu, Some(ExclusiveProcess), Some(after))];
        Record {
            gpus,
            ..Record::new(Event::Apply, &Owner::Job(Job::default()), None)
        }
    }

    #[test]
    fn a_trouble_lasts_until_a_success_that_shows_it_is_over() {
        let on_gpu_1 = |cause| failure(Problem::new(cause, "").on_gpu(Minor(1)));
        let uncertain = || failure(Problem::new(Cause::Uncertain, ""));
        for (records, expected) in [
            (vec![on_gpu_1(Cause::ReadBack), success(0, Default)], 1),
            (
                vec![on_gpu_1(Cause::ReadBack), success(1, ExclusiveProcess)],
                1,
            ),
            (vec![on_gpu_1(Cause::ReadBack), success(1, Default)], 0),
            (vec![on_gpu_1(Cause::Forgotten), success(1, Default)], 1),
            (
                vec![on_gpu_1(Cause::GpuLost), success(1, ExclusiveProcess)],
                0,
            ),
            (vec![on_gpu_1(Cause::Mig)], 0),
            (vec![uncertain(), uncertain()], 0),
            (vec![uncertain(), uncertain(), uncertain()], 1),
            (
                vec![uncertain(), uncertain(), uncertain(), success(0, Default)],
                0,
            ),
        ] {
            let mut troubles = Troubles::default();
            records.iter().for_each(|record| troubles.follow(record));
            assert_eq!(troubles.worth_telling().count(), expected, "{records:?}");
        }
    }
}
