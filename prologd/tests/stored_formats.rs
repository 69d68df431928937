//! What a job leaves in /run must still open after an upgrade under it. These files are of format 1, and never change.

#![allow(clippy::unwrap_used)]

use gpu_mode_common::verdict::{Outcome, Verdict};
use prologd::Mode;
use prologd::ledger::{Ledger, Phase};
use prologd::protocol::{Request, decode};

#[test]
fn a_ledger_of_format_1_opens_whole() {
    let stored = include_str!("../../tests/fuzz/seeds/ledger/two-jobs");
    let ledger = Ledger::parse(stored.as_bytes()).unwrap();
    assert_eq!(ledger.holdings[1].phase, Phase::Applying { previous: None });
    assert_eq!(serde_json::to_string(&ledger).unwrap(), stored.trim());
    assert!(Ledger::parse(stored.replace("GPU-1", "GPU-0").as_bytes()).unwrap_err().contains("two owners"));
}

#[test]
fn a_verdict_of_format_1_opens() {
    let verdict = Verdict::parse(include_bytes!("../../tests/fuzz/seeds/verdict/running")).unwrap();
    assert_eq!(
        (verdict.job_id, verdict.in_force, verdict.held, verdict.outcome),
        (7, Some(Mode::P2p), true, Outcome::Run)
    );
}

#[test]
fn requests_of_protocol_1_are_understood() {
    let request = |line: &str| decode::<Request>(line.as_bytes()).unwrap();
    assert!(matches!(request(include_str!("../../tests/fuzz/seeds/protocol/apply")), Request::Apply(_)));
    assert!(matches!(request(include_str!("../../tests/fuzz/seeds/protocol/record")), Request::Record(_)));
    assert_eq!(
        request(include_str!("../../tests/fuzz/seeds/protocol/restore")),
        Request::Restore { job_id: 7, admin: None }
    );
}
