//! Carries out the `Effects` of a changed config, other than a reboot.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tracing::info;

use glowplug_base::fetch::{RetryError, poll_until_ready_with_clock};
use glowplug_base::sys::wait::Clock;

use super::effects::{Effects, UnitEffect};
use super::enablement::system_has;
use crate::host::RunningNode;
use crate::root::Root;
use crate::systemd::systemctl::Action;

fn actions<'a>(effects: &'a Effects, root: &'a Root) -> impl Iterator<Item = (&'a str, Action)> {
    effects.units.iter().map(|(name, effect)| {
        let action = match effect {
            UnitEffect::Restart => Action::Restart,
            UnitEffect::Remove if system_has(root, name) => Action::RestartIfActive,
            UnitEffect::RestartIfActive => Action::RestartIfActive,
            UnitEffect::Stop | UnitEffect::Remove => Action::Stop,
        };
        (name.as_str(), action)
    })
}

/// Stops units while their old files still say how.
pub fn before_writing(effects: &Effects, node: &dyn RunningNode, root: &Root) -> Result<()> {
    let services = node.services();
    for (name, action) in actions(effects, root) {
        if action == Action::Stop && (services.is_active(name) || services.has_failed(name)) {
            info!("stopping {name}");
            services.control(action, name)?;
        }
    }
    Ok(())
}

/// Returns the units that were told to restart. It does not wait for them.
pub fn after_writing(
    effects: &Effects,
    node: &dyn RunningNode,
    root: &Root,
) -> Result<Vec<String>> {
    let (services, mut restarted) = (node.services(), Vec::new());
    if !effects.units.is_empty() {
        services.reload()?;
    }
    for (name, action) in actions(effects, root) {
        // A unit that keeps failing and restarting is not active, but must get its new files too.
        let is_running = || services.is_active(name) || services.has_failed(name);
        if action == Action::Restart || (action == Action::RestartIfActive && is_running()) {
            info!("restarting {name}");
            services.control(Action::Restart, name)?;
            restarted.push(name.to_owned());
        }
    }
    Ok(restarted)
}

/// Waits until the units have restarted, and fails if one of them has failed.
pub fn check(
    clock: &dyn Clock,
    node: &dyn RunningNode,
    restarted: &[String],
    timeout: Duration,
) -> Result<()> {
    let services = node.services();
    let check = |name: &String| match (services.has_job(name), services.has_failed(name)) {
        (true, _) => Err(RetryError::transient(anyhow!("{name} is still starting"))),
        (_, true) => Err(RetryError::Final(anyhow!(
            "{name} has failed; see journalctl -u {name}"
        ))),
        _ => Ok(()),
    };
    poll_until_ready_with_clock(clock, timeout, || restarted.iter().try_for_each(check))
}
