//! The decisions: from the ledger, the GPUs as they are and a request, to what will be held, or a refusal.

use crate::nvml::Reading;
use gpu_mode_common::mode::Mode;
use gpu_mode_shared::allocation::Part;
use gpu_mode_shared::gpu::Uuid;
use gpu_mode_shared::ledger::{HeldGpu, Holding, Job, Ledger, Phase};
use gpu_mode_shared::policy::{Grant, Source};
use gpu_mode_shared::problem::{Cause, Problem};
use gpu_mode_shared::util::join;

/// A job's wish, once the policy has allowed it.
#[derive(Clone, Copy)]
pub struct Wish<'a> {
    pub job: &'a Job,
    pub grant: Grant,
    pub part: Option<Part>,
    /// Slurm may have put shards or `gres/mps` jobs on these GPUs too.
    pub shareable: &'a [Uuid],
    pub baseline: Option<Mode>,
}

/// Whether the request is evidence that `other` is over: Slurm gives a whole GPU to one job at a time.
///
/// It is none against a guest, because Slurm 22.05 can hand out a whole GPU while a shard of it is in use.
pub fn displaces(job: &Job, part: Option<Part>, other: &Holding) -> bool {
    other.job.id != job.id && part.is_none() && !other.guest && !job.id.is_admin()
}

fn check(ledger: &Ledger, wish: &Wish<'_>, reading: &Reading) -> Result<(), Problem> {
    let (gpu, mode) = (&reading.gpu, wish.grant.mode);
    let whole = "drop --gpu-mode or ask for a whole GPU";
    let mut others = ledger
        .on(&gpu.uuid)
        .filter(|other| other.job.id != wish.job.id);
    let changes = reading.mode != mode;

    if changes && (reading.mig || wish.part == Some(Part::Mig)) {
        return Err(Cause::Mig.says(format!(
            "{gpu} is split with MIG and has no compute mode to set; {whole}"
        )));
    }
    if let Some(part) = wish.part {
        let moves = |other: &Holding| {
            other
                .gpu(&gpu.uuid)
                .is_some_and(|held| held.restore_to != mode)
        };
        let kind = if part == Part::Mps {
            "gres/mps"
        } else {
            "shards"
        };
        if changes || others.any(moves) {
            return Err(Cause::SharedGpu.says(format!(
                "{gpu} is shared as {kind} and cannot be made {mode}; {whole}"
            )));
        }
        return Ok(());
    }
    let first_change = changes && ledger.get(wish.job.id).is_none();
    let in_use = wish.shareable.contains(&gpu.uuid)
        && first_change
        && reading
            .processes
            .as_ref()
            .is_some_and(|all| !all.is_empty());
    if in_use || others.any(|other| !other.guest || changes) {
        return Err(Cause::SharedGpu.says(format!(
            "{gpu} is also in use by another job; try again later"
        )));
    }
    Ok(())
}

/// What to write in the ledger before any mode is set.
pub fn holding(ledger: &Ledger, wish: &Wish<'_>, readings: &[Reading]) -> Result<Holding, Problem> {
    readings
        .iter()
        .try_for_each(|reading| check(ledger, wish, reading))?;
    let earlier = ledger.get(wish.job.id);
    let same_gpus = |earlier: &Holding| {
        earlier.gpus.len() == readings.len()
            && readings
                .iter()
                .all(|now| earlier.gpu(&now.gpu.uuid).is_some())
    };
    if earlier.is_some_and(|earlier| !same_gpus(earlier)) {
        return Err(Cause::Uncertain
            .says("this job's GPUs are not those that it started with; submit it again"));
    }
    let hold = |reading: &Reading| {
        let id = &reading.gpu;
        let shared = wish.part.is_some() || reading.mig || wish.shareable.contains(&id.uuid);
        let restore_to = wish.baseline.filter(|_| !shared).unwrap_or(reading.mode);
        let new = HeldGpu {
            id: id.clone(),
            found: reading.mode,
            restore_to,
        };
        earlier
            .and_then(|earlier| earlier.gpu(&id.uuid))
            .cloned()
            .unwrap_or(new)
    };
    Ok(Holding {
        job: wish.job.clone(),
        grant: wish.grant,
        guest: wish.part.is_some(),
        phase: Phase::Applying {
            previous: earlier.map(|earlier| earlier.grant),
        },
        gpus: readings.iter().map(hold).collect(),
    })
}

