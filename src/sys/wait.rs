//! Waiting with a deadline.

use std::time::{Duration, Instant};

/// Whether `is_done` became true in time. It is asked once at least.
pub fn until(limit: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !is_done() {
        if started.elapsed() >= limit {
            return false;
        }
        std::thread::sleep(
            (started.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(100)),
        );
    }
    true
}
