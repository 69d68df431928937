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
        let (code, output, _) = run(dir.path(), &format!("audit --json {filter} ."));
        assert_eq!((code, jobs(&output)), (0, expected), "{filter}");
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

#[test]
fn a_configuration_that_is_huge_or_no_file_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let comment = |bytes: usize| format!("#{}", "x".repeat(bytes - 1));
    std::fs::write(dir.path().join("largest"), comment(1_000_000)).unwrap();
    assert_eq!(run(dir.path(), "check-config largest").0, 0);

    std::fs::write(dir.path().join("larger"), comment(1_000_001)).unwrap();
    let made = Command::new("mkfifo").arg(dir.path().join("pipe")).status();
    assert!(made.unwrap().success());
    for (file, fault) in [
        ("larger", "larger than 1 MB"),
        ("pipe", "not a regular file"),
        ("/dev/zero", "not a regular file"),
        (".", "not a regular file"),
    ] {
        let (code, _, complaints) = run(dir.path(), &format!("check-config {file}"));
        assert!(code == 1 && complaints.contains(fault), "{complaints}");
    }
}

fn folder_with(files: &[(&str, &[u8])]) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        std::fs::write(dir.path().join(name), bytes).unwrap();
    }
    dir
}

#[test]
fn check_gives_no_all_clear_for_what_it_could_not_read() {
    let whole = record(1, 0, "n1", "apply", "ok") + &record(1, 1, "n1", "restore", "ok");
    let torn = whole.clone() + &record(2, 0, "n1", "apply", "ok")[..60];
    let headless = whole[60..].to_owned();
    let joined = format!(
        "Mar  2 01:00:00 n1 kernel: torMar  2 02:00:00 n1 gpu-mode[7]: gpu-mode audit: {}",
        record(2, 0, "n1", "apply", "ok")
    );
    for (name, bytes, complaint) in [
        ("other.jsonl", torn.as_bytes(), "line 3 is damaged"),
        ("other.jsonl", b"junk\n", "line 1 is damaged"),
        ("messages", b"\x7fELF\0\0", "line 1 is damaged"),
        ("junk.log", b"junk\n", "neither records nor"),
        ("audit.log", headless.as_bytes(), "neither records nor"),
        ("messages", joined.as_bytes(), "line 1 is damaged"),
        ("messages.1.xz", b"\xfd7zXZ\0", "xzcat"),
    ] {
        let dir = folder_with(&[("audit.jsonl", whole.as_bytes()), (name, bytes)]);
        assert_eq!(run(dir.path(), "audit --check audit.jsonl").0, 0);
        let (code, _, complaints) = run(dir.path(), "audit --check .");
        assert!(
            code == 1 && complaints.contains(complaint) && !complaints.contains("every change"),
            "{complaints}"
        );
    }
    let (code, _, complaints) = run(
        folder_with(&[("messages", b"Mar  2 01:00:00 n1 kernel: text\n")]).path(),
        "audit --check .",
    );
    assert!(
        code == 1 && complaints.contains("no audit record"),
        "{complaints}"
    );
}

#[test]
fn a_file_gets_few_warnings_however_damaged_it_is() {
    let dir = folder_with(&[("audit.jsonl", "x\n".repeat(50_000).as_bytes())]);
    let complaints = run(dir.path(), "audit audit.jsonl").2;
    assert!(
        complaints.lines().count() == 12 && complaints.contains("49990 more lines"),
        "{complaints}"
    );
}

fn start(node: &str, boot_id: &str, boot_day: u32) -> String {
    let boot = json!({"id": boot_id, "time": format!("2020-03-0{boot_day}T00:00:00.000Z")});
    let time = format!("2020-03-0{boot_day}T00:01:00.000Z");
    format!(
        "{}\n",
        json!({"v": 1, "time": time, "event": "start", "result": "ok", "node": node, "boot": boot})
    )
}

#[test]
fn a_reboot_ends_a_change_and_a_restart_does_not() {
    let change = record(3, 0, "n1", "apply", "ok");
    for (before, after, code) in [
        (start("n1", "a", 1), start("n1", "b", 4), 0),
        (start("n1", "a", 1), start("n1", "b", 1), 0),
        (start("n1", "a", 1), start("n1", "a", 4), 1),
        (start("n1", "a", 1), start("n2", "b", 4), 1),
        (String::new(), start("n1", "b", 4), 0),
        (String::new(), start("n1", "a", 1), 1),
    ] {
        let log = format!("{before}{change}{after}");
        let dir = folder_with(&[("audit.jsonl", log.as_bytes())]);
        assert_eq!(run(dir.path(), "audit --check .").0, code, "{log}");
    }
}

#[test]
fn a_clock_that_was_set_back_parts_no_change_from_its_restore() {
    let (apply, restore) = (
        record(1, 9, "n1", "apply", "ok"),
        record(1, 1, "n1", "restore", "ok"),
    );
    let syslog = [&apply, &restore]
        .map(|json| format!("n1 gpu-mode[7]: gpu-mode audit: {json}"))
        .concat();
    let dir = folder_with(&[
        ("audit.jsonl.1", apply.as_bytes()),
        ("audit.jsonl", restore.as_bytes()),
        ("messages", syslog.as_bytes()),
    ]);
    assert_eq!(run(dir.path(), "audit --check .").0, 0);
    assert_eq!(run(dir.path(), "audit --json .").1, apply + &restore);
}