/// Warns of processes that will keep the job off a GPU made exclusive. Setting a mode evicts nobody.
pub fn strangers(wish: &Wish<'_>, readings: &[Reading]) -> Option<String> {
    if wish.grant.mode != Mode::Exclusive || wish.part.is_some() {
        return None;
    }
    // Before a step, the user's own processes are likely the job's.
    let own = (wish.grant.source == Source::Step).then_some(wish.job.uid);
    let crowded = |reading: &&Reading| {
        reading
            .processes
            .iter()
            .flatten()
            .any(|it| own.is_none() || it.uid != own)
    };
    let gpus = join(
        readings.iter().filter(crowded).map(|reading| &reading.gpu),
        " and ",
    );
    if !gpus.is_empty() {
        return Some(format!(
            "a process from outside this job is on {gpus}, so in exclusive mode your program may find it busy; \
             ask your admin to end that process"
        ));
    }
    let blind =
        readings.iter().any(|reading| reading.processes.is_none()) && wish.grant.source.is_named();
    blind.then(|| {
        "this NVIDIA driver cannot list processes, so nobody checked that the GPUs are free"
            .to_owned()
    })
}

/// Warns that p2p mode cannot help these GPUs reach each other.
pub fn no_peer_path(readings: &[Reading], peers: &[Reading]) -> Option<String> {
    let pairs = peers.iter().flat_map(|from| {
        let cut_off = readings
            .iter()
            .filter(|to| from.no_peer_path.contains(&to.gpu.pci));
        cut_off.map(|to| format!("{} and {}", from.gpu.minor, to.gpu.minor))
    });
    let pairs: Vec<String> = pairs.collect();
    let more = if pairs.len() > 1 {
        format!(" (and {} more pairs)", pairs.len() - 1)
    } else {
        String::new()
    };
    Some(format!(
        "GPUs {}{more} have no peer path, which no compute mode can create; for peer transfers ask for GPUs on one \
         socket (--gres-flags=enforce-binding) or with NVLink",
        pairs.first()?
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpu_mode_common::mode::Mode::{Exclusive, P2p};
    use gpu_mode_shared::examples::inventory;
    use gpu_mode_shared::ledger::RunId;

    fn job(job_id: u32) -> Job {
        Job {
            id: RunId { job_id, run: 1 },
            ..Job::default()
        }
    }

    fn wish(job: &Job, mode: Mode, part: Option<Part>) -> Wish<'_> {
        Wish {
            job,
            grant: Grant {
                mode,
                source: Source::Option,
            },
            part,
            shareable: &[],
            baseline: None,
        }
    }

    fn gpu(mode: Mode) -> [Reading; 1] {
        let gpu = inventory(&[0]).0.remove(0).unwrap().id;
        [Reading {
            gpu,
            mode,
            mig: false,
            persistent: true,
            processes: None,
            no_peer_path: Vec::new(),
        }]
    }

    #[test]
    fn two_jobs_want_one_gpu() {
        let (whole, shard) = (None, Some(Part::Shard));
        // The GPU starts exclusive. The first job gets its wish; then the second asks.
        for (first, second, displaced, granted) in [
            ((P2p, whole), (Exclusive, whole), true, false),
            ((P2p, whole), (P2p, shard), false, false),
            ((Exclusive, whole), (Exclusive, shard), false, true),
            ((Exclusive, shard), (Exclusive, shard), false, true),
            ((Exclusive, shard), (P2p, shard), false, false),
            ((Exclusive, shard), (Exclusive, whole), false, true),
            ((Exclusive, shard), (P2p, whole), false, false),
        ] {
            let mut ledger = Ledger::default();
            let held = holding(&ledger, &wish(&job(1), first.0, first.1), &gpu(Exclusive)).unwrap();
            ledger.put(held.clone());
            assert_eq!(
                displaces(&job(2), second.1, &held),
                displaced,
                "{first:?} {second:?}"
            );
            assert!(!displaces(&job(RunId::ADMIN_JOB), second.1, &held));
            let planned = holding(&ledger, &wish(&job(2), second.0, second.1), &gpu(first.0));
            assert_eq!(planned.is_ok(), granted, "{first:?} {second:?}");
        }
    }

    #[test]
    fn a_second_request_keeps_what_the_first_found() {
        let (job, mut ledger) = (job(1), Ledger::default());
        ledger.put(holding(&ledger, &wish(&job, P2p, None), &gpu(Exclusive)).unwrap());
        let again = holding(
            &ledger,
            &Wish {
                baseline: Some(P2p),
                ..wish(&job, P2p, None)
            },
            &gpu(P2p),
        )
        .unwrap();
        assert_eq!(
            (again.gpus[0].found, again.gpus[0].restore_to),
            (Exclusive, Exclusive)
        );
    }

    #[test]
    fn a_baseline_is_where_only_whole_gpus_go() {
        for (part, mig, expected) in [
            (None, false, Exclusive),
            (Some(Part::Mps), false, P2p),
            (None, true, P2p),
        ] {
            let (job, readings) = (job(1), gpu(P2p).map(|reading| Reading { mig, ..reading }));
            let wish = Wish {
                baseline: Some(Exclusive),
                ..wish(&job, P2p, part)
            };
            assert_eq!(
                holding(&Ledger::default(), &wish, &readings).unwrap().gpus[0].restore_to,
                expected
            );
        }
    }
}
