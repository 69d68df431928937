//! Which GPUs NVML has to see for a job, and which of those that it found are the job's. These are pure functions.
//!
//! With a device cgroup, a job has the GPUs of its device files, and no other matters. Without one, it has what CUDA
//! opens, and CUDA counts: so every GPU that comes before the job's matters too.

use crate::allocation::{Allocation, uncertain};
use crate::gpu::{Gpu, GpuId, Inventory, Minor};
use crate::nvml::{DriverError, Scan, View};
use crate::problem::Problem;

/// A job's GPUs in device order, and the inventory in which they were found.
#[derive(Debug, PartialEq, Eq)]
pub struct Chosen {
    pub gpus: Vec<GpuId>,
    pub inventory: Inventory,
}

fn chosen_in(allocation: &Allocation, inventory: Inventory) -> Result<Chosen, Problem> {
    let gpus = allocation.resolve(&inventory)?.into_iter().map(|gpu| gpu.id.clone()).collect();
    Ok(Chosen { gpus, inventory })
}

/// The GPUs of `kept` that decide which ones the job has. `None` if `kept` cannot tell.
fn deciding<'a>(allocation: &Allocation, kept: &'a Inventory) -> Option<Vec<&'a Gpu>> {
    let own = allocation.resolve(kept).ok().filter(|_| kept.is_complete())?;
    if !allocation.uuids.is_empty() {
        return Some(own);
    }
    let last = own.iter().map(|gpu| gpu.index).max()?;
    Some(kept.known().filter(|gpu| gpu.index <= last).collect())
}

/// `kept` is the last inventory in which all GPUs answered.
pub fn view_for(allocation: &Allocation, kept: Option<&Inventory>) -> View {
    if allocation.goes_by_file() {
        return View::only(allocation.minors());
    }
    let Some((kept, deciding)) = kept.and_then(|kept| Some((kept, deciding(allocation, kept)?))) else {
        return View::All;
    };
    // A GPU that is new stays in sight, and so shows that `kept` is out of date.
    let needless = kept.known().filter(|gpu| !deciding.contains(gpu));
    View::Without(needless.map(|gpu| gpu.id.minor).collect())
}

/// Adds the GPUs that Slurm has, and that were there before, but are now not even refused by the kernel.
pub fn with_vanished(mut scan: Scan, view: &View, allocation: &Allocation, kept: Option<&Inventory>) -> Scan {
    for gpu in kept.into_iter().flat_map(Inventory::known) {
        let minor = gpu.id.minor;
        let is_expected = view.shows(minor) && allocation.layout.has(minor);
        if is_expected && scan.gpu_with(minor).is_none() && scan.fault_of(minor).is_none() {
            scan.unlisted.push((minor, DriverError::NotFound));
        }
    }
    scan
}

/// Fails if one of these GPUs is lost or hangs.
fn check_faults(minors: &[Minor], scan: &Scan) -> Result<(), Problem> {
    let fault = minors.iter().find_map(|minor| Some(scan.fault_of(*minor)?.about(minor.gpu_name())));
    fault.map_or(Ok(()), Err)
}

fn renumbered(lost: Minor) -> Problem {
    uncertain(format!(
        "{} does not answer, so CUDA may number the others differently; an admin must reset it or reboot the node",
        lost.gpu_name()
    ))
}

/// Where the GPUs that do not answer have known places.
fn choose_by_kept(allocation: &Allocation, scan: &Scan, kept: &Inventory) -> Result<Chosen, Problem> {
    let chosen = chosen_in(allocation, kept.clone())?;
    check_faults(&chosen.gpus.iter().map(|gpu| gpu.minor).collect::<Vec<_>>(), scan)?;
    // One that hangs, or has left a gap, is still counted.
    let all_left_gaps = scan.gaps() >= scan.unlisted.len();
    let has_dropped_out = |gpu: &&Gpu| scan.fault_of(gpu.id.minor).is_some_and(|it| !it.is_hang() && !all_left_gaps);
    match deciding(allocation, kept).unwrap_or_default().into_iter().find(has_dropped_out) {
        Some(lost) => Err(renumbered(lost.id.minor)),
        None => Ok(chosen),
    }
}

/// Whether a scan of the GPUs that decide shows them as `kept` has them.
fn confirms(allocation: &Allocation, scan: &Scan, kept: &Inventory) -> bool {
    let Some(deciding) = deciding(allocation, kept) else { return false };
    let are_there = deciding.iter().all(|gpu| scan.gpus().any(|seen| seen.id == gpu.id));
    let are_first = deciding.iter().zip(scan.gpus()).all(|(gpu, seen)| *gpu == seen);
    scan.fits(kept) && are_there && (are_first || !allocation.uuids.is_empty())
}

