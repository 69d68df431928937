//! Learns what the running slurmd knows of this node. That is recorded when slurmd starts, because
//! the files on disk may change afterwards while slurmd goes on with what it read.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use gpu_mode_core::allocation::uncertain;
use gpu_mode_core::devices;
use gpu_mode_core::node::{Containment, Node, Release};
use gpu_mode_core::problem::Problem;
use gpu_mode_job::RUN_DIR;
use gpu_mode_job::plugin_args::OnNodeFault;

use crate::controller::{Controller, queries};
use crate::program;
use crate::slurmd::conf::{Conf, Line};
use crate::slurmd::gres_list;
use crate::slurmd::options::Options;
use crate::slurmd::plugstack::{PluginLine, Stack};
use crate::slurmd::print_gres::{self, Printed, Setup};
use crate::slurmd::process::{Loaded, RunningSlurmd};

/// From this release on slurmd restarts to reload, which runs our hook again. Before, no hook
/// tells of a reload.
const RELOAD_RESTARTS: Release = Release(23, 11);
/// Start times in /proc are rounded to a tick.
const START_TIME_ERROR: Duration = Duration::from_millis(20);

fn stamp(path: &Path) -> Option<u64> {
    std::fs::metadata(path)
        .ok()
        .map(|metadata| metadata.ctime() as u64 * 1_000_000_000 + metadata.ctime_nsec() as u64)
}

pub fn files_changed(node: &Node) -> bool {
    node.stamps.iter().any(|(path, then)| stamp(path) != *then)
}

fn restart_slurmd(why: impl std::fmt::Display) -> Problem {
    uncertain(why).advise("an admin must restart slurmd")
}

fn edited() -> Problem {
    restart_slurmd("the node's GPU set-up was edited after slurmd started")
}

fn not_recorded() -> Problem {
    restart_slurmd("slurmd's GRES list was not recorded when it started")
}

/// Whether a `Gres=` such as `gpu:a100:no_consume:4,nic:1` has GPUs that are not consumed.
fn has_no_consume_gpus(gres: &str) -> bool {
    gres.to_ascii_lowercase()
        .split(',')
        .any(|item| item.starts_with("gpu:") && item.contains(":no_consume"))
}

/// A dynamic node has its `Gres=` on slurmd's command line.
fn is_no_consume(process: &RunningSlurmd, conf: &Conf, name: &str) -> io::Result<bool> {
    let options = Options::of(&process.slurmd);
    let own_line = Line::parse(options.get("conf").unwrap_or_default());
    let own_line = own_line.ok_or_else(|| io::Error::other("slurmd's --conf is not understood"))?;
    let gres = match own_line.get("Gres") {
        Some(gres) => Some(gres),
        None if conf.all("Gres").into_iter().any(has_no_consume_gpus) => conf.gres_of(name)?,
        None => None,
    };
    Ok(gres.is_some_and(has_no_consume_gpus))
}

/// `PrologTimeout` is from Slurm 25.05 on. The largest numbers stand for no limit.
fn prolog_timeout(conf: &Conf) -> Option<u64> {
    let seconds = conf
        .get("PrologTimeout")
        .or(conf.get("PrologEpilogTimeout"))?;
    seconds
        .parse()
        .ok()
        .filter(|seconds| *seconds < u64::from(u16::MAX - 1))
}

