//! Is the daemon up, and are its configuration, ledger and log in order?

use std::path::Path;
use std::time::Duration;

use gpu_mode_core::client::{self, Control};
use gpu_mode_core::config::{self, CONFIG_PATH, Config};
use gpu_mode_core::ledger::{Holding, Ledger};
use gpu_mode_core::protocol::NodeStatus;
use gpu_mode_hooks::RealSystem;
use gpu_mode_job::jobs::Jobs;
use gpu_mode_job::{RUN_DIR, files, wait};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use nix::sys::statvfs::FsFlags;

use super::Diagnosis;
use super::site::unit_state;
use crate::jobs_here;

/// How long an epilog may take to reach the daemon, and how often that is looked for.
const EPILOG_LIMIT: Duration = Duration::from_secs(5);
const EPILOG_PAUSE: Duration = Duration::from_millis(50);
/// For an error that names the command already.
const AS_SAID: &str = "run that command";

pub fn check_config(report: &mut Diagnosis) -> Config {
    let config = Config::load();
    match &config {
        Ok(_) => report.ok("config", "valid"),
        Err(error) => error.to_string().lines().for_each(|line| {
            report.error(
                "config",
                line,
                "correct that, then run `gpu-mode check-config && systemctl reload prologd`",
            );
        }),
    }
    config.unwrap_or_default()
}

pub fn check_running(config: &Config, report: &mut Diagnosis) -> Option<NodeStatus> {
    let start = "systemctl enable --now prologd; if that fails, see `journalctl -u prologd`";
    // While systemd holds the sockets, a connection would start the daemon, which may then restore
    // GPUs.
    match (
        unit_state("prologd.socket").as_deref(),
        unit_state("prologd.service").as_deref(),
    ) {
        (Some("active"), Some("inactive")) => {
            report.warning(
                "daemon",
                "prologd is stopped until the next request, so the GPUs were not checked",
                start,
            );
            return None;
        }
        (Some("active"), Some(state @ ("failed" | "activating" | "deactivating"))) => {
            report.error(
                "daemon",
                format!("prologd does not answer: its unit is {state}"),
                start,
            );
            return None;
        }
        _ => {}
    }
    let answers =
        Control::open().and_then(|mut daemon| Ok((daemon.greeting()?, client::status()?)));
    if answers == Err(client::other_version()) {
        report.error("daemon", client::other_version(), AS_SAID);
        return None;
    }
    let (greeting, status) = answers
        .map_err(|problem| report.error("daemon", problem, start))
        .ok()?;
    let is_edited = config
        .sha256
        .as_ref()
        .zip(greeting.config_sha256)
        .is_some_and(|(on_disk, loaded)| *on_disk != loaded);
    if let Some(error) = greeting.reload_error {
        report.warning(
            "daemon",
            format!("still has its old configuration: {error}"),
            "systemctl reload prologd",
        );
    } else if is_edited {
        report.warning(
            "daemon",
            format!("has not loaded the edits to {CONFIG_PATH}"),
            "systemctl reload prologd",
        );
    } else {
        report.ok("daemon", format!("prologd {} answers", status.version));
    }
    Some(status)
}

pub fn check_audit_log(path: &Path, report: &mut Diagnosis) {
    let disk = path.ancestors().find_map(|nearest| statfs(nearest).ok());
    if let Err(error) = config::check_ownership(path) {
        report.error("audit-log", error, AS_SAID);
    } else if disk.is_some_and(|disk| {
        disk.flags().contains(FsFlags::ST_RDONLY) || disk.blocks_free() == 0 && disk.blocks() > 0
    }) {
        let message = format!(
            "{} is on a full or read-only disk; records reach only the system log",
            path.display()
        );
        report.error(
            "audit-log",
            message,
            "make room there, or change audit_path in /etc/gpu-mode/prologd.toml",
        );
    } else if disk.is_some_and(|disk| disk.filesystem_type() == TMPFS_MAGIC) {
        let fix =
            "set audit_path = \"/shared/gpu-mode/%n.jsonl\", or forward this node's system log";
        report.warning(
            "audit-log",
            format!("{} is in memory, and is lost at a reboot", path.display()),
            fix,
        );
    } else {
        report.ok("audit-log", path.display());
    }
}

fn name_of(holding: &Holding) -> String {
    match holding.owner.id().job_id() {
        Some(job_id) => format!("job {job_id}"),
        None => "an admin's command".to_owned(),
    }
}

fn report_stuck(holding: &Holding, report: &mut Diagnosis) {
    let job_id = holding.owner.id().job_id();
    let search = job_id.map_or("--failed".to_owned(), |id| format!("--job {id}"));
    report.error(
        "ledger",
        format!("the GPUs of {} could not be restored", name_of(holding)),
        format!("see `gpu-mode audit {search}`, reset the GPU, then run `gpu-mode reconcile`"),
    );
}

/// The holdings of jobs that are over, and that nobody is restoring. A job that has only just ended
/// looks the same until its epilog reaches the daemon, so each is given time to go.
fn left_behind(holdings: &[Holding]) -> Vec<&Holding> {
    let mut left: Vec<&Holding> = holdings.iter().filter(|it| it.is_held()).collect();
    let jobs = Jobs::default();
    let in_doubt = left.iter().filter(|holding| !holding.is_over(&jobs));
    let in_doubt = in_doubt.filter_map(|holding| holding.owner.id().job_id());
    let running = jobs_here::still_here(&RealSystem::default(), &in_doubt.collect()).ok();
    left.retain(|holding| {
        let job = holding.owner.job().zip(running.as_ref());
        let is_gone = job.is_some_and(|(job, running)| !running.contains(&job.id.job_id));
        is_gone || holding.is_over(&jobs)
    });
    wait::until(EPILOG_LIMIT, EPILOG_PAUSE, || {
        let now = Ledger::load(Path::new(RUN_DIR)).unwrap_or_default();
        left.retain(|holding| now.holdings.contains(holding));
        left.is_empty()
    });
    left
}

pub fn check_ledger(report: &mut Diagnosis) {
    let before = report.findings.len();
    let run_dir = Path::new(RUN_DIR);
    for folder in [run_dir.to_owned(), run_dir.join("jobs")] {
        if let Ok(Err(error)) = folder
            .metadata()
            .map(|metadata| files::check_trusted(&folder, &metadata))
        {
            report.error("ledger", error, AS_SAID);
        }
    }
    if let Err(problem) = Ledger::check_none_is_set_aside(run_dir) {
        let fix = problem.what_to_do.unwrap_or_default();
        report.error("ledger", problem.what_happened, fix);
    }
    let holdings = Ledger::load(run_dir)
        .map_err(|error| report.error("ledger", error, "systemctl restart prologd"));
    let holdings = holdings.unwrap_or_default().holdings;
    for holding in holdings.iter().filter(|holding| holding.is_stuck()) {
        report_stuck(holding, report);
    }
    for holding in left_behind(&holdings) {
        let message = format!("{} is over but still holds GPUs", name_of(holding));
        report.warning("ledger", message, "gpu-mode reconcile");
    }
    if report.findings.len() == before {
        report.ok(
            "ledger",
            format!("no leftovers; jobs with a mode: {}", holdings.len()),
        );
    }
}
