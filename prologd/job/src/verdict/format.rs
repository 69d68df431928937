//! The verdict's file: `key=value` lines. A job may have begun under an earlier release, so no key
//! changes its meaning. One that is not known is passed over.

use std::fmt::{Display, Write};

use super::{Facts, Gpus, Known, Refusal, State, Status, Stop, Verdict};
use crate::device_check::DeviceCheck;
use crate::text::printable;

const HEADER: &str = "gpu-mode verdict 1";

fn put(file: &mut String, key: &str, value: &dyn Display) {
    let _ = writeln!(file, "{key}={}", printable(&value.to_string()));
}

fn put_if_any(file: &mut String, key: &str, value: Option<impl Display>) {
    if let Some(value) = value {
        put(file, key, &value);
    }
}

fn render_stop(stop: &Stop) -> String {
    match stop {
        Stop::Fail => "fail".to_owned(),
        Stop::Requeue => "requeue".to_owned(),
        Stop::Drain(cause) => format!("drain {cause}"),
    }
}

/// Whatever else the file says, the job must not run.
fn parse_stop(text: &str) -> Stop {
    match text.strip_prefix("drain ") {
        Some(cause) => Stop::Drain(cause.to_owned()),
        None if text == "requeue" => Stop::Requeue,
        None => Stop::Fail,
    }
}

fn parse_state(text: &str, stop: Option<Stop>) -> Option<State> {
    Some(match text {
        "pending" => State::Pending,
        "run" => State::Running,
        _ => State::Refused(Refusal {
            text: text.strip_prefix("refused ")?.to_owned(),
            stop,
        }),
    })
}

impl Verdict {
    pub fn render(&self) -> String {
        let Verdict {
            facts,
            gpus,
            status,
        } = self;
        let mut text = format!("{HEADER}\n");
        let file = &mut text;
        put(file, "job_id", &facts.job_id);
        put(file, "run", &facts.run);
        put(file, "launch", &facts.launch);
        put(file, "uid", &facts.uid);
        put(file, "gid", &facts.gid);
        put(file, "user", &facts.user);
        put(file, "account", &facts.account);
        put(file, "partition", &facts.partition);
        put(file, "cluster", &facts.cluster);
        put(file, "node", &facts.node);
        put(file, "slurm_conf", &facts.slurm_conf);
        put(file, "positions", &gpus.positions);
        put(file, "exact", &(gpus.known == Known::Exactly));
        put(file, "cuda_devices", &gpus.cuda_devices);
        put(file, "hearsay", &gpus.without_alloc);
        put(file, "held", &status.daemon_may_hold);
        put_if_any(file, "stage", status.is_stage.then_some(true));
        put_if_any(file, "default", status.has_default.then_some(true));
        if gpus.known == Known::NotAtAll {
            put(file, "prolog", &"missed");
        }
        put_if_any(file, "spank_prolog", facts.spank_prolog);
        put_if_any(file, "restarts", facts.restarts);
        put_if_any(file, "het_leader", facts.het_leader);
        put_if_any(
            file,
            "request",
            Some(status.request).filter(|number| *number != 0),
        );
        put_if_any(file, "named", status.named);
        put_if_any(file, "in_force", status.in_force);
        if let Some(check) = &status.device_check {
            put(file, "device_check", check);
            put_if_any(file, "needs_cgroup", check.needs_cgroup.then_some(true));
        }
        for notice in &status.notices {
            put(file, "notice", notice);
        }
        put_if_any(file, "owed", status.stop().map(render_stop));
        match &status.state {
            State::Pending => put(file, "outcome", &"pending"),
            State::Running => put(file, "outcome", &"run"),
            State::Refused(refusal) => {
                put(file, "outcome", &format_args!("refused {}", refusal.text))
            }
        }
        text
    }

