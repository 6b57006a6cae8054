//! Runs `systemctl` to reload systemd and to start, stop and restart units.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use glowplug_base::sys::process;

const TIMEOUT: Duration = Duration::from_secs(90);

/// What to do with a unit. Only `Stop` waits for the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Starts the unit, unless it is already running.
    Start,
    /// Restarts the unit, or starts it if it is stopped.
    Restart,
    /// Restarts the unit only if it is running.
    RestartIfActive,
    Stop,
}

/// A machine's service manager.
pub trait Services {
    /// Whether the machine was booted with this service manager.
    fn is_running(&self) -> bool;

    /// Reloads the unit files, as `systemctl daemon-reload` does.
    fn reload(&self) -> Result<()>;

    fn is_active(&self, unit: &str) -> bool;

    /// Whether a start, stop or restart of the unit is still pending.
    fn has_job(&self, unit: &str) -> bool;

    /// Whether the unit's last run failed, even if it is about to be started again.
    fn has_failed(&self, unit: &str) -> bool;

    fn control(&self, action: Action, unit: &str) -> Result<()>;

    fn reboot(&self) -> Result<()>;
}

/// This machine's systemd.
pub struct Systemctl;

impl Services for Systemctl {
    fn is_running(&self) -> bool {
        Path::new("/run/systemd/system").is_dir()
    }

    fn reload(&self) -> Result<()> {
        run(&["daemon-reload"]).map(drop)
    }

    fn is_active(&self, unit: &str) -> bool {
        run(&["is-active", unit]).is_ok()
    }

    fn has_job(&self, unit: &str) -> bool {
        run(&["show", "--property=Job", "--value", unit]).is_ok_and(|job| !job.is_empty())
    }

    fn has_failed(&self, unit: &str) -> bool {
        let result = run(&["show", "--property=Result", "--value", unit]);
        result.is_ok_and(|result| !["", "success"].contains(&result.as_str()))
    }

    fn control(&self, action: Action, unit: &str) -> Result<()> {
        let output = match action {
            Action::Start => run(&["start", "--no-block", unit]),
            Action::Restart => run(&["restart", "--no-block", unit]),
            Action::RestartIfActive => run(&["try-restart", "--no-block", unit]),
            Action::Stop => run(&["stop", unit]),
        };
        output.map(drop)
    }

    fn reboot(&self) -> Result<()> {
        run(&["reboot"]).map(drop)
    }
}

fn run(arguments: &[&str]) -> Result<String> {
    process::run(Command::new("systemctl").args(arguments), b"", TIMEOUT)
}
