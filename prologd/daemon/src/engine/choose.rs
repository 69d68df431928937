//! Which GPUs NVML has to see for a job, and which of those that it found are the job's. These are
//! pure functions.
//!
//! With a device cgroup, a job has the GPUs of its device files, and no other matters. Without one,
//! it has what CUDA opens, and CUDA counts: so every GPU that comes before the job's matters too.
//! `earlier` is always the last inventory in which all GPUs answered.

use crate::nvml::{Scan, View};
use gpu_mode_core::allocation::{Allocation, Layout};
use gpu_mode_core::gpu::{Gpu, GpuId, Inventory, Minor};
use gpu_mode_core::problem::Problem;

/// A job's GPUs in device order, and the inventory in which they were found.
#[derive(Debug, PartialEq, Eq)]
pub struct Chosen {
    pub gpus: Vec<GpuId>,
    pub inventory: Inventory,
}

fn chosen_in(allocation: &Allocation, inventory: Inventory) -> Result<Chosen, Problem> {
    let gpus = allocation
        .resolve(&inventory)?
        .into_iter()
        .map(|gpu| gpu.id.clone())
        .collect();
    Ok(Chosen { gpus, inventory })
}

/// The GPUs of `earlier` that decide which ones the job has. `None` if `earlier` cannot tell.
fn deciding<'a>(allocation: &Allocation, earlier: &'a Inventory) -> Option<Vec<&'a Gpu>> {
    let own = allocation
        .resolve(earlier)
        .ok()
        .filter(|_| earlier.is_complete())?;
    if !allocation.uuids.is_empty() {
        return Some(own);
    }
    let last = own.iter().map(|gpu| gpu.index).max()?;
    Some(earlier.known().filter(|gpu| gpu.index <= last).collect())
}

pub fn view_for(allocation: &Allocation, earlier: Option<&Inventory>) -> View {
    if allocation.goes_by_file() {
        return View::only(allocation.minors());
    }
    let Some((earlier, deciding)) =
        earlier.and_then(|earlier| Some((earlier, deciding(allocation, earlier)?)))
    else {
        return View::All;
    };
    // A GPU that is new stays in sight, and so shows that `earlier` is out of date.
    let needless = earlier.known().filter(|gpu| !deciding.contains(gpu));
    View::Without(needless.map(|gpu| gpu.id.minor).collect())
}

/// The GPUs that a scan must show: Slurm has them, they were there before, and they are in sight.
pub fn expected(view: &View, layout: &Layout, earlier: Option<&Inventory>) -> Vec<Minor> {
    let known = earlier
        .into_iter()
        .flat_map(Inventory::known)
        .map(|gpu| gpu.id.minor);
    known
        .filter(|minor| view.shows(*minor) && layout.has(*minor))
        .collect()
}

/// Fails if one of these GPUs is lost or hangs.
fn check_faults(minors: &[Minor], scan: &Scan) -> Result<(), Problem> {
    let fault = minors
        .iter()
        .find_map(|minor| Some(scan.fault_of(*minor)?.about_minor(*minor)));
    fault.map_or(Ok(()), Err)
}

fn choose_by_file(allocation: &Allocation, scan: &Scan) -> Result<Chosen, Problem> {
    check_faults(&allocation.minors(), scan)?;
    chosen_in(
        allocation,
        Inventory(scan.gpus().cloned().map(Some).collect()),
    )
}

/// Whether a scan of the GPUs that decide shows them as `earlier` has them.
fn confirms(allocation: &Allocation, scan: &Scan, earlier: &Inventory) -> bool {
    let Some(deciding) = deciding(allocation, earlier) else {
        return false;
    };
    let are_there = deciding
        .iter()
        .all(|gpu| scan.gpus().any(|seen| seen.id == gpu.id));
    let are_first = deciding
        .iter()
        .zip(scan.gpus())
        .all(|(gpu, seen)| *gpu == seen);
    scan.fits(earlier) && are_there && (are_first || !allocation.uuids.is_empty())
}

