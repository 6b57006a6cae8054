//! Reports an install's progress to glowplug-server. A separate thread sends the reports, and
//! nothing that the server does or answers changes what is written to disk.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_channel::{Receiver, Sender, bounded};
use serde::{Deserialize, Serialize};

use glowplug_base::fetch::{Fetcher, Method, Request, Route, Url};
use glowplug_base::text;

use super::hardware::Hardware;

pub const MAX_REPORT_BYTES: usize = 128 << 10;
pub const MAX_LINE_CHARS: usize = 300;
pub const MAX_DETAIL_CHARS: usize = 2000;
const MAX_WAITING_LINES: usize = 100;
const INTERVAL: Duration = Duration::from_secs(1);
/// A report is sent at least this often even if nothing has changed, so that the server can treat
/// silence as a machine that is gone.
const HEARTBEAT: Duration = Duration::from_secs(15);
/// The fetcher's total timeout. Each request gets a third of it.
const TIMEOUT: Duration = Duration::from_secs(6);
const FINAL_REPORT_TIMEOUT: Duration = Duration::from_secs(3);
/// After this many failures in a row, `finish` does not wait for the final report to be delivered.
const MAX_FAILURES: u32 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Installing,
    /// The disk holds a finished install, whether new or kept.
    Installed,
    Failed,
    /// A first install found data on its disk, and wrote nothing.
    Occupied,
    /// A dry run or an inventory has ended.
    Untouched,
    /// A wipe has erased the machine's disks.
    Wiped,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Report {
    /// A random id that distinguishes one run of the installer from the next.
    pub run: String,
    pub install_id: Option<String>,
    pub phase: Phase,
    /// The current step, or how the install ended.
    pub detail: String,
    pub percent: Option<u8>,
    /// The number of log lines that came before `lines`.
    pub offset: u32,
    pub lines: Vec<String>,
    pub hardware: Option<Hardware>,
}

impl Report {
    /// Truncates the lists to the lengths that an installer sends. Empty items are cheap to send
    /// but cost the server memory to hold.
    pub fn bounded(mut self) -> Self {
        self.lines.truncate(MAX_WAITING_LINES);
        self.lines.shrink_to_fit();
        self.hardware = self.hardware.map(Hardware::bounded);
        self
    }
}

/// The report that the server has not received yet. Nothing is collected before `listen` is called.
static PENDING: Mutex<Option<Report>> = Mutex::new(None);
/// The channels that wake the thread for the final report, and return whether the server accepted
/// it.
static THREAD: OnceLock<(Sender<()>, Receiver<bool>)> = OnceLock::new();
/// The number of failures in a row. A server that has never answered counts as unreachable after
/// one failure.
static FAILURES: AtomicU32 = AtomicU32::new(MAX_FAILURES - 1);

fn with_pending<T>(change: impl FnOnce(&mut Report) -> T) -> Option<T> {
    let mut pending = PENDING.lock().unwrap_or_else(PoisonError::into_inner);
    pending.as_mut().map(change)
}

/// Starts collecting log lines for the report.
pub fn listen(install_id: Option<String>) {
    *PENDING.lock().unwrap_or_else(PoisonError::into_inner) = Some(Report {
        run: uuid::Uuid::new_v4().to_string(),
        install_id,
        ..Report::default()
    });
}

/// Sets an install id that became known only after `listen`.
pub fn identify(install_id: Option<String>) {
    with_pending(|report| report.install_id = install_id);
}

pub fn note(line: &str) {
    with_pending(|report| {
        let line = text::shorten(line, MAX_LINE_CHARS);
        if report.phase == Phase::Installing {
            (report.detail, report.percent) = (line.clone(), None);
        }
        report.lines.push(line);
        if report.lines.len() > MAX_WAITING_LINES {
            report.lines.remove(0);
            report.offset += 1;
        }
    });
}

pub fn progress(line: &str, percent: Option<u8>) {
    with_pending(|report| (report.detail, report.percent) = (line.to_owned(), percent));
}

pub fn describe(hardware: Hardware) {
    with_pending(|report| report.hardware = Some(hardware));
}

/// Starts the thread that sends reports. Call this once the network is up.
pub fn start(url: Url) {
    let ((wake, woken), (answer, answered)) = (bounded(1), bounded(1));
    let thread = std::thread::Builder::new().name("report".into());
    if thread
        .spawn(move || send_reports(&url, &woken, &answer))
        .is_ok()
    {
        THREAD.get_or_init(|| (wake, answered));
    }
}

/// Sets the final outcome, and returns whether the server received it. The thread keeps retrying
/// for as long as the process lives.
pub fn finish(phase: Phase, detail: &str) -> bool {
    let detail = text::shorten_lines(
        &glowplug_base::fetch::without_logins(detail),
        MAX_DETAIL_CHARS,
    );
    with_pending(|report| (report.phase, report.detail, report.percent) = (phase, detail, None));
    THREAD.get().is_some_and(|(wake, answered)| {
        wake.try_send(()).is_ok()
            && FAILURES.load(Relaxed) < MAX_FAILURES
            && answered.recv_timeout(FINAL_REPORT_TIMEOUT) == Ok(true)
    })
}

fn send_reports(url: &Url, woken: &Receiver<()>, answer: &Sender<bool>) -> Option<()> {
    let fetcher = Fetcher::new(TIMEOUT, Route::Direct, &[]).ok()?;
    let (mut sent_detail, mut sent_at) = (None, Instant::now());
    loop {
        let report = with_pending(|report| report.clone())?;
        let is_last = report.phase != Phase::Installing;
        let is_new = !report.lines.is_empty() || sent_detail.as_ref() != Some(&report.detail);
        if is_last || is_new || sent_at.elapsed() > HEARTBEAT {
            let (detail, end) = (
                report.detail.clone(),
                report.offset + report.lines.len() as u32,
            );
            let is_delivered = send(&fetcher, url, report).is_ok();
            let failures = if is_delivered {
                0
            } else {
                FAILURES.load(Relaxed) + 1
            };
            FAILURES.store(failures, Relaxed);
            if is_delivered {
                with_pending(|report| {
                    report
                        .lines
                        .drain(..end.saturating_sub(report.offset) as usize);
                    report.offset = report.offset.max(end);
                });
                (sent_detail, sent_at) = (Some(detail), Instant::now());
            }
            if is_last {
                let _ = answer.try_send(is_delivered);
                if is_delivered {
                    return Some(());
                }
            }
        }
        let _ = woken.recv_timeout((INTERVAL * FAILURES.load(Relaxed)).clamp(INTERVAL, HEARTBEAT));
    }
}

fn send(fetcher: &Fetcher, url: &Url, mut report: Report) -> Result<()> {
    // Disks and ports appear one by one, so the hardware is surveyed again for each report, except
    // for those that only update the progress.
    if !report.lines.is_empty() || report.phase != Phase::Installing {
        report
            .hardware
            .get_or_insert_with(|| Hardware::survey().bounded());
    }
    let request = Request::new(Method::Post, url.clone())
        .public_body("application/json", serde_json::to_string(&report)?);
    let is_delivered = fetcher
        .exchange(&request, 4096)
        .is_ok_and(|reply| reply.status.is_success());
    anyhow::ensure!(is_delivered, "the server did not accept the report");
    Ok(())
}
