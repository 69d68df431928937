//! Any file gives a configuration, or mistakes that are safe to print.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Err(mistakes) = gpu_mode_core::config::Config::parse(bytes) {
        assert!(!mistakes.is_empty());
        assert!(
            mistakes
                .iter()
                .all(|mistake| mistake.line > 0 && !mistake.message.contains(char::is_control))
        );
    }
});
