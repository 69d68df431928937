//! A request that is accepted is one line when it is written again, and that line is accepted too.

#![no_main]

use gpu_mode_core::protocol::{Reply, Request, decode, encode};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = decode::<Reply>(bytes);
    if let Ok(request) = decode::<Request>(bytes) {
        let line = encode(&request).unwrap();
        assert_eq!(
            line.iter().position(|byte| *byte == b'\n'),
            Some(line.len() - 1)
        );
        assert_eq!(encode(&decode::<Request>(&line).unwrap()).unwrap(), line);
    }
});
