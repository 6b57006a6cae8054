//! Asks the running systemd to reload and to restart units.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use crate::sys::process;

const DEADLINE: Duration = Duration::from_secs(90);

/// Whether this machine was booted with systemd.
pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub fn reload() -> Result<()> {
    run(&["daemon-reload"])
}

pub fn is_active(unit: &str) -> bool {
    run(&["is-active", unit]).is_ok()
}

/// Starts or restarts a unit, without waiting for it.
pub fn queue_restart(unit: &str) -> Result<()> {
    run(&["restart", "--no-block", unit])
}

/// As `queue_restart`, but a unit that has stopped stays so.
pub fn queue_restart_if_active(unit: &str) -> Result<()> {
    run(&["try-restart", "--no-block", unit])
}

/// As `queue_restart`, but a unit that runs is left alone.
pub fn queue_start(unit: &str) -> Result<()> {
    run(&["start", "--no-block", unit])
}

pub fn stop(unit: &str) -> Result<()> {
    run(&["stop", unit])
}

/// Whether a start, stop or restart of it is yet to finish.
pub fn has_job(unit: &str) -> bool {
    let mut command = Command::new("systemctl");
    command.args(["show", "--property=Job", "--value", unit]);
    process::run(&mut command, b"", DEADLINE).is_ok_and(|job| !job.is_empty())
}

pub fn reboot() -> Result<()> {
    run(&["reboot"])
}

fn run(arguments: &[&str]) -> Result<()> {
    process::run(Command::new("systemctl").args(arguments), b"", DEADLINE).map(drop)
}
