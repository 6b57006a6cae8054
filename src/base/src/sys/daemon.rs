//! What a long-running service needs from systemd: its listening socket, and the request to stop.

use std::io;
use std::net::TcpListener;
use std::os::fd::{FromRawFd, RawFd};

use nix::sys::signal::{SigSet, Signal};

const FIRST_PASSED_DESCRIPTOR: RawFd = 3;

/// Takes the socket that systemd passed to this process, if it passed one. Call this only once.
pub fn passed_listener() -> Option<TcpListener> {
    let variable = |name: &str| std::env::var(name).ok()?.parse::<u32>().ok();
    let is_passed = variable("LISTEN_PID")? == std::process::id() && variable("LISTEN_FDS")? > 0;
    // SAFETY: by systemd's protocol, the descriptor is open, and nothing else in the process owns it.
    is_passed.then(|| unsafe { TcpListener::from_raw_fd(FIRST_PASSED_DESCRIPTOR) })
}

/// SIGTERM and SIGINT, held back until `wait` asks for them.
pub struct StopSignals(SigSet);

impl StopSignals {
    /// Call this before starting any thread, so that every thread holds the signals back.
    pub fn hold_back() -> io::Result<Self> {
        let signals = Signal::SIGTERM | Signal::SIGINT;
        signals.thread_block()?;
        Ok(Self(signals))
    }

    pub fn wait(&self) -> io::Result<()> {
        Ok(self.0.wait().map(drop)?)
    }
}