fn read_files(process: &RunningSlurmd, slurm_conf: &Path, name: Option<&str>) -> io::Result<Node> {
    let slurmd = &process.slurmd;
    let release = program::release_of(program::new(
        &slurmd.program,
        Some(slurm_conf),
        slurmd.library_path.as_deref(),
    ))?;
    let conf = Conf::read(slurm_conf, release)?;
    let cgroup = conf.beside("cgroup.conf")?;
    let mut files: Vec<PathBuf> = [conf.files.clone(), cgroup.files.clone()].concat();
    if conf.get("GresTypes").is_some() {
        files.extend(conf.beside("gres.conf")?.files);
    }
    let stamps = files
        .iter()
        .map(|path| (path.clone(), stamp(path)))
        .collect();

    let printed = if name.is_none() && Options::of(slurmd).has("F") {
        Printed::default()
    } else {
        print_gres::run(&Setup {
            process,
            release,
            slurm_conf,
            files: &files,
            name,
        })?
    };
    let has_task_cgroup = process.plugin("task_cgroup.so")? != Loaded::No;
    let confined = has_task_cgroup && cgroup.is_on("ConstrainDevices")?;
    let args = Stack::read(&conf)?.ours().map(PluginLine::args);
    Ok(Node {
        no_consume: !printed.gres.files.is_empty() && is_no_consume(process, &conf, &printed.name)?,
        name: printed.name,
        slurmd: slurmd.clone(),
        release,
        slurm_conf: slurm_conf.to_owned(),
        layout: gres_list::layout(&printed.gres, confined),
        gres: printed.gres,
        prolog_at_allocation: conf.prolog_at_allocation(),
        run_in_job: conf.lists("PrologFlags", &["RunInJob"]),
        disabled: args.as_ref().is_some_and(|args| args.disabled),
        fail_job: args.is_some_and(|args| args.on_node_fault == OnNodeFault::FailJob),
        stamps,
        in_doubt: false,
        other_gres: printed.other_gres,
        slurmd_id: Some(process.id),
        unprotected: printed.unprotected,
        files_name_task_cgroup: Some(conf.has_task_cgroup()),
        denied_to_slurmd: None,
        prolog_timeout_secs: prolog_timeout(&conf),
        containment: Some(Containment {
            has_plugin: process.plugin("gpu_mode.so")? != Loaded::No,
        }),
    })
}

/// Learns what this slurmd would know if it started now. Only a `slurmd -F` needs to be told its
/// `name`.
pub fn read(
    process: &RunningSlurmd,
    slurm_conf: &Path,
    name: Option<&str>,
) -> Result<Node, Problem> {
    read_files(process, slurm_conf, name).map_err(restart_slurmd)
}

/// For a child of slurmd, which has slurmd's own cgroup.
fn read_as_child(
    process: &RunningSlurmd,
    slurm_conf: &Path,
    name: Option<&str>,
) -> Result<Node, Problem> {
    // slurmd's -f may be a relative path.
    let slurm_conf = std::path::absolute(slurm_conf)?;
    Ok(Node {
        denied_to_slurmd: Some(devices::denied()),
        ..read(process, &slurm_conf, name)?
    })
}

/// Reads the node again for the same slurmd.
fn read_again(stored: &Node, name: Option<&str>) -> Result<Node, Problem> {
    let process = RunningSlurmd::find().ok_or_else(|| restart_slurmd("slurmd is not running"))?;
    let now = read(&process, &stored.slurm_conf, name)?;
    Ok(Node {
        denied_to_slurmd: stored.denied_to_slurmd.clone(),
        ..now
    })
}

/// Reads and stores the node while slurmd starts.
pub fn at_start(process: &RunningSlurmd, slurm_conf: &Path) -> Result<Node, Problem> {
    let node = read_as_child(process, slurm_conf, None)?;
    node.store(Path::new(RUN_DIR))?;
    Ok(node)
}

/// Reads in a prolog what was missed at slurmd's start, which is right only if no file has
/// changed since.
fn late(slurm_conf: &Path, name: Option<&str>) -> Result<Node, Problem> {
    let process = RunningSlurmd::ancestor().ok_or_else(not_recorded)?;
    let started = process.start_time().ok_or_else(not_recorded)?;
    let node = read_as_child(&process, slurm_conf, name)?;
    let is_newer =
        |changed: u64| UNIX_EPOCH + Duration::from_nanos(changed) > started + START_TIME_ERROR;
    if node
        .stamps
        .iter()
        .any(|(_, changed)| changed.is_some_and(is_newer))
    {
        return Err(not_recorded());
    }
    Ok(node)
}

/// Whether autodetection would find fewer GPUs here than slurmd did, as in a prolog under
/// `RunInJob`.
fn would_miss_gpus(stored: &Node) -> io::Result<bool> {
    let gres_conf = Conf::read(&stored.slurm_conf, stored.release)?.beside("gres.conf")?;
    let detects = gres_conf
        .all("AutoDetect")
        .iter()
        .any(|value| !value.eq_ignore_ascii_case("off"));
    Ok(detects && Some(devices::denied()) != stored.denied_to_slurmd)
}

