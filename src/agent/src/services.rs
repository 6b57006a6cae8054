//! Restarts services after a change to a file that they read only at their start.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tracing::info;

use glowplug_base::sys::files;

use super::root::{RUNTIME_FOLDER, Root};
use crate::systemd::systemctl::{Action, Services, Systemctl};
use crate::systemd::units;

/// Nothing but glowplug starts these before the next boot.
const STARTED_BY_GLOWPLUG: [units::Unit; 4] = [
    units::ETCD,
    units::APPLY,
    units::ETCD_BACKUP_TIMER,
    units::FOLLOW,
];

/// Restarts are noted on the disk before the change, so that a run which dies after the change still
/// leads to them.
#[derive(Clone, Copy)]
pub struct Restarts<'a> {
    root: &'a Root,
    /// None where no services run from these files. Then nothing is noted or restarted.
    services: Option<&'a dyn Services>,
}

pub fn has_services(root: &Root) -> bool {
    root.is_live() && Systemctl.is_running()
}

impl<'a> Restarts<'a> {
    pub fn new(root: &'a Root, services: Option<&'a dyn Services>) -> Self {
        Self { root, services }
    }

    /// With this machine's systemd, if the files are this machine's.
    pub fn on_this_machine(root: &'a Root) -> Self {
        Self::new(root, has_services(root).then_some(&Systemctl))
    }

    fn notes_folder(&self) -> Result<PathBuf> {
        self.root.path(format!("{RUNTIME_FOLDER}/restart"))
    }

    pub fn note<'u>(&self, units: impl IntoIterator<Item = &'u str>) -> Result<()> {
        if self.services.is_none() {
            return Ok(());
        }
        let folder = self.notes_folder()?;
        BTreeSet::from_iter(units)
            .into_iter()
            .try_for_each(|unit| files::replace(&folder.join(unit), b"", 0o644))
    }

    /// Notes the kubelet if only a restart would make it serve its new certificate. `is_stale` may
    /// take seconds, so it is asked only if the answer matters.
    pub fn note_stale_kubelet(&self, is_stale: impl FnOnce() -> bool) -> Result<()> {
        let kubelet = units::KUBELET.name;
        if self.services.is_some() && !self.notes_folder()?.join(kubelet).exists() && is_stale() {
            info!("the kubelet still serves an old certificate");
            self.note([kubelet])?;
        }
        Ok(())
    }

    /// For changed units that need no restart.
    pub fn reload(&self) -> Result<()> {
        self.services.map_or(Ok(()), Services::reload)
    }

    /// Restarts every unit that was noted, by this run or by an earlier one.
    pub fn carry_out(&self) -> Result<()> {
        let Some(services) = self.services else {
            return Ok(());
        };
        let mut notes = files::entries(&self.notes_folder()?);
        notes.retain(|note| !files::name_of(note).starts_with('.'));
        // NeedDaemonReload misses a new file that hides a vendor's unit, as ours hides Flatcar's
        // etcd-member.service.
        if !notes.is_empty() {
            services.reload()?;
        }
        for note in notes {
            self.restart(services, &files::name_of(&note))?;
            std::fs::remove_file(&note).with_context(|| format!("removing {}", note.display()))?;
        }
        Ok(())
    }

    /// Services are ordered after glowplug's own unit, so waiting for one would never end.
    fn restart(&self, services: &dyn Services, name: &str) -> Result<()> {
        let action = match STARTED_BY_GLOWPLUG.iter().find(|unit| unit.name == name) {
            Some(unit) if !self.root.path(unit.path())?.exists() => {
                services.is_active(name).then_some(Action::Stop)
            }
            // This very run may be its child.
            Some(_) if name == units::FOLLOW.name => Some(Action::Start),
            Some(_) => {
                info!("starting {name}");
                Some(Action::Restart)
            }
            None if services.is_active(name) => {
                info!("restarting {name}");
                Some(Action::RestartIfActive)
            }
            None => None,
        };
        action.map_or(Ok(()), |action| services.control(action, name))
    }
}
