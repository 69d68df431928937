//! The verdict: what the prolog learned of a job on this node, and whether its tasks may start.
//!
//! The file is `key=value` lines. Unknown keys are skipped, so a plugin and a helper of different versions agree.

use std::fmt::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::device_check::DeviceCheck;
use crate::mode::Mode;
use crate::text::printable;

const HEADER: &str = "gpu-mode verdict 1";

/// Whether the job's tasks may start.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Outcome {
    /// The prolog has not finished.
    #[default]
    Pending,
    Run,
    /// With the cause and what to do.
    Refused(String),
}

/// One run of one job on this node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    pub job_id: u32,
    /// Tells this run from others with the same job id, as after a requeue.
    pub run: u64,
    /// Equal for every prolog hook of one run.
    pub launch: String,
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
    /// Positions in slurmd's GRES list, with commas.
    pub positions: String,
    /// The positions are known to be exactly the job's GPUs, and whole ones.
    pub exact: bool,
    /// A step's launch may have started the prolog, and a step from outside the job does not know the job's mode.
    pub hearsay: bool,
    /// The prolog's `CUDA_VISIBLE_DEVICES`.
    pub cuda_devices: String,
    /// The mode that the job, or one of its steps, asked for.
    pub named: Option<Mode>,
    /// The mode that the job's GPUs were verified to be in.
    pub in_force: Option<Mode>,
    /// What each task checks before it starts. The first release wrote none.
    pub device_check: Option<DeviceCheck>,
    /// The daemon may hold GPUs for this job id, so the epilog must tell it.
    pub held: bool,
    pub outcome: Outcome,
    pub notices: Vec<String>,
    /// The last step that was refused its mode, and why. Its other tasks need not ask again.
    pub refused_step: Option<(u32, String)>,
}

/// The variables of Slurm's prolog environment that matter. All but `SPANK_GPU_MODE` come from the controller.
pub const PROLOG_VARIABLES: [&str; 15] = [
    "CUDA_VISIBLE_DEVICES",
    "SLURMD_NODENAME",
    "SLURM_CLUSTER_NAME",
    "SLURM_CONF",
    "SLURM_HET_JOB_ID",
    "SLURM_JOB_ACCOUNT",
    "SLURM_JOB_GID",
    "SLURM_JOB_GPUS",
    "SLURM_JOB_ID",
    "SLURM_JOB_PARTITION",
    "SLURM_JOB_RESTART_COUNT",
    "SLURM_JOB_START_TIME",
    "SLURM_JOB_UID",
    "SLURM_JOB_USER",
    "SPANK_GPU_MODE",
];

/// A variable of this process, which need not be UTF-8. An empty one counts as absent.
pub fn variable(name: &str) -> Option<String> {
    std::env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(|value| value.to_string_lossy().into_owned())
}

/// The notice for a job that runs without the mode that the site would have given it.
pub fn default_missed(cause: &str) -> String {
    format!("the site's default mode was not set: {cause}")
}

/// A value for [`Verdict::run`] that no earlier run on this node had.
pub fn new_run() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .map_or(0, |time| time.as_nanos() as u64)
}

