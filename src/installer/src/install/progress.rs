//! Shows a transfer's progress, as a bar on a screen and as plain lines on a serial console or in a
//! log.

use std::io::Write;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam_channel::{RecvTimeoutError, bounded};
use tracing::info;

use glowplug_base::sys::terminal;
use glowplug_base::text;

use super::report;
use crate::disk::writer::Written;

/// The log target of progress lines, which are left out of the log that is sent to the server.
pub const LOG_TARGET: &str = "glowplug::progress";
const BAR_INTERVAL: Duration = Duration::from_millis(200);
const LINE_INTERVAL: Duration = Duration::from_secs(2);

pub struct Progress {
    /// The number of bytes read from the file, before unpacking.
    pub read: AtomicU64,
    pub written: Written,
    read_total: Option<u64>,
    unpacked_total: Option<u64>,
}

impl Progress {
    /// Runs `work` and shows its progress from a separate thread, so that updates continue when
    /// `work` stalls.
    pub fn show<T>(
        verb: &str,
        len: Option<u64>,
        unpacks_to: Option<Range<u64>>,
        work: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let unpacked_total = unpacks_to.map(|range| range.end - range.start);
        let progress = Self {
            read: AtomicU64::new(0),
            written: Written::default(),
            read_total: len,
            unpacked_total,
        };
        let started = Instant::now();
        let (running, stopped) = bounded::<()>(0);
        let outcome = thread::scope(|scope| {
            let watch = || {
                let width = terminal::screen_width();
                let interval = if width.is_some() {
                    BAR_INTERVAL
                } else {
                    LINE_INTERVAL
                };
                let mut fraction_done = None;
                while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                    let elapsed = started.elapsed();
                    // The displayed progress never decreases, although the estimate may.
                    fraction_done = progress
                        .fraction_done(elapsed)
                        .map(|now| now.max(fraction_done.unwrap_or(0.0)));
                    let line = format!("{verb} {}", progress.describe(fraction_done, elapsed));
                    report::progress(
                        &line,
                        fraction_done.map(|fraction_done| (fraction_done * 100.0) as u8),
                    );
                    match width {
                        // The cursor is left at the start, where a log line replaces the bar.
                        Some(width) => drop(write!(
                            std::io::stderr(),
                            "{}\x1b[K\r",
                            with_bar(fraction_done, &line, width)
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
        Ok(outcome)
    }

    /// Estimates the fraction of the total time that has passed. Time is proportional to the bytes
    /// read, except for the image's zeros. They are a tiny part of the download, and some devices
    /// zero a range instantly while others must be sent every byte.
    fn fraction_done(&self, elapsed: Duration) -> Option<f64> {
        let count = |counter: &AtomicU64| counter.load(Relaxed) as f64;
        let (data, zeros) = (count(&self.written.data), count(&self.written.zeros));
        let total = self.read_total?;
        let unwritten = (self.unpacked_total.unwrap_or(0) as f64 - data - zeros).max(0.0);
        let (read, elapsed) = (count(&self.read), elapsed.as_secs_f64());
        let reads_to_come = (total as f64 - read).max(0.0) / read.max(1.0);
        let on_zeros = (count(&self.written.zeros_time) / 1e9).min(elapsed);
        let zeros_to_come = (unwritten - data * reads_to_come).max(0.0);
        let left = (elapsed - on_zeros) * reads_to_come + on_zeros * zeros_to_come / zeros.max(1.0);
        Some(elapsed / (elapsed + left))
    }

    fn describe(&self, fraction_done: Option<f64>, elapsed: Duration) -> String {
        let read = self.read.load(Relaxed);
        let rate = text::size((read as f64 / elapsed.as_secs_f64()) as u64);
        let of_total = self
            .read_total
            .map(|total| format!(" of {}", text::size(total)))
            .unwrap_or_default();
        let amount = format!("{}{of_total} at {rate}/s", text::size(read));
        match fraction_done.filter(|&fraction| fraction > 0.001) {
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
}

fn with_bar(fraction_done: Option<f64>, line: &str, width: usize) -> String {
    let cells = width.saturating_sub(66).clamp(5, 40);
    let filled = "#".repeat((fraction_done.unwrap_or(0.0) * cells as f64) as usize);
    format!("[{filled:-<cells$}] {line}")
        .chars()
        .take(width - 1)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the progress of a 400 MiB download that unpacks with 4,000 MiB of zeros. The
    /// arguments are in MiB and seconds.
    fn after(read: u64, zeros: u64, on_zeros: u64) -> Progress {
        Progress {
            read: (read << 20).into(),
            written: Written {
                data: (read << 20).into(),
                zeros: (zeros << 20).into(),
                zeros_time: (on_zeros * 1_000_000_000).into(),
            },
            read_total: Some(400 << 20),
            unpacked_total: Some(4400 << 20),
        }
    }

    #[test]
    fn zeros_count_for_the_time_that_the_device_takes_over_them() {
        let fraction_done =
            |progress: Progress, seconds| progress.fraction_done(Duration::from_secs(seconds));
        assert_eq!(fraction_done(after(300, 1000, 0), 30), Some(0.75));
        assert_eq!(fraction_done(after(400, 1000, 20), 60), Some(0.5));
        assert_eq!(fraction_done(after(100, 1000, 20), 30), Some(0.25));
    }

    #[test]
    fn gives_the_rate_and_the_time_left() {
        let line = after(100, 0, 0).describe(Some(0.25), Duration::from_secs(25));
        assert_eq!(line, "25%: 100.0 MiB of 400.0 MiB at 4.0 MiB/s, 1:15 left");
        assert_eq!(
            with_bar(Some(0.25), &line, 78),
            format!("[###---------] {line}")
        );
        assert_eq!(with_bar(Some(0.25), &line, 10), "[#----] 2");
    }
}
