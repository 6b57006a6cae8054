//! Restarts services after a change to a file that they read only at their start.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tracing::info;

use super::desired::Desired;
use super::file::File;
use super::options::Options;
use super::root::{RUNTIME_FOLDER, Root};
use super::serving;
use crate::sys::files;
use crate::systemd::{systemctl, units};

fn notes() -> PathBuf {
    Path::new(RUNTIME_FOLDER).join("restart")
}

fn has_services(root: &Root) -> bool {
    root.is_live() && systemctl::is_running()
}

/// Noted before the change, so that a run which dies after it still leads to the restart.
pub fn note_restarts(root: &Root, files: &[File]) -> Result<()> {
    let units: std::collections::BTreeSet<_> = files
        .iter()
        .filter_map(|file| file.restarts)
        .filter(|_| has_services(root))
        .collect();
    units.into_iter().try_for_each(note)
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

fn restart_noted() -> Result<()> {
    let mut noted = files::entries(&notes());
    noted.retain(|note| !files::name_of(note).starts_with('.'));
    // NeedDaemonReload misses a new file that hides a vendor's unit, as ours hides Flatcar's
    // etcd-member.service.
    if !noted.is_empty() {
        systemctl::reload()?;
    }
    for note in noted {
        let unit = files::name_of(&note);
        if [units::ETCD.name, units::APPLY.name].contains(&unit.as_str()) {
            // These are glowplug's own, and nothing else starts them before the next boot.
            info!("starting {unit}");
            systemctl::queue_restart(&unit)?;
        } else if systemctl::is_active(&unit) {
            info!("restarting {unit}");
            // Services are ordered after glowplug's own unit, so waiting for one would never end.
            systemctl::queue_restart_if_active(&unit)?;
        }
        std::fs::remove_file(&note).with_context(|| format!("removing {}", note.display()))?;
    }
    Ok(())
}
