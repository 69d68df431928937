//! What has gone wrong on this node for a cause of its own, and has not gone right since, by its audit
//! log.

use std::path::Path;

use gpu_mode_core::audit::{Event, GpuChange, Outcome, Record};
use gpu_mode_core::cause::{Cause, Kind};
use gpu_mode_core::gpu::Minor;
use jiff::Timestamp;

use super::Diagnosis;
use crate::audit::file::LogFile;
use crate::audit::rotations;
use crate::script_search;

/// A job's own text can get it refused for a cause that is usually the node's, so a few such
/// refusals say little.
const TIMES_WITHOUT_GPU: u32 = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
struct Fault {
    /// `None` if it lies with the node as a whole.
    minor: Option<Minor>,
    cause: Cause,
    /// The reason and the time are those of its latest record.
    reason: String,
    time: Timestamp,
    times: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Faults {
    faults: Vec<Fault>,
}

impl Fault {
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

impl Faults {
    fn worth_telling(&self) -> impl Iterator<Item = &Fault> {
        self.faults.iter().filter(|fault| fault.is_worth_telling())
    }

    fn follow(&mut self, record: &Record) {
        // A reboot resets every GPU.
        if let Some(boot) = &record.boot {
            self.faults.retain(|fault| fault.time >= boot.time);
        }
        if record.result == Outcome::Ok {
            return self.faults.retain(|fault| !fault.is_ended_by(record));
        }
        // A daemon that writes records is running, and `doctor` has its own check of a failed
        // start.
        let is_the_nodes =
            |cause: &Cause| cause.kind() != Kind::RefusedAnywhere && *cause != Cause::Daemon;
        let Some(cause) = record
            .cause
            .filter(is_the_nodes)
            .filter(|_| record.event != Event::Start)
        else {
            return;
        };
        let minor = record.faulty_minor;
        let earlier = self
            .faults
            .iter()
            .position(|it| (it.minor, it.cause) == (minor, cause));
        let times = earlier
            .map_or(0, |at| self.faults.remove(at).times)
            .saturating_add(1);
        self.faults.push(Fault {
            minor,
            cause,
            reason: record.reason.clone().unwrap_or_default(),
            time: record.time,
            times,
        });
    }
}

pub fn check(audit_log: &Path, node: &str, report: &mut Diagnosis) {
    let mut faults = Faults::default();
    // The file before this one counts too, so that a rotation hides nothing.
    let files = script_search::matching(Path::new(&format!("{}*", audit_log.display())));
    let logs = rotations::into_logs(files);
    for path in logs
        .iter()
        .flat_map(|log| &log[log.len().saturating_sub(2)..])
    {
        let Ok(mut file) = LogFile::open(path) else {
            continue;
        };
        let entries = std::iter::from_fn(|| file.next(&mut |_| {}));
        entries
            .filter(|entry| entry.record.node == node)
            .for_each(|entry| faults.follow(&entry.record));
    }
    for fault in faults.worth_telling() {
        let (cause, time) = (fault.cause, fault.time.strftime("%F %T UTC"));
        let message = format!(
            "{cause}, last at {time} ({} in all): {}",
            fault.times, fault.reason
        );
        let which = fault
            .minor
            .map(|minor| format!(" --gpu {minor}"))
            .unwrap_or_default();
        let fix = format!(
            "mend that, and then run `gpu-mode selftest{which}`; this is reported until a mode \
             is set there"
        );
        if fault.cause.is_refusal() {
            report.warning("recent", message, fix);
        } else {
            report.error("recent", message, fix);
        }
    }
}

#[cfg(test)]
mod tests {
    use gpu_mode_job::mode::ComputeMode::{self, Default, ExclusiveProcess};

    use super::*;
    use gpu_mode_core::examples::inventory;
    use gpu_mode_core::owner::{Job, Owner};
    use gpu_mode_core::problem::Problem;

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
    fn a_fault_lasts_until_a_success_that_shows_it_is_over() {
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
            let mut faults = Faults::default();
            records.iter().for_each(|record| faults.follow(record));
            assert_eq!(faults.worth_telling().count(), expected, "{records:?}");
        }
    }
}