impl Verdict {
    /// A new run, from Slurm's prolog environment. `None` if that is not what `get` reads.
    pub fn from_prolog(get: impl Fn(&str) -> Option<String>) -> Option<Verdict> {
        let text = |name| printable(&get(name).unwrap_or_default());
        let number = |name| get(name)?.parse::<u32>().ok();
        let request = get("SPANK_GPU_MODE").map(|value| value.parse::<Mode>());
        let named = request.clone().and_then(Result::ok);
        let launch = [
            "SLURM_JOB_UID",
            "SLURM_JOB_RESTART_COUNT",
            "SLURM_JOB_START_TIME",
            "SLURM_JOB_GPUS",
        ]
        .map(text);
        Some(Verdict {
            job_id: number("SLURM_JOB_ID").filter(|id| *id != 0)?,
            run: new_run(),
            launch: format!("{}/{}", launch.join("/"), named.map_or("", Mode::name)),
            uid: number("SLURM_JOB_UID")?,
            gid: number("SLURM_JOB_GID").unwrap_or(u32::MAX),
            user: text("SLURM_JOB_USER"),
            account: text("SLURM_JOB_ACCOUNT"),
            // A job submitted to several partitions may list them all, with the one that it runs in first.
            partition: text("SLURM_JOB_PARTITION")
                .split(',')
                .next()
                .unwrap_or_default()
                .to_owned(),
            cluster: text("SLURM_CLUSTER_NAME"),
            node: text("SLURMD_NODENAME"),
            slurm_conf: text("SLURM_CONF"),
            het_leader: number("SLURM_HET_JOB_ID"),
            positions: text("SLURM_JOB_GPUS"),
            cuda_devices: text("CUDA_VISIBLE_DEVICES"),
            named,
            outcome: match request {
                Some(Err(bad)) => Outcome::Refused(bad.to_string()),
                _ => Outcome::Pending,
            },
            ..Verdict::default()
        })
    }

    /// Records that no mode could be given. Only a job that asked for one is stopped by that.
    pub fn go_without(&mut self, cause: String) {
        self.in_force = None;
        self.device_check = None;
        match (&self.outcome, self.named) {
            // The first cause is the one that explains the others.
            (Outcome::Refused(_), _) => {}
            (_, Some(_)) => self.outcome = Outcome::Refused(cause),
            (_, None) => self.outcome = Outcome::Run,
        }
    }

    /// The file's content.
    pub fn render(&self) -> String {
        let mut file = format!("{HEADER}\n");
        let mut put = |key: &str, value: &dyn std::fmt::Display| {
            let _ = writeln!(file, "{key}={}", printable(&value.to_string()));
        };
        put("job_id", &self.job_id);
        put("run", &self.run);
        put("launch", &self.launch);
        put("uid", &self.uid);
        put("gid", &self.gid);
        put("user", &self.user);
        put("account", &self.account);
        put("partition", &self.partition);
        put("cluster", &self.cluster);
        put("node", &self.node);
        put("slurm_conf", &self.slurm_conf);
        put("positions", &self.positions);
        put("exact", &self.exact);
        put("cuda_devices", &self.cuda_devices);
        put("hearsay", &self.hearsay);
        put("held", &self.held);
        self.het_leader.iter().for_each(|id| put("het_leader", id));
        self.named.iter().for_each(|mode| put("named", mode));
        self.in_force.iter().for_each(|mode| put("in_force", mode));
        self.device_check
            .iter()
            .for_each(|check| put("device_check", check));
        self.notices.iter().for_each(|notice| put("notice", notice));
        self.refused_step
            .iter()
            .for_each(|(step, cause)| put("refused_step", &format_args!("{step} {cause}")));
        match &self.outcome {
            Outcome::Pending => put("outcome", &"pending"),
            Outcome::Run => put("outcome", &"run"),
            Outcome::Refused(cause) => put("outcome", &format_args!("refused {cause}")),
        }
        file
    }

