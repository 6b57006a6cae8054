//! Shows how far a transfer is: a bar on a screen, plain lines on a serial console or in a log.

use std::io::Write;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam_channel::{RecvTimeoutError, bounded};
use tracing::info;

use super::report;
use crate::sys::terminal;
use crate::text;

/// Marks the lines that a report's log does without.
pub const LOG_TARGET: &str = "glowplug::progress";
const BAR_INTERVAL: Duration = Duration::from_millis(200);
const LINE_INTERVAL: Duration = Duration::from_secs(2);

pub struct Progress {
    /// Bytes of the file as it is stored.
    pub read: AtomicU64,
    pub unpacked: AtomicU64,
    read_total: Option<u64>,
    unpacked_total: Option<u64>,
}

impl Progress {
    /// Reports on `work` from a thread of its own, so that a stall shows as one.
    pub fn show(
        verb: &str,
        len: Option<u64>,
        unpacks_to: Option<Range<u64>>,
        work: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        let unpacked_total = unpacks_to.map(|range| range.end - range.start);
        let progress = Self {
            read: AtomicU64::new(0),
            unpacked: AtomicU64::new(0),
            read_total: len,
            unpacked_total,
        };
        let started = Instant::now();
        let (running, stopped) = bounded::<()>(0);
        thread::scope(|scope| {
            let watch = || {
                let width = terminal::screen_width();
                let interval = if width.is_some() {
                    BAR_INTERVAL
                } else {
                    LINE_INTERVAL
                };
                while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                    let line = format!("{verb} {}", progress.describe(started.elapsed()));
                    let percent = progress.fraction().map(|share| (share * 100.0) as u8);
                    report::progress(&line, percent);
                    match width {
                        // The cursor is left at the start, where a log line replaces the bar.
                        Some(width) => drop(write!(
                            std::io::stderr(),
                            "{}\x1b[K\r",
                            progress.with_bar(&line, width)
                        )),
                        None => info!(target: LOG_TARGET, "{line}"),
                    }
                }
            };
            thread::Builder::new()
                .name("progress".into())
                .spawn_scoped(scope, watch)
                .context("starting a thread")?;
            let _running = running;
            work(&progress)
        })?;
        let (read, seconds) = (progress.read.load(Relaxed), started.elapsed().as_secs_f64());
        info!(
            "{verb} 100%: {} at {}/s, done in {seconds:.1} s",
            text::size(read),
            text::size((read as f64 / seconds) as u64)
        );
        Ok(())
    }

    /// An image is mostly zeros. A device that has to be sent them is slow where the download is
    /// quick, and the other way round, so the two measures are averaged.
    fn fraction(&self) -> Option<f64> {
        let part = |done: &AtomicU64, total: Option<u64>| {
            Some((done.load(Relaxed) as f64 / total?.max(1) as f64).min(1.0))
        };
        match (
            part(&self.read, self.read_total),
            part(&self.unpacked, self.unpacked_total),
        ) {
            (Some(read), Some(unpacked)) => Some((read + unpacked) / 2.0),
            (read, unpacked) => read.or(unpacked),
        }
    }

    fn describe(&self, elapsed: Duration) -> String {
        let read = self.read.load(Relaxed);
        let rate = text::size((read as f64 / elapsed.as_secs_f64()) as u64);
        let of_total = self
            .read_total
            .map(|total| format!(" of {}", text::size(total)))
            .unwrap_or_default();
        let amount = format!("{}{of_total} at {rate}/s", text::size(read));
        match self.fraction().filter(|&fraction| fraction > 0.0) {
            None => amount,
            Some(fraction) => {
                let left = (elapsed.as_secs_f64() * (1.0 - fraction) / fraction).ceil() as u64;
                format!(
                    "{}%: {amount}, {}:{:02} left",
                    (fraction * 100.0) as u32,
                    left / 60,
                    left % 60
                )
            }
        }
    }

    fn with_bar(&self, line: &str, width: usize) -> String {
        let cells = width.saturating_sub(66).clamp(5, 40);
        let filled = "#".repeat((self.fraction().unwrap_or(0.0) * cells as f64) as usize);
        format!("[{filled:-<cells$}] {line}")
            .chars()
            .take(width - 1)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_the_rate_and_the_time_left() {
        let progress = Progress {
            read: (100 << 20).into(),
            unpacked: 250.into(),
            read_total: Some(400 << 20),
            unpacked_total: Some(1000),
        };
        let line = progress.describe(Duration::from_secs(25));
        assert_eq!(line, "25%: 100.0 MiB of 400.0 MiB at 4.0 MiB/s, 1:15 left");
        assert_eq!(
            progress.with_bar(&line, 78),
            format!("[###---------] {line}")
        );
        assert_eq!(progress.with_bar(&line, 10), "[#----] 2");
    }
}
