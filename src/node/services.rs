//! Restarts services after a change to a file that they read only at their start.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tracing::info;

use super::desired::Desired;
use super::options::Options;
use super::root::{RUNTIME_FOLDER, Root};
use super::serving;
use crate::sys::files;
use crate::systemd::{systemctl, units};

fn notes() -> PathBuf {
    Path::new(RUNTIME_FOLDER).join("restart")
}

pub fn has_services(root: &Root) -> bool {
    root.is_live() && systemctl::is_running()
}

/// Noted before the change, so that a run which dies after it still leads to the restart.
pub fn note_restarts<'a>(root: &Root, units: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let units = units.into_iter().filter(|_| has_services(root));
    std::collections::BTreeSet::from_iter(units)
        .into_iter()
        .try_for_each(note)
}

fn note(unit: &str) -> Result<()> {
    files::replace(&notes().join(unit), b"", 0o644)
}

pub fn finish(desired: &Desired<'_>, options: &Options) -> Result<()> {
    if !has_services(&options.root) {
        return Ok(());
    }
    let kubelet = units::KUBELET.name;
    if !desired.groups.is_empty()
        && !notes().join(kubelet).exists()
        && serving::is_stale(desired, &options.root)
    {
        info!("the kubelet still serves an old certificate");
        note(kubelet)?;
    }
    restart_noted()
}

pub fn restart_noted() -> Result<()> {
    let mut noted = files::entries(&notes());
    noted.retain(|note| !files::name_of(note).starts_with('.'));
    // NeedDaemonReload misses a new file that hides a vendor's unit, as ours hides Flatcar's
    // etcd-member.service.
    if !noted.is_empty() {
        systemctl::reload()?;
    }
    for note in noted {
        let unit = files::name_of(&note);
        // These are glowplug's own, and nothing else starts them before the next boot.
        let own = [
            units::ETCD,
            units::APPLY,
            units::ETCD_BACKUP_TIMER,
            units::FOLLOW,
        ];
        if let Some(own) = own.iter().find(|own| own.name == unit) {
            match Path::new(&own.path()).exists() {
                // This very run may be its child.
                true if unit == units::FOLLOW.name => systemctl::queue_start(&unit)?,
                true => {
                    info!("starting {unit}");
                    systemctl::queue_restart(&unit)?;
                }
                false if systemctl::is_active(&unit) => systemctl::stop(&unit)?,
                false => {}
            }
        } else if systemctl::is_active(&unit) {
            info!("restarting {unit}");
            // Services are ordered after glowplug's own unit, so waiting for one would never end.
            systemctl::queue_restart_if_active(&unit)?;
        }
        std::fs::remove_file(&note).with_context(|| format!("removing {}", note.display()))?;
    }
    Ok(())
}
