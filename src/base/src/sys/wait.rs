//! Waiting with a deadline.

use std::time::{Duration, Instant, SystemTime};

/// A source of time that tests can replace, so that they need not really wait.
pub trait Clock {
    /// Returns the monotonic time, for deadlines.
    fn instant(&self) -> Instant;

    /// Returns the wall-clock time, for comparison with timestamps recorded elsewhere.
    fn time(&self) -> SystemTime;

    fn sleep(&self, duration: Duration);
}

pub struct SystemClock;

impl Clock for SystemClock {
    fn instant(&self) -> Instant {
        Instant::now()
    }

    fn time(&self) -> SystemTime {
        SystemTime::now()
    }

    fn sleep(&self, duration: Duration) {
        std::thread::sleep(duration);
    }
}

/// Polls `is_done` at least once, and returns whether it became true within `limit`.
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
