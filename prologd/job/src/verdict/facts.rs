//! What Slurm says of a job when its prolog starts. None of it changes during a run.

use std::time::{SystemTime, UNIX_EPOCH};

use super::{Gpus, Known, State, Status, Verdict};
use crate::mode::{BadMode, JobMode};
use crate::text::printable;

/// The variables of Slurm's prolog environment that matter. All but `SPANK_GPU_MODE` come from the
/// controller.
pub const PROLOG_VARIABLES: [&str; 18] = [
    "CUDA_VISIBLE_DEVICES",
    "SLURMD_NODENAME",
    "SLURM_CLUSTER_NAME",
    "SLURM_CONF",
    "SLURM_HET_JOB_ID",
    "SLURM_JOB_ACCOUNT",
    "SLURM_JOB_GID",
    "SLURM_JOB_GPUS",
    "SLURM_JOB_ID",
    "SLURM_JOB_NODELIST",
    "SLURM_JOB_NUM_NODES",
    "SLURM_JOB_PARTITION",
    "SLURM_JOB_QOS",
    "SLURM_JOB_RESTART_COUNT",
    "SLURM_JOB_START_TIME",
    "SLURM_JOB_UID",
    "SLURM_JOB_USER",
    "SPANK_GPU_MODE",
];

/// Reads one variable of a prolog's environment.
type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Facts {
    pub job_id: u32,
    /// Tells this run from others with the same job id, as after a requeue.
    pub run: u64,
    /// Equal for every prolog hook of one run.
    pub launch: String,
    /// The process id of the SPANK prolog, where `launch` has no start time. On Slurm 22.05 nothing
    /// else tells two jobs apart that have one id, as after `slurmctld -c`.
    pub spank_prolog: Option<u32>,
    /// How often the job has been requeued, if a prolog was told.
    pub restarts: Option<u32>,
    pub uid: u32,
    pub gid: u32,
    pub user: String,
    pub account: String,
    pub partition: String,
    pub cluster: String,
    pub node: String,
    pub slurm_conf: String,
    /// The leader, if this is a component of a heterogeneous job.
    pub het_leader: Option<u32>,
}

/// A value for [`Facts::run`] that no earlier run on this node had.
pub fn new_run() -> u64 {
    let now = SystemTime::now().duration_since(UNIX_EPOCH);
    now.map_or(0, |time| time.as_nanos() as u64)
}

/// The job's `--gpu-mode`. The user can forge it, so it may be junk.
pub fn requested_mode(get: Environment<'_>) -> Result<Option<JobMode>, BadMode> {
    get("SPANK_GPU_MODE").map(|value| value.parse()).transpose()
}

impl Facts {
    /// Whether a hook that has just learned these facts belongs to the run that `stored` are of.
    pub fn continues(&self, stored: &Facts) -> bool {
        let is_same_prolog =
            self.spank_prolog.is_none() || self.spank_prolog == stored.spank_prolog;
        self.launch == stored.launch && is_same_prolog
    }
}

impl Verdict {
    /// A new run, from Slurm's prolog environment. `None` if that is not what `get` reads.
    pub fn from_prolog(get: Environment<'_>) -> Option<Verdict> {
        let text = |name| printable(&get(name).unwrap_or_default());
        let number = |name| get(name)?.parse::<u32>().ok();
        let requested = requested_mode(get);
        let named = requested.clone().unwrap_or(None);
        let launch = [
            "SLURM_JOB_UID",
            "SLURM_JOB_RESTART_COUNT",
            "SLURM_JOB_START_TIME",
            "SLURM_JOB_GPUS",
        ]
        .map(text);
        // A job submitted to several partitions may list them all, with the one that it runs in
        // first.
        let partitions = text("SLURM_JOB_PARTITION");
        let facts = Facts {
            job_id: number("SLURM_JOB_ID").filter(|id| *id != 0)?,
            run: new_run(),
            launch: format!("{}/{}", launch.join("/"), named.map_or("", JobMode::name)),
            spank_prolog: None,
            restarts: number("SLURM_JOB_RESTART_COUNT"),
            uid: number("SLURM_JOB_UID")?,
            gid: number("SLURM_JOB_GID").unwrap_or(u32::MAX),
            user: text("SLURM_JOB_USER"),
            account: text("SLURM_JOB_ACCOUNT"),
            partition: partitions.split(',').next().unwrap_or_default().to_owned(),
            cluster: text("SLURM_CLUSTER_NAME"),
            node: text("SLURMD_NODENAME"),
            slurm_conf: text("SLURM_CONF"),
            het_leader: number("SLURM_HET_JOB_ID"),
        };
        let gpus = Gpus {
            positions: text("SLURM_JOB_GPUS"),
            cuda_devices: text("CUDA_VISIBLE_DEVICES"),
            ..Gpus::default()
        };
        let has_nothing_to_settle = requested == Ok(None) && gpus.positions.is_empty();
        let state = if has_nothing_to_settle {
            State::Running
        } else {
            State::Pending
        };
        let status = Status {
            state,
            named,
            ..Status::default()
        };
        Some(Verdict {
            facts,
            gpus,
            status,
        })
    }

    /// As [`Verdict::from_prolog`], for the SPANK prolog, which is one process for each run.
    pub fn from_spank_prolog(get: Environment<'_>, process_id: u32) -> Option<Verdict> {
        let mut verdict = Verdict::from_prolog(get)?;
        let start_time = get("SLURM_JOB_START_TIME");
        if start_time.is_none() {
            verdict.facts.spank_prolog = Some(process_id);
        }
        Some(verdict)
    }

    /// For a job whose prolog did not run, or whose verdict was lost.
    pub fn without_prolog(facts: Facts, named: Option<JobMode>) -> Verdict {
        Verdict {
            facts,
            gpus: Gpus {
                known: Known::NotAtAll,
                ..Gpus::default()
            },
            status: Status {
                named,
                ..Status::default()
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spank_prolog(extra: &[(&str, &str)], process_id: u32) -> Facts {
        let usual = [
            ("SLURM_JOB_ID", "7"),
            ("SLURM_JOB_UID", "1000"),
            ("SLURM_JOB_GPUS", "0,1"),
        ];
        let get = |name: &str| {
            assert!(
                PROLOG_VARIABLES.contains(&name),
                "the helper would lack {name}"
            );
            let found = extra.iter().chain(&usual).find(|(key, _)| *key == name);
            found.map(|(_, value)| (*value).to_owned())
        };
        Verdict::from_spank_prolog(&get, process_id).unwrap().facts
    }

    #[test]
    fn a_requeue_is_another_run() {
        let first = spank_prolog(&[], 1);
        assert!(spank_prolog(&[], 1).continues(&first));
        assert!(!spank_prolog(&[("SLURM_JOB_RESTART_COUNT", "1")], 1).continues(&first));
    }

    #[test]
    fn without_a_start_time_each_spank_prolog_is_another_run() {
        let first = spank_prolog(&[], 1);
        assert!(!spank_prolog(&[], 2).continues(&first));
        let script = Facts {
            spank_prolog: None,
            ..first.clone()
        };
        assert!(script.continues(&first));

        let started = [("SLURM_JOB_START_TIME", "5")];
        assert!(spank_prolog(&started, 2).continues(&spank_prolog(&started, 1)));
    }
}
