//! A ledger that is accepted gives each GPU at most one owner.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(ledger) = gpu_mode_shared::ledger::Ledger::parse(bytes) {
        for gpu in ledger.holdings.iter().flat_map(|holding| &holding.gpus) {
            assert!(
                ledger
                    .on(&gpu.id.uuid)
                    .filter(|holding| !holding.guest)
                    .count()
                    <= 1
            );
        }
    }
});