/// The job's GPUs, from a scan with [`view_for`]'s view or with all. `None` if all must be seen to
/// tell.
pub fn choose(
    allocation: &Allocation,
    view: &View,
    scan: &Scan,
    earlier: Option<&Inventory>,
) -> Result<Option<Chosen>, Problem> {
    if allocation.goes_by_file() {
        return choose_by_file(allocation, scan).map(Some);
    }
    // A GPU that does not answer may shift CUDA's numbers for all after it, so the job fails on any
    // that is in its view. A job that is given UUIDs does not depend on numbers.
    if allocation.uuids.is_empty() {
        let faulty = scan.unlisted.iter().map(|(minor, _)| *minor);
        check_faults(
            &Vec::from_iter(faulty.filter(|minor| view.shows(*minor))),
            scan,
        )?;
    }
    let inventory = match earlier {
        _ if *view == View::All => scan.inventory(),
        Some(earlier) if confirms(allocation, scan, earlier) => earlier.clone(),
        Some(_) | None => return Ok(None),
    };
    chosen_in(allocation, inventory).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nvml::DriverError;
    use gpu_mode_core::cause::Cause;
    use gpu_mode_core::examples::{inventory, job};
    use gpu_mode_core::gpu::NvmlIndex;

    const SHUFFLED: [u32; 4] = [2, 3, 0, 1];
    const STRAIGHT: [u32; 4] = [0, 1, 2, 3];

    /// What NVML finds of `node` in this view, if the GPU with the minor number of `fault` has that
    /// fault.
    fn scan(node: &Inventory, view: &View, fault: Option<(u32, DriverError)>) -> Scan {
        let mut scan = Scan::default();
        for gpu in node.known().filter(|gpu| view.shows(gpu.id.minor)) {
            match &fault {
                Some((minor, error)) if *minor == gpu.id.minor.0 => {
                    scan.unlisted.push((gpu.id.minor, error.clone()))
                }
                _ => scan.listed.push(Ok(Gpu {
                    index: NvmlIndex(scan.listed.len() as u32),
                    ..gpu.clone()
                })),
            }
        }
        scan
    }

    #[test]
    fn only_the_gpus_that_decide_are_seen() {
        let node = inventory(&SHUFFLED);
        let minors = |minors: &[u32]| minors.iter().copied().map(Minor).collect();
        assert_eq!(
            view_for(&job(&STRAIGHT, true, &[1]), None),
            View::Only(minors(&[1]))
        );
        assert_eq!(view_for(&job(&STRAIGHT, false, &[1]), None), View::All);
        assert_eq!(
            view_for(&job(&STRAIGHT, false, &[1]), Some(&node)),
            View::Without(minors(&[0, 1]))
        );
    }

    #[test]
    fn no_gpu_is_mistaken_for_one_that_does_not_answer() {
        let lost = |minor| Some((minor, DriverError::Lost("EIO".into())));
        let hung = |minor| Some((minor, DriverError::Hung));
        // The node's minors, whether it is confined and was seen whole before, the fault, the
        // position, the answer.
        for (minors, confined, seen_before, fault, position, expected) in [
            (SHUFFLED, true, false, lost(1), 1, Err(Cause::GpuLost)),
            (SHUFFLED, true, false, lost(1), 2, Ok(2)),
            (SHUFFLED, false, true, None, 1, Ok(3)),
            (SHUFFLED, false, true, lost(3), 0, Ok(2)),
            (SHUFFLED, false, true, lost(3), 1, Err(Cause::GpuLost)),
            (SHUFFLED, false, true, lost(3), 2, Err(Cause::GpuLost)),
            (SHUFFLED, false, true, hung(3), 0, Ok(2)),
            (SHUFFLED, false, true, hung(3), 2, Err(Cause::GpuHung)),
            (SHUFFLED, false, false, lost(3), 0, Err(Cause::GpuLost)),
            (STRAIGHT, false, false, hung(3), 2, Err(Cause::GpuHung)),
        ] {
            let (node, job) = (inventory(&minors), job(&STRAIGHT, confined, &[position]));
            let earlier = Some(&node).filter(|_| seen_before);
            // The second is a child that could not be kept from any GPU.
            for seen in [view_for(&job, earlier), View::All] {
                let chosen = choose(
                    &job,
                    &view_for(&job, earlier),
                    &scan(&node, &seen, fault.clone()),
                    earlier,
                );
                let answer = chosen
                    .map(|chosen| chosen.unwrap().gpus[0].minor.0)
                    .map_err(|problem| problem.cause);
                assert_eq!(
                    answer, expected,
                    "{minors:?} {confined} {seen_before} {fault:?} {position} {seen:?}"
                );
            }
        }
    }

    #[test]
    fn an_inventory_that_is_out_of_date_is_not_used() {
        let (earlier, job) = (inventory(&STRAIGHT), job(&STRAIGHT, false, &[1]));
        let view = view_for(&job, Some(&earlier));
        assert_eq!(
            choose(
                &job,
                &view,
                &scan(&inventory(&SHUFFLED), &view, None),
                Some(&earlier)
            ),
            Ok(None)
        );
    }

    #[test]
    fn a_gpu_that_has_vanished_is_lost_if_it_was_seen_before() {
        let (earlier, job) = (inventory(&STRAIGHT), job(&STRAIGHT, true, &[3]));
        let view = view_for(&job, None);
        for (earlier, cause) in [(Some(&earlier), Cause::GpuLost), (None, Cause::Uncertain)] {
            let mut scan = scan(&inventory(&[0, 1, 2]), &view, None);
            scan.add_vanished(expected(&view, &job.layout, earlier));
            assert_eq!(
                choose(&job, &view, &scan, earlier).unwrap_err().cause,
                cause
            );
        }
    }
}
