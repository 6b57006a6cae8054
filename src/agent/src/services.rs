//! Restarts services after a change to a file that they read only when they start.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tracing::info;

use glowplug_base::sys::files;

use super::root::{RUNTIME_FOLDER, Root};
use crate::readiness;
use crate::systemd::systemctl::{Action, Services, Systemctl};
use crate::systemd::units;

/// The units that `glowplug node` writes, each with what to do when one of its files has changed.
/// Until the next boot, they start only if glowplug starts them.
const MANAGED_UNITS: [(units::Unit, Action); 9] = [
    (units::PORTS, Action::Start),
    (units::ETCD, Action::Restart),
    (units::APPLY, Action::Restart),
    (units::ETCD_BACKUP_TIMER, Action::Restart),
    (units::ETCD_DEFRAGMENT_TIMER, Action::Restart),
    (units::VIRTUAL_ADDRESS, Action::Restart),
    // `follow` is never restarted, because this run may be its child.
    (units::FOLLOW, Action::Start),
    // A restart of the socket would refuse connections. The socket starts the balancer.
    (units::BALANCER_SOCKET, Action::Start),
    (units::BALANCER, Action::RestartIfActive),
];

/// The pending restarts. Each is recorded on disk before the file changes, so that it still happens
/// if the run dies after the change.
#[derive(Clone, Copy)]
pub struct Restarts<'a> {
    root: &'a Root,
    /// `None` if no services run from these files. In that case nothing is recorded or restarted.
    services: Option<&'a dyn Services>,
}

pub fn has_services(root: &Root) -> bool {
    root.is_live() && Systemctl.is_running()
}

impl<'a> Restarts<'a> {
    pub fn new(root: &'a Root, services: Option<&'a dyn Services>) -> Self {
        Self { root, services }
    }

    /// Uses this machine's systemd, unless the files are under `--root` or systemd is not running.
    pub fn on_this_machine(root: &'a Root) -> Self {
        Self::new(root, has_services(root).then_some(&Systemctl))
    }

    fn markers_folder(&self) -> Result<PathBuf> {
        self.root.path(format!("{RUNTIME_FOLDER}/restart"))
    }

    /// Records that these units must be restarted.
    pub fn schedule<'u>(&self, units: impl IntoIterator<Item = &'u str>) -> Result<()> {
        if self.services.is_none() {
            return Ok(());
        }
        let folder = self.markers_folder()?;
        BTreeSet::from_iter(units)
            .into_iter()
            .try_for_each(|unit| files::replace(&folder.join(unit), b"", 0o644))
    }

    /// Schedules a restart of the kubelet if it would otherwise keep serving its old certificate.
    /// `is_stale` may take seconds, so it is called only if the answer matters.
    pub fn schedule_stale_kubelet(&self, is_stale: impl FnOnce() -> bool) -> Result<()> {
        let kubelet = units::KUBELET.name;
        if self.services.is_some() && !self.markers_folder()?.join(kubelet).exists() && is_stale() {
            info!("the kubelet still serves an old certificate");
            self.schedule([kubelet])?;
        }
        Ok(())
    }

    /// Holds the kubelet's restart back until it has stopped the old API server. A kubelet that starts
    /// kills a pod whose manifest is gone after two seconds, which cuts off the requests in flight.
    pub fn let_api_server_stop(&self) -> Result<()> {
        let kubelet = units::KUBELET.name;
        let is_running = (self.services).is_some_and(|services| services.is_active(kubelet));
        if self.root.is_live() && is_running && self.markers_folder()?.join(kubelet).exists() {
            info!("waiting for the old API server to stop");
            readiness::await_api_server_stop(self.root);
        }
        Ok(())
    }

    /// Reloads systemd, for changed units that need no restart.
    pub fn reload(&self) -> Result<()> {
        self.services.map_or(Ok(()), Services::reload)
    }

    /// Restarts every unit that this run or an earlier one recorded.
    pub fn carry_out(&self) -> Result<()> {
        let Some(services) = self.services else {
            return Ok(());
        };
        let mut markers = files::entries(&self.markers_folder()?);
        markers.retain(|marker| !files::name_of(marker).starts_with('.'));
        // Always reload, because systemd's NeedDaemonReload misses a new file that overrides a
        // vendor's unit, as glowplug's overrides Flatcar's etcd-member.service.
        if !markers.is_empty() {
            services.reload()?;
        }
        for marker in markers {
            self.restart(services, &files::name_of(&marker))?;
            std::fs::remove_file(&marker)
                .with_context(|| format!("removing {}", marker.display()))?;
        }
        Ok(())
    }

    /// Queues the restart without waiting. Services are ordered after glowplug's own unit, so
    /// waiting for one would deadlock.
    fn restart(&self, services: &dyn Services, name: &str) -> Result<()> {
        let action = match MANAGED_UNITS.iter().find(|(unit, _)| unit.name == name) {
            Some((unit, _)) if !self.root.path(unit.path())?.exists() => {
                services.is_active(name).then_some(Action::Stop)
            }
            Some((_, Action::Start)) => Some(Action::Start),
            Some((_, Action::Restart)) => {
                info!("starting {name}");
                Some(Action::Restart)
            }
            // At the first boot, containerd may be starting with its old files right now.
            _ if name == units::CONTAINERD => {
                info!("restarting {name}");
                Some(Action::Restart)
            }
            _ if services.is_active(name) => {
                info!("restarting {name}");
                Some(Action::RestartIfActive)
            }
            _ => None,
        };
        action.map_or(Ok(()), |action| services.control(action, name))
    }
}