    /// Reads what [`Verdict::render`] wrote. The outcome is written last, so a file cut short is
    /// `None`.
    pub fn parse(bytes: &[u8]) -> Option<Verdict> {
        let text = std::str::from_utf8(bytes).ok()?.strip_suffix('\n')?;
        let lines = text.strip_prefix(HEADER)?.strip_prefix('\n')?;
        let (mut facts, mut gpus, mut status) =
            (Facts::default(), Gpus::default(), Status::default());
        let (mut outcome, mut stop) = (None, None);
        let mut needs_cgroup = false;
        for line in lines.split('\n') {
            let (key, value) = line.split_once('=')?;
            let text = printable(value);
            match key {
                "job_id" => facts.job_id = value.parse().ok()?,
                "run" => facts.run = value.parse().ok()?,
                "launch" => facts.launch = text,
                "spank_prolog" => facts.spank_prolog = Some(value.parse().ok()?),
                "restarts" => facts.restarts = Some(value.parse().ok()?),
                "uid" => facts.uid = value.parse().ok()?,
                "gid" => facts.gid = value.parse().ok()?,
                "user" => facts.user = text,
                "account" => facts.account = text,
                "partition" => facts.partition = text,
                "cluster" => facts.cluster = text,
                "node" => facts.node = text,
                "slurm_conf" => facts.slurm_conf = text,
                "het_leader" => facts.het_leader = Some(value.parse().ok()?),
                "positions" => gpus.positions = text,
                "cuda_devices" => gpus.cuda_devices = text,
                "exact" if value == "true" => gpus.known = Known::Exactly,
                "exact" => {}
                "prolog" => gpus.known = Known::NotAtAll,
                "hearsay" => gpus.without_alloc = value.parse().ok()?,
                "held" => status.daemon_may_hold = value.parse().ok()?,
                "request" => status.request = value.parse().ok()?,
                "named" => status.named = Some(value.parse().ok()?),
                "stage" => status.is_stage = value.parse().ok()?,
                "default" => status.has_default = value.parse().ok()?,
                "in_force" => status.in_force = Some(value.parse().ok()?),
                "device_check" => status.device_check = Some(DeviceCheck::parse(value)?),
                "needs_cgroup" => needs_cgroup = value.parse().ok()?,
                "notice" => status.notices.push(text),
                "owed" => stop = Some(parse_stop(value)),
                "outcome" => outcome = Some(text),
                _ => {}
            }
        }
        if let Some(check) = &mut status.device_check {
            check.needs_cgroup = needs_cgroup;
        }
        status.state = parse_state(&outcome?, stop)?;
        Some(Verdict {
            facts,
            gpus,
            status,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mode::JobMode;
    use crate::verdict::Granted;

    fn running() -> Verdict {
        let facts = Facts {
            het_leader: Some(6),
            spank_prolog: Some(99),
            restarts: Some(2),
            ..Facts::default()
        };
        let mut verdict = Verdict::without_prolog(facts, Some(JobMode::P2p));
        let answer = Granted {
            named: None,
            is_stage: true,
            in_force: Some(JobMode::P2p),
            device_check: DeviceCheck::parse("0,1//3"),
            notices: vec!["a=b".into(), "c".into()],
        };
        verdict.grant(0, &answer).unwrap();
        verdict
    }

    #[test]
    fn a_verdict_survives_the_file() {
        let mut verdicts = vec![running()];
        for stop in [Stop::Fail, Stop::Requeue, Stop::Drain("gpu_lost".into())] {
            let mut refused = running();
            refused.refuse_job("why", stop);
            verdicts.push(refused);
        }
        for verdict in verdicts {
            assert_eq!(Verdict::parse(verdict.render().as_bytes()), Some(verdict));
        }
    }

    #[test]
    fn text_cannot_add_a_line() {
        let facts = Facts {
            account: "x\nin_force=p2p".into(),
            ..Facts::default()
        };
        let file = Verdict::without_prolog(facts, None).render();
        assert_eq!(
            Verdict::parse(file.as_bytes()).unwrap().status.in_force,
            None
        );
    }

    #[test]
    fn a_file_cut_anywhere_is_no_verdict() {
        let file = running().render();
        assert!((0..file.len()).all(|end| Verdict::parse(&file.as_bytes()[..end]).is_none()));
    }
}
