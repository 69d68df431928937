//! What a release stored must open whole in every later one. The files in `first_release` were
//! written by commit f83dddf on a test cluster, and never change.

#![allow(clippy::unwrap_used)]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use gpu_mode_core::audit::Record;
use gpu_mode_core::config::Config;
use gpu_mode_core::gpu::Inventory;
use gpu_mode_core::ledger::{Ledger, Phase};
use gpu_mode_core::policy::{Count, Fact, Rule};
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::verdict::{Facts, Gpus, Known, RefusedStep, State, Status, Verdict};
use gpu_mode_slurm::node::Node;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/stored_formats/first_release")
        .join(name)
}

fn sample(name: &str) -> String {
    std::fs::read_to_string(path(name)).unwrap()
}

/// Whether `new` has every value of `old` in the same place. Objects may have gained keys.
fn keeps(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => old
            .iter()
            .all(|(key, value)| new.get(key).is_some_and(|now| keeps(value, now))),
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| keeps(old, new))
        }
        _ => old == new,
    }
}

#[track_caller]
fn assert_whole(stored: &str, written_again: &[u8]) {
    let old: Value = serde_json::from_str(stored).unwrap();
    let new: Value = serde_json::from_slice(written_again).unwrap();
    assert!(keeps(&old, &new), "stored: {old}\nread as: {new}");
}

#[track_caller]
fn open_whole<T: Serialize + DeserializeOwned>(stored: &str) -> T {
    let opened: T = serde_json::from_str(stored).unwrap();
    assert_whole(stored, &serde_json::to_vec(&opened).unwrap());
    opened
}

#[test]
fn a_lost_or_changed_value_is_noticed() {
    let old = serde_json::json!({"a": [{"b": 1}], "c": null});
    assert!(keeps(
        &old,
        &serde_json::json!({"a": [{"b": 1, "new": 2}], "c": null})
    ));
    assert!(!keeps(
        &old,
        &serde_json::json!({"a": [{"b": 2}], "c": null})
    ));
    assert!(!keeps(&old, &serde_json::json!({"a": [{"b": 1}]})));
}

#[test]
fn each_field_of_a_verdict_keeps_its_meaning() {
    let verdict = Verdict::parse(sample("verdict-running").as_bytes()).unwrap();
    let facts = Facts {
        job_id: 1,
        run: 1798193319930274299,
        launch: "1000/0/1798193319/0,1/p2p".into(),
        spank_prolog: None,
        restarts: None,
        uid: 1000,
        gid: 1000,
        user: "alice".into(),
        account: "chem".into(),
        partition: "gpu".into(),
        cluster: "sim".into(),
        node: "n1".into(),
        slurm_conf: "/etc/slurm/slurm.conf".into(),
        het_leader: Some(1),
    };
    let gpus = Gpus {
        positions: "0,1".into(),
        cuda_devices: "0,1".into(),
        known: Known::Exactly,
        without_alloc: false,
    };
    let notice = "GPUs 0 and 1 have no peer path, which no compute mode can create; for peer \
                  transfers ask for GPUs on one socket (--gres-flags=enforce-binding) or with \
                  NVLink";
    let conflict = "this job's GPUs are in p2p mode until it ends, so a step cannot have \
                    exclusive; drop --gpu-mode from the step, or run it as another job";
    let status = Status {
        has_default: false,
        state: State::Running,
        named: Some(JobMode::P2p),
        is_stage: false,
        in_force: Some(JobMode::P2p),
        device_check: None,
        request: 0,
        daemon_may_hold: true,
        notices: vec![notice.into()],
        refused_steps: vec![RefusedStep {
            step_id: 0,
            text: conflict.into(),
        }],
    };
    assert_eq!(
        (verdict.facts(), verdict.gpus(), verdict.status()),
        (&facts, &gpus, &status)
    );
}

#[test]
fn every_kind_of_verdict_is_written_back_as_it_was() {
    for kind in [
        "running",
        "pending",
        "refused",
        "without-alloc",
        "without-gpus",
    ] {
        let stored = sample(&format!("verdict-{kind}"));
        assert_eq!(Verdict::parse(stored.as_bytes()).unwrap().render(), stored);
    }
}

#[test]
fn ledgers_open_whole() {
    let mut phases = Vec::new();
    for name in ["ledger.json", "ledger-stuck.json"] {
        let stored = sample(name);
        let ledger = Ledger::parse(stored.as_bytes()).unwrap();
        assert_whole(&stored, &serde_json::to_vec(&ledger).unwrap());
        phases.extend(ledger.holdings.iter().map(|holding| holding.phase()));
    }
    assert_eq!(
        phases,
        [
            Phase::Held,
            Phase::Held,
            Phase::Applying { previous: None },
            Phase::Stuck
        ]
    );
}

#[test]
fn a_ledger_that_gives_a_gpu_two_owners_does_not_open() {
    let damaged = sample("ledger.json").replace("0001-000000000000", "0001-000000000002");
    assert!(
        Ledger::parse(damaged.as_bytes())
            .unwrap_err()
            .contains("two owners")
    );
}

#[test]
fn a_ledger_that_gives_an_owner_two_holdings_does_not_open() {
    let mut damaged = Ledger::parse(sample("ledger.json").as_bytes()).unwrap();
    damaged.holdings[1].owner = damaged.holdings[0].owner.clone();
    let fault = Ledger::parse(&serde_json::to_vec(&damaged).unwrap()).unwrap_err();
    assert!(fault.contains("two holdings"), "{fault}");
}

#[test]
fn the_captured_node_and_the_inventory_open_whole() {
    let node: Node = open_whole(&sample("node.json"));
    assert!(node.layout.confined && node.fail_job && node.prolog_at_allocation);
    let inventory: Inventory = open_whole(&sample("gpus.json"));
    assert_eq!(
        inventory
            .known()
            .map(|gpu| gpu.id.minor.0)
            .collect::<Vec<_>>(),
        [2, 3, 0, 1]
    );
}

#[test]
fn the_audit_log_opens_whole() {
    let stored = sample("audit.jsonl");
    for line in stored.lines() {
        open_whole::<Record>(line);
    }
    let audit = |option: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-mode"));
        command
            .args(["audit", option])
            .arg(path("audit.jsonl"))
            .output()
            .unwrap()
    };
    assert_eq!(String::from_utf8(audit("--json").stdout).unwrap(), stored);
    assert!(audit("--check").status.success());
}

#[test]
fn each_key_of_the_configuration_keeps_its_meaning() {
    let config = Config::parse(sample("prologd.toml").as_bytes()).unwrap();
    let names = |names: &[&str]| names.iter().map(|name| (*name).to_owned()).collect();
    let rule = Rule {
        message: None,
        names: [
            (Fact::Partition, names(&["gpu"])),
            (Fact::Account, names(&["chem"])),
            (Fact::User, names(&["alice", "1001"])),
            (Fact::Group, names(&["alice"])),
        ]
        .into(),
        gpus: Count { min: 1, max: 2 },
        job_gpus: Count::default(),
        default: Some(JobMode::P2p),
        allow: vec![JobMode::P2p, JobMode::Exclusive],
    };
    assert_eq!(
        (config.policy.baseline, config.policy.rules),
        (None, vec![rule])
    );
    assert_eq!(config.nvml_timeout, Duration::from_secs(30));
    assert_eq!(config.audit_path, "/var/log/gpu-mode/audit.jsonl");
    assert_eq!(config.metrics_path.as_deref(), Some("/var/log/%n.prom"));
    assert_eq!(config.slurm_prefix, Some("/usr".into()));
}
