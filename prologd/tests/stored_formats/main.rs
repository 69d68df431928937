//! What a release stored must open whole in every later one. The files in `first_release` were
//! written by commit f83dddf on a test cluster, and those in `second_release` by commit a24c45f.
//! They never change.

#![allow(clippy::unwrap_used)]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use gpu_mode_core::audit::Record;
use gpu_mode_core::config::{Config, Sees};
use gpu_mode_core::gpu::Inventory;
use gpu_mode_core::ledger::{Ledger, Phase};
use gpu_mode_core::node::Node;
use gpu_mode_core::policy::{Count, Fact, Rule};
use gpu_mode_hooks::mps::DaemonFile;
use gpu_mode_job::mode::JobMode;
use gpu_mode_job::verdict::{Facts, Gpus, Known, State, Status, Stop, Verdict};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/stored_formats")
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
    let verdict = Verdict::parse(sample("first_release/verdict-running").as_bytes()).unwrap();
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
    };
    assert_eq!(
        (verdict.facts(), verdict.gpus(), verdict.status()),
        (&facts, &gpus, &status)
    );
}

#[test]
fn every_kind_of_verdict_is_written_back_as_it_was() {
    let first = [
        "running",
        "pending",
        "refused",
        "without-alloc",
        "without-gpus",
    ];
    let second = ["mps", "stage", "default", "revoked", "requeue", "drain"];
    let first = first.map(|kind| format!("first_release/verdict-{kind}"));
    let second = second.map(|kind| format!("second_release/verdict-{kind}"));
    for name in first.iter().chain(&second) {
        let stored = sample(name);
        // These lines only kept the other tasks of a step that was starting from asking again.
        let lasting = stored
            .split_inclusive('\n')
            .filter(|line| !line.starts_with("refused_step="));
        let written = Verdict::parse(stored.as_bytes()).unwrap().render();
        assert_eq!(written, lasting.collect::<String>(), "{name}");
    }
}

#[test]
fn the_keys_that_the_second_release_added_to_a_verdict_keep_their_meaning() {
    let status_of = |kind: &str| {
        let stored = sample(&format!("second_release/verdict-{kind}"));
        Verdict::parse(stored.as_bytes()).unwrap().status().clone()
    };
    let stage = status_of("stage");
    assert_eq!(
        (stage.named, stage.is_stage, stage.request),
        (Some(JobMode::P2p), true, 4)
    );
    let check = stage.device_check.unwrap();
    assert_eq!((check.set, check.others), (vec![1], vec![0, 2, 3]));
    assert_eq!(status_of("mps").in_force, Some(JobMode::Mps));
    assert!(status_of("default").is_due_mode());
    assert_eq!(status_of("revoked").refusal().unwrap().stop, None);
    assert_eq!(status_of("requeue").stop(), Some(&Stop::Requeue));
    assert_eq!(
        status_of("drain").stop(),
        Some(&Stop::Drain("read_back".into()))
    );
}

#[test]
fn the_file_of_a_running_mps_daemon_opens() {
    let file = DaemonFile::parse(&sample("second_release/mps-1.lock")).unwrap();
    let verdict = Verdict::parse(sample("second_release/verdict-mps").as_bytes()).unwrap();
    assert_eq!(file.run, verdict.facts().run);
    assert!(file.cgroups[0].ends_with("job_1/step_extern"));
}

#[test]
fn ledgers_open_whole() {
    let mut phases = Vec::new();
    for name in [
        "first_release/ledger.json",
        "first_release/ledger-stuck.json",
        "second_release/ledger.json",
    ] {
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
            Phase::Stuck,
            Phase::Held,
            Phase::Held,
            Phase::Held
        ]
    );
}

#[test]
fn a_ledger_that_gives_a_gpu_two_owners_does_not_open() {
    let damaged =
        sample("first_release/ledger.json").replace("0001-000000000000", "0001-000000000002");
    assert!(
        Ledger::parse(damaged.as_bytes())
            .unwrap_err()
            .contains("two owners")
    );
}

#[test]
fn a_ledger_that_gives_an_owner_two_holdings_does_not_open() {
    let mut damaged = Ledger::parse(sample("first_release/ledger.json").as_bytes()).unwrap();
    damaged.holdings[1].owner = damaged.holdings[0].owner.clone();
    let fault = Ledger::parse(&serde_json::to_vec(&damaged).unwrap()).unwrap_err();
    assert!(fault.contains("two holdings"), "{fault}");
}

#[test]
fn the_recorded_node_and_the_inventory_open_whole() {
    let node: Node = open_whole(&sample("first_release/node.json"));
    assert!(node.layout.confined && node.fail_job && node.prolog_at_allocation);
    // That release also recorded three of Slurm's settings, which `mps` no longer depends on.
    let mut later: Value = serde_json::from_str(&sample("second_release/node.json")).unwrap();
    let containment = later["containment"].as_object_mut().unwrap();
    containment.retain(|key, _| key == "plugin_has_mps");
    let later: Node = open_whole(&later.to_string());
    assert!(later.check_can_give_mps().is_ok());
    open_whole::<Inventory>(&sample("second_release/gpus.json"));
    let inventory: Inventory = open_whole(&sample("first_release/gpus.json"));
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
    for name in ["first_release/audit.jsonl", "second_release/audit.jsonl"] {
        let stored = sample(name);
        for line in stored.lines() {
            open_whole::<Record>(line);
        }
        let audit = |option: &str| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-mode"));
            command
                .args(["audit", option])
                .arg(path(name))
                .output()
                .unwrap()
        };
        assert_eq!(String::from_utf8(audit("--json").stdout).unwrap(), stored);
        assert!(audit("--check").status.success());
    }
}

#[test]
fn the_keys_that_the_second_release_added_to_the_configuration_keep_their_meaning() {
    let config = Config::parse(sample("second_release/prologd.toml").as_bytes()).unwrap();
    let [first, second] = &config.policy.rules[..] else {
        panic!("{config:?}");
    };
    assert_eq!(first.names[&Fact::AccountTree], ["chem"]);
    assert_eq!(first.names[&Fact::Qos], ["high"]);
    assert_eq!(first.job_gpus, Count { min: 2, max: 8 });
    assert!(second.allow.contains(&JobMode::Mps));
    assert_eq!(config.nvml_sees, Sees::All);
}

#[test]
fn each_key_of_the_configuration_keeps_its_meaning() {
    let config = Config::parse(sample("first_release/prologd.toml").as_bytes()).unwrap();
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
