//! What an install adds to the first boot, as an Ignition config over which the user's is merged.

use anyhow::{Context, Result, ensure};

use glowplug_ignition::model::{Config, Json, Node, Section, Storage, Systemd, Unit};
use glowplug_ignition::version::{self, Spec};
use glowplug_ignition::{merge, resource};

use super::ignition_config::joined;
use super::setup::Setup;

#[derive(Default)]
pub struct BaseConfig {
    pub files: Vec<Node>,
    pub links: Vec<Node>,
    pub units: Vec<Unit>,
    /// Its arrays and filesystems.
    volumes: Storage,
}

impl BaseConfig {
    /// `first` are the paths and texts of the system's own files.
    pub fn new(first: Vec<(String, String)>, setup: &Setup) -> Self {
        let mut base = Self {
            units: setup.units.iter().map(Unit::from).collect(),
            volumes: setup.storage.clone(),
            ..Self::default()
        };
        for (path, text) in first {
            base.add_file(&path, text.as_bytes(), 0o644);
        }
        for (path, contents, mode) in &setup.files {
            base.add_file(path, contents, *mode);
        }
        base
    }

    /// A merge is field by field, so no field is set that the user's own entry could inherit to its
    /// harm.
    fn add_file(&mut self, path: &str, contents: &[u8], mode: u32) {
        self.files
            .push(Node::file(path, mode, resource::plain(contents)));
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.units.is_empty() && !self.volumes.has_devices()
    }

    fn config(&self) -> Config {
        let storage = (self.volumes.clone())
            .with(Storage::files, self.files.clone())
            .with(Storage::links, self.links.clone());
        let systemd = Systemd::default().with(Systemd::units, joined(self.units.clone()));
        Config::default()
            .with(Config::storage, storage)
            .with(Config::systemd, systemd)
    }

    /// For a system that reads one config only: this, with the user's merged over it.
    pub fn under(&self, given: Option<&[u8]>) -> Result<Vec<u8>> {
        let mut ours = self.config();
        ours.ignition = Config::of_version("3.0.0").ignition;
        let mut users = Vec::new();
        if let Some(bytes) = given {
            let config = glowplug_ignition::parse(bytes)?;
            // A replacement would take the place of the merged whole.
            if config.ignition.config.replace.is_blank() {
                users.push(config);
            } else {
                ours.ignition.config.merge.push(resource::plain(bytes));
            }
        }
        Ok(merge::merge(ours, users).to_string().into_bytes())
    }

    /// For one that reads a base config beside the user's: this, merged over the image's own.
    pub fn over(&self, present: Option<&[u8]>) -> Result<Vec<u8>> {
        let empty = Config::of_version("3.0.0");
        let mut config = present
            .map_or(Ok(empty), glowplug_ignition::parse)
            .context("the image's own base.ign")?;
        let mut ours = self.config();
        let storage = &mut ours.storage;
        if version::of(&config)? == Spec::Legacy {
            ensure!(
                config.given(Config::ignition).is_some(),
                "the image's own base.ign is of Ignition spec 1"
            );
            ensure!(
                !storage.has_devices(),
                "the image's own base.ign is of Ignition spec 2, so ROOT cannot be mirrored"
            );
            // Spec 2 has the same fields from 2.1 on, but each file names its filesystem.
            if config.ignition.version.as_deref() == Some("2.0.0") {
                config.ignition.version = Some("2.1.0".to_owned());
            }
            for node in storage.files.iter_mut().chain(&mut storage.links) {
                node.set(Node::filesystem, "root");
            }
        }
        Ok(format!("{:#}", merge::merge(config, vec![ours])).into_bytes())
    }
}
