//! Tells glowplug-server how an install goes. A thread of its own does the talking, and nothing
//! that the server does or answers changes what is written.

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
pub const MAX_LINE_LETTERS: usize = 300;
pub const MAX_DETAIL_LETTERS: usize = 2000;
const MAX_WAITING_LINES: usize = 100;
const INTERVAL: Duration = Duration::from_secs(1);
/// With nothing new to say, so that silence means that the machine is gone.
const HEARTBEAT: Duration = Duration::from_secs(15);
/// A third of it is allowed for each answer.
const PATIENCE: Duration = Duration::from_secs(6);
const LAST_WORD_DEADLINE: Duration = Duration::from_secs(3);
/// After this many failures in a row, the last word is not waited for.
const UNREACHABLE: u32 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Installing,
    /// A finished install is on the disk, new or kept.
    Installed,
    Failed,
    /// A first install found data on its disk, and wrote nothing.
    Occupied,
    /// A dry run or an inventory has ended.
    Untouched,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Report {
    /// Tells one run from the next.
    pub run: String,
    pub install_id: Option<String>,
    pub phase: Phase,
    /// The present step, or how it ended.
    pub detail: String,
    pub percent: Option<u8>,
    /// How many lines of the log came before these.
    pub offset: u32,
    pub lines: Vec<String>,
    pub hardware: Option<Hardware>,
}

impl Report {
    /// With no more items than an installer sends, since empty ones cost more to hold than to send.
    pub fn bounded(mut self) -> Self {
        self.lines.truncate(MAX_WAITING_LINES);
        self.lines.shrink_to_fit();
        self.hardware = self.hardware.map(Hardware::bounded);
        self
    }
}

/// What the server has yet to hear. Nothing is kept before `listen`.
static NEXT: Mutex<Option<Report>> = Mutex::new(None);
/// Wakes the thread for the last word, and gets whether the server took it.
static THREAD: OnceLock<(Sender<()>, Receiver<bool>)> = OnceLock::new();
/// A server that has never answered is one failure from unreachable.
static FAILURES: AtomicU32 = AtomicU32::new(UNREACHABLE - 1);

fn next<T>(change: impl FnOnce(&mut Report) -> T) -> Option<T> {
    let mut next = NEXT.lock().unwrap_or_else(PoisonError::into_inner);
    next.as_mut().map(change)
}

/// Keeps the log's lines from now on.
pub fn listen(install_id: Option<String>) {
    *NEXT.lock().unwrap_or_else(PoisonError::into_inner) = Some(Report {
        run: uuid::Uuid::new_v4().to_string(),
        install_id,
        ..Report::default()
    });
}

/// For an id that is learnt only after `listen`.
pub fn identify(install_id: Option<String>) {
    next(|report| report.install_id = install_id);
}

pub fn note(line: &str) {
    next(|report| {
        let line = text::shorten(line, MAX_LINE_LETTERS);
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
    next(|report| (report.detail, report.percent) = (line.to_owned(), percent));
}

pub fn describe(hardware: Hardware) {
    next(|report| report.hardware = Some(hardware));
}

/// Call it once the network is up.
pub fn start(url: Url) {
    let ((wake, woken), (answer, answered)) = (bounded(1), bounded(1));
    let thread = std::thread::Builder::new().name("report".into());
    if thread.spawn(move || talk(&url, &woken, &answer)).is_ok() {
        THREAD.get_or_init(|| (wake, answered));
    }
}

/// Returns whether the server has heard. The thread goes on trying for as long as the process lives.
pub fn finish(phase: Phase, detail: &str) -> bool {
    let detail = text::shorten(
        &glowplug_base::fetch::without_logins(detail),
        MAX_DETAIL_LETTERS,
    );
    next(|report| (report.phase, report.detail, report.percent) = (phase, detail, None));
    THREAD.get().is_some_and(|(wake, answered)| {
        wake.try_send(()).is_ok()
            && FAILURES.load(Relaxed) < UNREACHABLE
            && answered.recv_timeout(LAST_WORD_DEADLINE) == Ok(true)
    })
}

fn talk(url: &Url, woken: &Receiver<()>, answer: &Sender<bool>) -> Option<()> {
    let fetcher = Fetcher::new(PATIENCE, Route::Direct, &[]).ok()?;
    let (mut said, mut said_at) = (None, Instant::now());
    loop {
        let report = next(|report| report.clone())?;
        let is_last = report.phase != Phase::Installing;
        let is_new = !report.lines.is_empty() || said.as_ref() != Some(&report.detail);
        if is_last || is_new || said_at.elapsed() > HEARTBEAT {
            let (detail, end) = (
                report.detail.clone(),
                report.offset + report.lines.len() as u32,
            );
            let is_heard = send(&fetcher, url, report).is_ok();
            let failures = if is_heard {
                0
            } else {
                FAILURES.load(Relaxed) + 1
            };
            FAILURES.store(failures, Relaxed);
            if is_heard {
                next(|report| {
                    report
                        .lines
                        .drain(..end.saturating_sub(report.offset) as usize);
                    report.offset = report.offset.max(end);
                });
                (said, said_at) = (Some(detail), Instant::now());
            }
            if is_last {
                let _ = answer.try_send(is_heard);
                if is_heard {
                    return Some(());
                }
            }
        }
        let _ = woken.recv_timeout((INTERVAL * FAILURES.load(Relaxed)).clamp(INTERVAL, HEARTBEAT));
    }
}

fn send(fetcher: &Fetcher, url: &Url, mut report: Report) -> Result<()> {
    // Disks and ports appear one by one, but not while only the progress moves.
    if !report.lines.is_empty() || report.phase != Phase::Installing {
        report
            .hardware
            .get_or_insert_with(|| Hardware::survey().bounded());
    }
    let request = Request::new(Method::Post, url.clone())
        .public_body("application/json", serde_json::to_string(&report)?);
    let is_heard = fetcher
        .exchange(&request, 4096)
        .is_ok_and(|reply| reply.status.is_success());
    anyhow::ensure!(is_heard, "the report was not taken");
    Ok(())
}
