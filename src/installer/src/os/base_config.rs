//! The Ignition config that holds what an install adds to the first boot. The user's config is
//! merged over it.

use anyhow::{Context, Result, ensure};

use glowplug_ignition::model::{Config, Json, Node, Section, Storage, Systemd, Unit};
use glowplug_ignition::version::{self, Spec};
use glowplug_ignition::{merge, resource};

use super::setup::Setup;

#[derive(Default)]
pub struct BaseConfig {
    pub files: Vec<Node>,
    pub links: Vec<Node>,
    pub units: Vec<Unit>,
    /// The RAID arrays and filesystems that the first boot creates.
    volumes: Storage,
}

impl BaseConfig {
    /// `system_files` holds the path and text of each file that this system needs besides those in
    /// `setup`.
    pub fn new(system_files: Vec<(String, String)>, setup: &Setup) -> Self {
        let mut base = Self {
            units: setup.units.iter().map(Unit::from).collect(),
            volumes: setup.storage.clone(),
            ..Self::default()
        };
        for (path, text) in system_files {
            base.add_file(&path, text.as_bytes(), 0o644);
        }
        for (path, contents, mode) in &setup.files {
            base.add_file(path, contents, *mode);
        }
        base
    }

    /// Ignition merges entries field by field. So this sets no field that would do harm if the
    /// user's entry for the same path inherited it.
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
        let systemd = Systemd::default().with(Systemd::units, self.units.clone());
        Config::default()
            .with(Config::storage, storage)
            .with(Config::systemd, systemd)
    }

    /// Returns this config with the user's merged over it, for a system that reads only one config.
    pub fn merged_under(&self, user_config: Option<&[u8]>) -> Result<Vec<u8>> {
        let mut base = self.config();
        base.ignition = Config::of_version("3.0.0").ignition;
        let mut overlays = Vec::new();
        if let Some(bytes) = user_config {
            let config = glowplug_ignition::parse(bytes)?;
            // If a config with `replace` were merged in here, Ignition would replace the base
            // config too. So such a config is embedded as a child instead.
            if config.ignition.config.replace.is_blank() {
                overlays.push(config);
            } else {
                base.ignition.config.merge.push(resource::plain(bytes));
            }
        }
        Ok(merge::merge(base, overlays).to_string().into_bytes())
    }

    /// Returns this config merged over the image's `base.ign`, for a system that reads a base
    /// config as well as the user's.
    pub fn merged_over(&self, image_config: Option<&[u8]>) -> Result<Vec<u8>> {
        let empty = Config::of_version("3.0.0");
        let mut config = image_config
            .map_or(Ok(empty), glowplug_ignition::parse)
            .context("the image's own base.ign")?;
        let mut base = self.config();
        let storage = &mut base.storage;
        if version::of(&config)? == Spec::Legacy {
            ensure!(
                config.if_present(Config::ignition).is_some(),
                "the image's own base.ign uses Ignition spec 1"
            );
            ensure!(
                !storage.has_devices(),
                "the image's own base.ign uses Ignition spec 2, so ROOT cannot be mirrored"
            );
            // From 2.1 on, spec 2 has the same fields as spec 3, except that each file names its
            // filesystem.
            if config.ignition.version.as_deref() == Some("2.0.0") {
                config.ignition.version = Some("2.1.0".to_owned());
            }
            for node in storage.files.iter_mut().chain(&mut storage.links) {
                node.set(Node::filesystem, "root");
            }
        }
        Ok(format!("{:#}", merge::merge(config, vec![base])).into_bytes())
    }
}
