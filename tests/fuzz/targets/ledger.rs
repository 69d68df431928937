//! A ledger that is accepted means the same once it is written and read again, and restoring all
//! that it holds leaves it empty.

#![no_main]

use gpu_mode_core::gpu::Uuid;
use gpu_mode_core::ledger::Ledger;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(read) = Ledger::parse(bytes) else {
        return;
    };
    let written = serde_json::to_vec(&read).unwrap();
    assert_eq!(Ledger::parse(&written).as_ref(), Ok(&read));

    // The daemon finds a holding by its owner, so one that it cannot find that way is never
    // restored.
    let mut ledger = read.clone();
    for holding in &read.holdings {
        assert_eq!(ledger.get(holding.owner.id()), Some(holding));
        let gpus: Vec<Uuid> = holding.gpus.iter().map(|gpu| gpu.id.uuid.clone()).collect();
        ledger.change(holding.owner.id(), |holding| {
            holding.finish_restore(&gpus, &gpus)
        });
    }
    assert_eq!(ledger, Ledger::default());
});