    /// Reads what [`Verdict::render`] wrote. The outcome is written last, so a file cut short is `None`.
    pub fn parse(bytes: &[u8]) -> Option<Verdict> {
        let mut lines = std::str::from_utf8(bytes)
            .ok()?
            .strip_suffix('\n')?
            .split('\n');
        if lines.next()? != HEADER {
            return None;
        }
        let (mut verdict, mut outcome) = (Verdict::default(), None);
        for line in lines {
            let (key, value) = line.split_once('=')?;
            let text = printable(value);
            match key {
                "job_id" => verdict.job_id = value.parse().ok()?,
                "run" => verdict.run = value.parse().ok()?,
                "launch" => verdict.launch = text,
                "uid" => verdict.uid = value.parse().ok()?,
                "gid" => verdict.gid = value.parse().ok()?,
                "user" => verdict.user = text,
                "account" => verdict.account = text,
                "partition" => verdict.partition = text,
                "cluster" => verdict.cluster = text,
                "node" => verdict.node = text,
                "slurm_conf" => verdict.slurm_conf = text,
                "positions" => verdict.positions = text,
                "exact" => verdict.exact = value.parse().ok()?,
                "cuda_devices" => verdict.cuda_devices = text,
                "hearsay" => verdict.hearsay = value.parse().ok()?,
                "held" => verdict.held = value.parse().ok()?,
                "het_leader" => verdict.het_leader = Some(value.parse().ok()?),
                "named" => verdict.named = Some(value.parse().ok()?),
                "in_force" => verdict.in_force = Some(value.parse().ok()?),
                "device_check" => verdict.device_check = Some(DeviceCheck::parse(value)?),
                "notice" => verdict.notices.push(text),
                "refused_step" => {
                    let (step, cause) = text.split_once(' ')?;
                    verdict.refused_step = Some((step.parse().ok()?, cause.to_owned()));
                }
                "outcome" => {
                    outcome = Some(match value {
                        "pending" => Outcome::Pending,
                        "run" => Outcome::Run,
                        _ => Outcome::Refused(text.strip_prefix("refused ")?.to_owned()),
                    });
                }
                _ => {}
            }
        }
        Some(Verdict {
            outcome: outcome?,
            ..verdict
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prolog(extra: &[(&str, &str)]) -> Option<Verdict> {
        let base = [
            ("SLURM_JOB_ID", "7"),
            ("SLURM_JOB_UID", "1000"),
            ("SLURM_JOB_GPUS", "0,1"),
        ];
        Verdict::from_prolog(|name| {
            assert!(
                PROLOG_VARIABLES.contains(&name),
                "the plugin would not pass {name} to the helper"
            );
            extra
                .iter()
                .chain(&base)
                .find(|(key, _)| *key == name)
                .map(|(_, value)| (*value).to_owned())
        })
    }

    #[test]
    fn a_verdict_survives_the_file() {
        let mut verdict =
            prolog(&[("SPANK_GPU_MODE", "shared"), ("SLURM_HET_JOB_ID", "6")]).unwrap();
        verdict.notices = vec!["a=b".into(), "c".into()];
        verdict.refused_step = Some((3, "no, not here".into()));
        verdict.in_force = Some(Mode::P2p);
        verdict.device_check = DeviceCheck::parse("0,1//3");
        assert_eq!(Verdict::parse(verdict.render().as_bytes()), Some(verdict));
    }

    #[test]
    fn text_cannot_add_a_line() {
        let verdict = Verdict {
            account: "x\nin_force=p2p".into(),
            ..Verdict::default()
        };
        assert_eq!(
            Verdict::parse(verdict.render().as_bytes())
                .unwrap()
                .in_force,
            None
        );
    }

    #[test]
    fn a_file_cut_anywhere_is_no_verdict() {
        let file = Verdict {
            outcome: Outcome::Run,
            ..Verdict::default()
        }
        .render();
        assert!((0..file.len()).all(|end| Verdict::parse(&file.as_bytes()[..end]).is_none()));
    }

    #[test]
    fn keys_of_a_later_version_are_skipped() {
        let verdict = prolog(&[]).unwrap();
        assert_eq!(
            Verdict::parse(verdict.render().replace("\nuid", "\nnew=1\nuid").as_bytes()),
            Some(verdict)
        );
    }

    #[test]
    fn junk_for_a_mode_is_a_refusal() {
        assert!(matches!(
            prolog(&[("SPANK_GPU_MODE", "; reboot")]).unwrap().outcome,
            Outcome::Refused(_)
        ));
    }

    #[test]
    fn a_requeue_is_another_launch() {
        assert_eq!(prolog(&[]).unwrap().launch, prolog(&[]).unwrap().launch);
        assert_ne!(
            prolog(&[]).unwrap().launch,
            prolog(&[("SLURM_JOB_RESTART_COUNT", "1")]).unwrap().launch
        );
    }
}
