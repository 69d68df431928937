//! What a job that gets its mode is warned of. These are pure functions.

use gpu_mode_core::policy::Source;
use gpu_mode_core::util::join;
use gpu_mode_job::mode::{ComputeMode, JobMode};

use super::plan::SetRequest;
use crate::nvml::Reading;

/// Whether a missing peer path would be news to the job.
pub fn needs_peers(wanted: &SetRequest) -> bool {
    wanted.grant.mode == JobMode::P2p
        && wanted.grant.source != Source::Baseline
        && wanted.part.is_none()
}

/// Warns of processes that will keep the job off a GPU made exclusive. Setting a mode evicts
/// nobody.
pub fn strangers(wanted: &SetRequest, readings: &[Reading]) -> Option<String> {
    if wanted.grant.mode.compute_mode() != ComputeMode::ExclusiveProcess || wanted.part.is_some() {
        return None;
    }
    // Before a step, the user's own processes are likely the job's.
    let own = (wanted.grant.source == Source::Step).then_some(wanted.owner.uid());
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
            "a process from outside this job is on {gpus}, so in exclusive mode your program may \
             find it busy; ask your admin to end that process"
        ));
    }
    let blind = readings.iter().any(|reading| reading.processes.is_none())
        && wanted.grant.source.is_named();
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
        "GPUs {}{more} have no peer path, which no compute mode can create; for peer transfers \
         ask for GPUs on one socket (--gres-flags=enforce-binding) or with NVLink",
        pairs.first()?
    ))
}
