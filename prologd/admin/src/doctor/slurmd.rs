//! Has the running slurmd loaded the plugin, and is what was recorded of it still what its files
//! say?

use gpu_mode_core::node::{Node, Slurmd};
use gpu_mode_core::problem::Problem;
use gpu_mode_slurm::controller::{Controller, queries};
use gpu_mode_slurm::program;
use gpu_mode_slurm::slurmd::options::Options;
use gpu_mode_slurm::slurmd::plugstack::PLUGIN_FILE;
use gpu_mode_slurm::slurmd::process::{Loaded, RunningSlurmd};
use gpu_mode_slurm::slurmd::setup;

use super::Diagnosis;
use super::site::{Site, to_edit};

const CHECK: &str = "slurmd";

/// The node as it would be after a restart of slurmd.
fn on_disk(site: &Site, slurmd: &RunningSlurmd) -> Result<Node, Problem> {
    if !Options::of(&slurmd.slurmd).has("F") {
        return setup::read(slurmd, &site.slurm_conf, None);
    }
    let name = match site.node.as_ref().and_then(Node::known_name) {
        Some(name) => name.to_owned(),
        None => queries::name_of_this_host(&Controller::beside(
            Some(&slurmd.slurmd),
            Some(&site.slurm_conf),
        )?)?,
    };
    setup::read(slurmd, &site.slurm_conf, Some(&name))
}

fn was_edited(recorded: &Node, now: &Node) -> bool {
    match recorded.known_name() {
        Some(_) => recorded.in_doubt || !recorded.same_setup(now),
        None => setup::files_changed(recorded),
    }
}

fn check_consumable(site: &Site, node: &Node, report: &mut Diagnosis) {
    if node.no_consume {
        report.error(
            "gres",
            "this node's GPUs are no_consume, so no job's GPUs are certain, and jobs that are due a \
             mode are refused",
            format!(
                "take no_consume out of the node's Gres= in {}",
                to_edit(&site.slurm_conf)
            ),
        );
    }
}

/// Slurm starts its own programs for a SPANK prolog and epilog without slurmd's environment.
fn check_library_path(site: &Site, slurmd: &Slurmd, report: &mut Diagnosis) {
    let Some(path) = &slurmd.library_path else {
        return;
    };
    let release =
        |path| program::release_of(program::new(&slurmd.program, Some(&site.slurm_conf), path));
    let needs_it = release(None).is_err() && release(Some(path)).is_ok();
    if needs_it {
        report.error(
            CHECK,
            "slurmd needs its LD_LIBRARY_PATH, which Slurm does not pass on, so any SPANK prolog \
             drains this node",
            format!("list the folders of {path} in a file in /etc/ld.so.conf.d, and run ldconfig"),
        );
    }
}

/// Returns the node as slurmd has it or, if that was not recorded, as it would after a restart.
pub fn check(site: &Site, report: &mut Diagnosis) -> Option<Node> {
    let recorded = site.node.clone().filter(|node| node.known_name().is_some());
    let Some(slurmd) = &site.slurmd else {
        report.error(
            CHECK,
            "slurmd is not running",
            report.unless_plugin_is_unusable("systemctl start slurmd"),
        );
        return recorded;
    };
    check_library_path(site, &slurmd.slurmd, report);
    let restart = report.unless_plugin_is_unusable("systemctl restart slurmd");
    let now = on_disk(site, slurmd);
    match (slurmd.plugin(PLUGIN_FILE), &site.node, &now) {
        (Err(error), ..) => report.error(CHECK, error, "run `gpu-mode doctor` again"),
        (Ok(Loaded::No), ..) => report.error(
            CHECK,
            "slurmd has not loaded the plugin, so it skips the prolog",
            restart,
        ),
        (_, _, Err(problem)) => report.error(CHECK, problem, "correct that in Slurm's files"),
        (_, None, _) => report.error(
            CHECK,
            "slurmd's GRES list was not recorded when it started",
            restart,
        ),
        (_, Some(node), Ok(now)) if was_edited(node, now) => {
            report.error(
                CHECK,
                "the node's GPU set-up was edited after slurmd started",
                restart,
            );
        }
        (Ok(Loaded::Replaced), ..) => report.warning(
            CHECK,
            "the plugin was replaced after slurmd started",
            restart,
        ),
        (Ok(Loaded::Yes), ..) => report.ok(CHECK, "has loaded the plugin"),
    }
    let node = recorded.or(now.ok())?;
    check_consumable(site, &node, report);
    if let Some(unprotected) = &node.unprotected {
        report.unchecked(
            CHECK,
            unprotected,
            "let slurmd mount, which takes CAP_SYS_ADMIN",
        );
    }
    Some(node)
}