/// Finishes the record of a `slurmd -F`, now that its name is known.
fn with_gres_of(stored: &Node, name: &str) -> Result<Node, Problem> {
    if files_changed(stored) {
        return Err(edited());
    }
    if would_miss_gpus(stored)? {
        return Err(
            uncertain("this node's GPUs cannot be listed from inside a job")
                .advise("an admin must run `gpu-mode reconcile`"),
        );
    }
    read_again(stored, Some(name))
}

/// Brings the record into line with the name that slurmd itself gave a prolog.
fn under_name(stored: &Node, name: &str) -> Result<Node, Problem> {
    match stored.known_name() {
        None => with_gres_of(stored, name),
        // Several slurmd share this host, and the record is another one's.
        Some(_) if Options::of(&stored.slurmd).has("N") => late(&stored.slurm_conf, Some(name)),
        // The first release guessed the name, and had the right list all the same.
        Some(_) => Ok(Node {
            name: name.to_owned(),
            ..stored.clone()
        }),
    }
}

/// Before 23.11, looks whether edited files still lead to the same GPUs.
fn after_reload(node: Node) -> Result<Node, Problem> {
    let may_have_reloaded =
        node.release < RELOAD_RESTARTS && !node.in_doubt && files_changed(&node);
    if !may_have_reloaded {
        return Ok(node);
    }
    let now = read_again(&node, node.known_name())?;
    Ok(if node.same_setup(&now) {
        now
    } else {
        Node {
            in_doubt: true,
            ..node
        }
    })
}

fn certain(node: Node) -> Result<Node, Problem> {
    if node.in_doubt {
        Err(edited())
    } else {
        Ok(node)
    }
}

/// Stores what was learned. If that fails, it is only learned again.
fn keep(run_dir: &Path, node: &Node, stored: Option<&Node>) {
    if stored != Some(node) {
        let _ = node.store(run_dir);
    }
}

/// The node as slurmd has it now, for a prolog. `name` is its `SLURMD_NODENAME`, and empty if it
/// has none.
pub fn for_prolog(run_dir: &Path, slurm_conf: &Path, name: &str) -> Result<Node, Problem> {
    let stored = Node::load(run_dir);
    let name = Some(name).filter(|name| !name.is_empty());
    let node = match (&stored, name) {
        (None, _) => late(slurm_conf, name)?,
        (Some(stored), Some(name)) if stored.name != name => under_name(stored, name)?,
        (Some(stored), _) => stored.clone(),
    };
    let node = after_reload(node)?;
    keep(run_dir, &node, stored.as_ref());
    certain(node)
}

/// The node for a step. A list that is stored is not read again there, since the job's cgroup hides
/// GPUs.
pub fn for_step(run_dir: &Path, name: &str) -> Result<Node, Problem> {
    let stored = Node::load(run_dir).ok_or_else(not_recorded)?;
    // A `slurmd -F` has restarted under this job.
    let node = if stored.known_name().is_none() {
        with_gres_of(&stored, name)?
    } else {
        stored.clone()
    };
    keep(run_dir, &node, Some(&stored));
    if Options::of(&node.slurmd).has("N") && node.name != name {
        return Err(uncertain("another slurmd shares this host")
            .advise("name the mode on the job, not on the step"));
    }
    certain(node)
}

/// The stored node with its name and GRES list. For a `slurmd -F` that has had no job, the
/// controller is asked.
pub fn completed(stored: &Node) -> Result<Node, Problem> {
    if stored.known_name().is_some() {
        return Ok(stored.clone());
    }
    let controller = Controller::beside(Some(&stored.slurmd), Some(&stored.slurm_conf))?;
    with_gres_of(stored, &queries::name_of_this_host(&controller)?)
}

/// The node as slurmd has it now, for an admin's command that may change things.
pub fn for_admin(run_dir: &Path, stored: &Node) -> Result<Node, Problem> {
    let node = after_reload(completed(stored)?)?;
    keep(run_dir, &node, Some(stored));
    certain(node)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_gpus_that_are_not_consumed_count() {
        for gres in [
            "gpu:no_consume:4",
            "nic:1,gpu:a100:NO_CONSUME:4",
            "gpu:no_consume",
        ] {
            assert!(has_no_consume_gpus(gres), "{gres}");
        }
        for gres in [
            "gpu:4",
            "gpu:4,gpu_mem:no_consume:80G",
            "bandwidth:no_consume:4G,gpu:a100:2",
        ] {
            assert!(!has_no_consume_gpus(gres), "{gres}");
        }
    }
}
