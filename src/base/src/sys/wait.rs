//! Waiting with a deadline.

use std::time::{Duration, Instant, SystemTime};

/// The time, for code whose tests must not wait for it.
pub trait Clock {
    /// For deadlines.
    fn instant(&self) -> Instant;

    /// For comparing with the times that others recorded.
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