/// The job's GPUs, from a scan with [`view_for`]'s view or with all. `None` if all must be seen to tell.
pub fn choose(
    allocation: &Allocation,
    view: &View,
    scan: &Scan,
    kept: Option<&Inventory>,
) -> Option<Result<Chosen, Problem>> {
    if allocation.goes_by_file() {
        let answering = Inventory(scan.gpus().cloned().map(Some).collect());
        return Some(check_faults(&allocation.minors(), scan).and_then(|()| chosen_in(allocation, answering)));
    }
    let fitting = kept.filter(|kept| kept.is_complete() && scan.fits(kept));
    match (fitting, scan.unlisted.first()) {
        (Some(kept), Some(_)) => Some(choose_by_kept(allocation, scan, kept)),
        (Some(kept), None) if *view != View::All && confirms(allocation, scan, kept) => {
            Some(chosen_in(allocation, kept.clone()))
        }
        _ if *view != View::All => None,
        (_, None) => Some(chosen_in(allocation, scan.inventory())),
        // It is not known where the GPU that does not answer belongs, so device files and CUDA must agree.
        (None, Some((lost, _))) => Some(
            check_faults(&allocation.minors(), scan)
                .and_then(|()| chosen_in(allocation, scan.inventory()).map_err(|_| renumbered(*lost))),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::allocation::tests::{inventory, job};
    use crate::gpu::NvmlIndex;
    use crate::problem::Cause;

    const SHUFFLED: [u32; 4] = [2, 3, 0, 1];
    const STRAIGHT: [u32; 4] = [0, 1, 2, 3];

    /// What NVML finds of `node` in this view, if the GPU with the minor number of `fault` has that fault.
    fn scan(node: &Inventory, view: &View, fault: Option<(u32, DriverError)>) -> Scan {
        let mut scan = Scan::default();
        for gpu in node.known().filter(|gpu| view.shows(gpu.id.minor)) {
            match &fault {
                Some((minor, error)) if *minor == gpu.id.minor.0 => scan.unlisted.push((gpu.id.minor, error.clone())),
                _ => scan.listed.push(Ok(Gpu { index: NvmlIndex(scan.listed.len() as u32), ..gpu.clone() })),
            }
        }
        scan
    }

    #[test]
    fn only_the_gpus_that_decide_are_seen() {
        let node = inventory(&SHUFFLED);
        let minors = |minors: &[u32]| minors.iter().copied().map(Minor).collect();
        assert_eq!(view_for(&job(&STRAIGHT, true, &[1]), None), View::Only(minors(&[1])));
        assert_eq!(view_for(&job(&STRAIGHT, false, &[1]), None), View::All);
        assert_eq!(view_for(&job(&STRAIGHT, false, &[1]), Some(&node)), View::Without(minors(&[0, 1])));
    }

    #[test]
    fn no_gpu_is_mistaken_for_one_that_does_not_answer() {
        let lost = |minor| Some((minor, DriverError::Lost("EIO".into())));
        let hung = |minor| Some((minor, DriverError::Hung));
        // The node's minors, whether it is confined and was seen whole before, the fault, the position, the answer.
        for (minors, confined, seen_before, fault, position, expected) in [
            (SHUFFLED, true, false, lost(1), 1, Err(Cause::GpuLost)),
            (SHUFFLED, true, false, lost(1), 2, Ok(2)),
            (SHUFFLED, false, true, None, 1, Ok(3)),
            (SHUFFLED, false, true, lost(3), 0, Ok(2)),
            (SHUFFLED, false, true, lost(3), 1, Err(Cause::GpuLost)),
            (SHUFFLED, false, true, lost(3), 2, Err(Cause::Uncertain)),
            (SHUFFLED, false, true, hung(3), 1, Err(Cause::GpuHung)),
            (SHUFFLED, false, true, hung(3), 2, Ok(0)),
            (SHUFFLED, false, false, lost(3), 1, Err(Cause::Uncertain)),
            (STRAIGHT, false, false, lost(1), 0, Ok(0)),
            (STRAIGHT, false, false, lost(1), 1, Err(Cause::GpuLost)),
            (STRAIGHT, false, false, lost(1), 2, Err(Cause::Uncertain)),
            (STRAIGHT, false, false, hung(3), 2, Ok(2)),
        ] {
            let (node, job) = (inventory(&minors), job(&STRAIGHT, confined, &[position]));
            let kept = Some(&node).filter(|_| seen_before);
            // The second is a child that could not be kept from any GPU.
            for seen in [view_for(&job, kept), View::All] {
                let chosen = choose(&job, &view_for(&job, kept), &scan(&node, &seen, fault.clone()), kept).unwrap();
                let answer = chosen.map(|chosen| chosen.gpus[0].minor.0).map_err(|problem| problem.cause);
                assert_eq!(answer, expected, "{minors:?} {confined} {seen_before} {fault:?} {position} {seen:?}");
            }
        }
    }

    #[test]
    fn an_inventory_that_is_out_of_date_is_not_used() {
        let (kept, job) = (inventory(&STRAIGHT), job(&STRAIGHT, false, &[1]));
        let view = view_for(&job, Some(&kept));
        assert_eq!(choose(&job, &view, &scan(&inventory(&SHUFFLED), &view, None), Some(&kept)), None);
    }

    #[test]
    fn a_gpu_that_has_vanished_is_lost_if_it_was_seen_before() {
        let (kept, job) = (inventory(&STRAIGHT), job(&STRAIGHT, true, &[3]));
        let view = view_for(&job, None);
        for (kept, cause) in [(Some(&kept), Cause::GpuLost), (None, Cause::Uncertain)] {
            let scan = with_vanished(scan(&inventory(&[0, 1, 2]), &view, None), &view, &job, kept);
            assert_eq!(choose(&job, &view, &scan, kept).unwrap().unwrap_err().cause, cause);
        }
    }
}