#[test]
fn json_has_the_same_values_and_no_control_characters() {
    let line = record(1, 0, "n\u{202e}\u{9b}\u{7f}1", "apply", "ok").replace(",", ",\r");
    let output = run(
        folder_with(&[("audit.jsonl", line.as_bytes())]).path(),
        "audit --json .",
    )
    .1;
    assert!(
        output
            .trim_end()
            .chars()
            .all(|c| c == ' ' || c.is_ascii_graphic()),
        "{output:?}"
    );
    let value = |json: &str| serde_json::from_str::<Value>(json).unwrap();
    assert_eq!(value(&output), value(&line));
}

#[test]
fn part_of_an_array_or_a_heterogeneous_job_is_told_how_to_find_its_number() {
    for id in ["7_3", "7+1"] {
        let (code, _, complaints) = run(site().path(), &format!("audit --job {id} ."));
        assert!(
            code == 2 && complaints.contains(&format!("sacct -X -n -j {id} -o JobIDRaw")),
            "{complaints}"
        );
    }
}

const RULES: &str = "baseline = 'exclusive'
[[rule]]
partition = 'teach'
qos = 'Long'
allow = []
message = '''
  Teaching GPUs stay exclusive.
  Ask the help desk.'''
[[rule]]
user = 'root'
min_job_gpus = 2
max_gpus = 4
default = 'p2p'
";

fn with_rules() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("rules"), RULES).unwrap();
    dir
}

#[test]
fn explain_names_the_rule_or_what_it_depends_on() {
    let dir = with_rules();
    let explain = |options: &str| run(dir.path(), &format!("explain rules {options}"));
    assert_eq!(
        explain("-u 0 -p gpu -G 5 --gpus-per-node 1").1,
        "rule 2 (user root, at most 4 GPUs, at least 2 GPUs in the whole job) applies:\n  with \
         no option the job gets p2p; it may name p2p, exclusive\n"
    );
    let open = explain("-u root -p teach -G 5").1;
    assert!(
        open.starts_with(
            "rule 1 (partition teach, qos long) may apply, depending on the job's QOS:"
        ),
        "{open}"
    );
    assert!(
        open.contains(
            "otherwise no rule applies:\n  with no option the job gets exclusive, the baseline"
        ),
        "{open}"
    );
    let answer: Value = serde_json::from_str(&explain("-p teach -q LONG --json").1).unwrap();
    let rule = json!({"rule": 1, "depends_on": [], "default": "exclusive", "source": "baseline", "allow": [],
        "message": "Teaching GPUs stay exclusive. Ask the help desk."});
    assert_eq!(answer, json!({"certain": true, "candidates": [rule]}));
    assert_eq!(explain("-G 0").0, 2);
    assert_eq!(explain("-G 1 --gpus-per-node 2").0, 1);
}

#[test]
fn check_config_has_the_parsed_rules() {
    let report: Value =
        serde_json::from_str(&run(with_rules().path(), "check-config rules --json").1).unwrap();
    let second = json!({
        "number": 2, "partition": null, "account": null, "account_tree": null, "qos": null,
        "user": ["root"], "group": null, "min_gpus": null, "max_gpus": 4, "min_job_gpus": 2,
        "max_job_gpus": null, "default": "p2p", "allow": ["p2p", "exclusive"], "message": null,
    });
    assert_eq!(report["baseline"], "exclusive");
    for (key, value) in second.as_object().unwrap() {
        assert_eq!(report["rules"][1].get(key), Some(value), "{key}");
    }
}

#[test]
fn a_rules_message_stays_one_short_line_of_text() {
    let dir = tempfile::tempdir().unwrap();
    let check = |message: &str| {
        let rule = format!("[[rule]]\nmessage = \"{message}\"");
        std::fs::write(dir.path().join("rules"), rule).unwrap();
        run(dir.path(), "explain rules")
    };
    let (code, output, _) = check("a\\nb \\u001b[31m");
    assert_eq!(code, 0);
    assert!(
        output.ends_with("its refusals say: a b \\u{1b}[31m\n"),
        "{output}"
    );
    let (code, _, errors) = check(&"x".repeat(301));
    assert_eq!(code, 1);
    assert!(
        errors.contains("line 2: message: is longer than 300"),
        "{errors}"
    );
}

#[test]
fn no_module_is_printed_for_bad_input() {
    let dir = with_rules();
    std::fs::write(dir.path().join("bad"), "[[rule]]\nqos = []").unwrap();
    for (words, code) in [("bad", 1), ("missing", 1), ("rules --feature a&b", 2)] {
        let (exit, output, _) = run(dir.path(), &format!("job-submit {words}"));
        assert_eq!((exit, output.as_str()), (code, ""));
    }
}
