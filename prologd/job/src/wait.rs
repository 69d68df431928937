//! The one way to wait for something that sends no notice.

use std::time::{Duration, Instant};

/// For what is quick to check, and usually happens at once.
pub const SHORT_PAUSE: Duration = Duration::from_micros(50);

/// Pauses grow with the wait up to this, so that a long wait costs little.
const GROWN_PAUSE: Duration = Duration::from_millis(20);

/// Asks `is_done` at least once, and then after each pause. Returns false if the limit came first.
pub fn until(limit: Duration, shortest_pause: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !is_done() {
        let waited = start.elapsed();
        if waited >= limit {
            return false;
        }
        let pause = (waited / 5).min(GROWN_PAUSE).max(shortest_pause);
        std::thread::sleep(pause.min(limit - waited));
    }
    true
}
