//! `gpu-mode audit` and `gpu-mode check-config`, which need no cluster.

#![allow(clippy::unwrap_used)]

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use tempfile::TempDir;

/// The exit code, the output and the complaints.
fn run(dir: &Path, words: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-mode"));
    let output = command
        .args(words.split(' '))
        .current_dir(dir)
        .env("TZ", "EST5")
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code().unwrap(),
        text(output.stdout),
        text(output.stderr),
    )
}

/// Job N is on GPU N, on day N of the month at 02:00 UTC plus `second`.
fn record(job: u32, second: u32, node: &str, event: &str, result: &str) -> String {
    let (before, after) = if event == "restore" {
        ("default", "exclusive_process")
    } else {
        ("exclusive_process", "default")
    };
    let gpu = json!({"uuid": format!("GPU-{job}abc"), "minor": job, "pci": format!("00000000:8{job}:00.0"), "before": before, "after": after});
    let record = json!({"v": 1, "time": format!("2020-03-0{job}T02:00:0{second}.000Z"), "event": event, "result": result,
        "node": node, "job_id": job, "uid": 1000 + job, "user": format!("u{job}\x1b[2J"), "mode": "p2p", "source": "option",
        "later_field": true, "gpus": if result == "ok" { json!([gpu]) } else { json!([]) }});
    format!("{record}\n")
}

/// Two nodes' logs and a syslog file. Job 1's restore is in a later rotation, and job 3 has none.
fn site() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let write = |name: &str, bytes: &[u8]| {
        let path = dir.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    };
    let mut zipped = GzEncoder::new(Vec::new(), Compression::fast());
    zipped
        .write_all(record(1, 0, "n1", "apply", "ok").as_bytes())
        .unwrap();
    write("n1/audit.jsonl.2.gz", &zipped.finish().unwrap());
    let torn = &record(9, 0, "n1", "apply", "ok")[..40];
    write(
        "n1/audit.jsonl",
        format!(
            "{}{torn}\n{}",
            record(1, 1, "n1", "restore", "ok"),
            record(3, 0, "n1", "apply", "ok")
        )
        .as_bytes(),
    );
    write(
        "n2/audit.jsonl",
        record(2, 0, "n2", "apply", "ok")
            .replace('\n', "\r\n")
            .as_bytes(),
    );
    let syslog = [
        "Mar  2 02:00:00 n2 kernel: unrelated\n".to_owned(),
        format!(
            "Mar  2 02:00:00 n2 gpu-mode[7]: gpu-mode audit: {}",
            record(2, 0, "n2", "apply", "ok")
        ),
        format!(
            "<30>1 2020-03-02T02:00:01Z n2 gpu-mode 7 - - gpu-mode audit: {}",
            record(2, 1, "n2", "restore", "ok")
        ),
        format!(
            "Mar  3 02:00:01 n1 sshd[9]: no user gpu-mode[7]: gpu-mode audit: {}",
            record(3, 1, "n1", "restore", "ok")
        ),
        format!(
            "Mar  4 02:00:00 n2 gpu-mode[8]: gpu-mode audit: {}",
            record(4, 0, "n2", "refuse", "refused")
        ),
    ];
    write("messages", syslog.concat().as_bytes());
    dir
}

fn jobs(output: &str) -> Vec<u64> {
    output
        .lines()
        .map(|line| {
            serde_json::from_str::<Value>(line).unwrap()["job_id"]
                .as_u64()
                .unwrap()
        })
        .collect()
}

#[test]
fn all_kinds_of_file_merge_in_order_of_time_with_damage_reported() {
    let (code, output, complaints) = run(site().path(), "audit --json .");
    assert_eq!((code, jobs(&output)), (0, vec![1, 1, 2, 2, 3, 4]));
    assert!(output.lines().all(|line| line.contains("later_field")));
    assert_eq!(
        complaints,
        "gpu-mode: ./n1/audit.jsonl: line 2 is damaged, and was skipped\n"
    );
}

#[test]
fn each_filter_selects() {
    let dir = site();
    for (filter, expected) in [
        ("--job 2", vec![2, 2]),
        ("--user 1003", vec![3]),
        ("--user u4\x1b[2J", vec![4]),
        ("--node n2", vec![2, 2, 4]),
        ("--gpu 3", vec![3]),
        ("--gpu gpu-1a", vec![1, 1]),
        ("--gpu 82:00.0", vec![2, 2]),
        ("--failed", vec![4]),
        (
            "--since 2020-03-02T02:00:01Z --until 2020-03-03T02:00Z",
            vec![2, 3],
        ),
        // In the local zone, each job ran the evening before.
        ("--since 2020-03-01 --until 2020-03-01", vec![2, 2]),
        ("--since 2020-03-03T21:00", vec![4]),
        ("--since 7d", vec![]),
        ("--until 90m --job 4", vec![4]),
    ] {
        assert_eq!(
            jobs(&run(dir.path(), &format!("audit --json {filter} .")).1),
            expected,
            "{filter}"
        );
    }
    let (code, _, complaints) = run(dir.path(), "audit --since yesterday .");
    assert!(code == 2 && complaints.contains("2h"), "{complaints}");
}

#[test]
fn check_lists_the_change_with_no_restore_as_harmless_text() {
    let dir = site();
    let (code, output, _) = run(dir.path(), "audit --check .");
    assert_eq!((code, output.lines().count()), (1, 2));
    assert!(
        output.contains("2020-03-02 21:00:00  n1        3         u3\\u{1b}[2J")
            && output.ends_with("3: exclusive -> p2p\n")
    );
    assert_eq!(run(dir.path(), "audit --check n2 messages").0, 0);
}

#[test]
fn a_file_that_cannot_be_read_is_an_error_and_the_rest_is_searched() {
    let dir = site();
    std::fs::write(
        dir.path().join("cut.gz"),
        &std::fs::read(dir.path().join("n1/audit.jsonl.2.gz")).unwrap()[..30],
    )
    .unwrap();
    let (code, output, complaints) = run(dir.path(), "audit --json cut.gz n2");
    assert!(
        (code, jobs(&output)) == (1, vec![2]) && complaints.contains("cut.gz"),
        "{complaints}"
    );
    assert_eq!(run(dir.path(), "audit missing").0, 1);
}

#[test]
fn a_named_configurations_ownership_is_only_a_warning() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("site.toml");
    std::fs::write(&path, "[[rule]]\nmin_gpus = 2\ndefault = 'shared'").unwrap();
    std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o666)).unwrap();
    let (code, output, complaints) = run(dir.path(), "check-config site.toml");
    assert_eq!(
        (code, &*output),
        (
            0,
            "valid; baseline keep\nrule 1: at least 2 GPUs: default p2p; may name p2p, exclusive\n"
        )
    );
    assert!(complaints.contains("warning: site.toml can be written by others"));

    std::fs::write(&path, "baseline = 1\nspeed = 2").unwrap();
    let (code, output, _) = run(dir.path(), "check-config --json site.toml");
    let report: Value = serde_json::from_str(&output).unwrap();
    assert_eq!(
        (code, &report["valid"], &report["errors"][1]["line"]),
        (1, &json!(false), &json!(2))
    );
    assert_eq!(run(dir.path(), "check-config missing.toml").0, 1);
}
