//! Writes a plan's programs and files. Each file is saved in the journal before it changes.

use std::path::Path;

use anyhow::Result;
use tracing::info;

use glowplug_base::sys::files;

use super::journal::Journal;
use super::plan::UpgradePlan;
use super::programs::{self, Replacement};
use crate::desired::Desired;
use crate::host::{Host, RunningNode};
use crate::options::Options;
use crate::record;
use crate::services::Restarts;
use crate::settings::DEFAULT_PATH;
use crate::settings::downloads::{INSTALLED_PATH, Program};
use crate::system::restart;
use crate::systemd::units;

pub struct Installer<'a> {
    pub host: &'a dyn Host,
    pub desired: &'a Desired<'a>,
    pub plan: &'a UpgradePlan,
    pub options: &'a Options,
    /// Where the node keeps its settings, if not at the usual path under the root.
    pub config: Option<&'a Path>,
    /// The settings to store, or `None` if the node's settings file already holds them.
    pub new_settings: Option<&'a [u8]>,
}

impl Installer<'_> {
    pub fn restarts(&self) -> Restarts<'_> {
        let services = self.node_to_restart().map(|node| node.services());
        Restarts::new(&self.options.root, services)
    }

    /// Nothing restarts before a reboot, because the new files may work only after it.
    fn node_to_restart(&self) -> Option<&dyn RunningNode> {
        let node = self.host.running_node();
        node.filter(|_| !self.plan.system.effects.reboots())
    }

    /// Installs everything except etcd's programs, and restarts the affected services without
    /// waiting. Returns the units that were restarted for the system's new config.
    pub fn install_all_but_etcd(&self, journal: &mut Journal) -> Result<Vec<String>> {
        let (change, restarts) = (&self.plan.change, self.restarts());
        // glowplug is replaced first, because new units may run commands that the old glowplug
        // lacks.
        self.replace(self.plan.glowplug.as_slice(), None, journal)?;
        if self.plan.glowplug.is_some() {
            // These units run glowplug for as long as the machine is up.
            let daemons = [units::BALANCER, units::VIRTUAL_ADDRESS];
            journal.save(daemons.map(|unit| (unit.path(), Some(unit.name))))?;
            restarts.schedule(daemons.map(|unit| unit.name))?;
        }
        self.refresh_units(journal)?;
        let (system, root) = (&self.plan.system, &self.options.root);
        let running_node = self.host.running_node();
        if running_node.is_some() && !system.effects.units.is_empty() {
            system.prepare_rollback(journal)?;
        }
        if let Some(node) = self.node_to_restart() {
            restart::before_writing(&system.effects, node, root)?;
        }
        system.write(running_node, root, journal)?;
        self.install(Program::Cni, None, journal)?;
        self.install(Program::Kubelet, Some(units::KUBELET.name), journal)?;
        let paths: Vec<_> = change.paths().collect();
        if !paths.is_empty() {
            info!("writing {} file(s)", paths.len());
            journal.save(paths)?;
        }
        change.carry_out(self.desired, self.options, restarts)?;
        let Some(node) = self.node_to_restart() else {
            return Ok(Vec::new());
        };
        restarts.schedule_stale_kubelet(|| node.kubelet_is_stale(self.desired))?;
        let restarted = restart::after_writing(&system.effects, node, root)?;
        restarts.carry_out().map(|()| restarted)
    }

    /// Installs etcd's programs, but does not restart etcd.
    pub fn install_etcd(&self, journal: &mut Journal) -> Result<()> {
        self.install(Program::Etcd, None, journal)
    }

    /// Stores the settings. After this, the upgrade can no longer be rolled back.
    pub fn commit(&self, journal: &mut Journal) -> Result<()> {
        self.store_settings(journal)?;
        journal.forget_files()
    }

    pub fn store_settings(&self, journal: &mut Journal) -> Result<()> {
        let root = &self.options.root;
        let mut installed = programs::installed(root);
        for staged in &self.plan.programs {
            installed.insert(staged.program.key().to_owned(), staged.cache_path.clone());
        }
        journal.save([(INSTALLED_PATH, None)])?;
        let record = serde_json::to_vec(&installed)?;
        files::refresh(&root.entry(INSTALLED_PATH)?, &record, 0o644)?;
        if let Some(settings) = self.new_settings {
            let path = record::config_path(self.config, root)?;
            match self.config {
                Some(_) => journal.save_outside_root(&path)?,
                None => journal.save([(DEFAULT_PATH, None)])?,
            }
            files::refresh(&path, settings, 0o600)?;
        }
        Ok(())
    }

    fn refresh_units(&self, journal: &mut Journal) -> Result<()> {
        let (units, root) = (&self.plan.units, &self.options.root);
        if units.is_empty() {
            return Ok(());
        }
        info!("refreshing {} systemd unit(s)", units.len());
        journal.save(units.iter().map(|unit| (&unit.path, unit.restarts)))?;
        let restarts = self.restarts();
        restarts.schedule(units.iter().filter_map(|unit| unit.restarts))?;
        root.put(units, root.draft(units)?)?;
        restarts.reload()
    }

    fn install(
        &self,
        program: Program,
        unit: Option<&'static str>,
        journal: &mut Journal,
    ) -> Result<()> {
        for staged in &self.plan.programs {
            if staged.program == program && !staged.files.is_empty() {
                info!("installing the new {}", program.key());
                self.restarts().schedule(unit)?;
                self.replace(&staged.files, unit, journal)?;
            }
        }
        Ok(())
    }

    fn replace(
        &self,
        replacements: &[Replacement],
        unit: Option<&'static str>,
        journal: &mut Journal,
    ) -> Result<()> {
        for Replacement { staged, target } in replacements {
            journal.save([(target, unit)])?;
            files::copy(staged, &self.options.root.entry(target)?, 0o755, None)?;
        }
        Ok(())
    }
}
