//! A verdict that is accepted means the same once it is written and read again.

#![no_main]

use gpu_mode_job::verdict::Verdict;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(verdict) = Verdict::parse(bytes) {
        assert_eq!(Verdict::parse(verdict.render().as_bytes()), Some(verdict));
    }
});
