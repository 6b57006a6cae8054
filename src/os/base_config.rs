//! OEM's `base/base.ign`, over which Ignition merges the user's own config.

use anyhow::{Context, Result, ensure};

use crate::ignition::model::{Config, Node, Section, Storage, Systemd, Unit};
use crate::ignition::version::{self, Spec};
use crate::ignition::{self, merge, resource};
use crate::systemd::units;

#[derive(Default)]
pub struct BaseConfig {
    files: Vec<Node>,
    links: Vec<Node>,
    units: Vec<Unit>,
    /// Its arrays and filesystems.
    volumes: Storage,
}

impl BaseConfig {
    pub fn with_storage(volumes: Storage) -> Self {
        Self {
            volumes,
            ..Self::default()
        }
    }

    /// A merge is field by field, so no field is set that the user's own entry could inherit to its
    /// harm.
    pub fn add_file(&mut self, path: &str, contents: &[u8], mode: u32) {
        self.files
            .push(Node::file(path, mode, resource::plain(contents)));
    }

    pub fn add_unit(&mut self, unit: &units::Unit) {
        self.units.push(unit.into());
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.units.is_empty() && !self.volumes.has_devices()
    }

    pub fn add_link(&mut self, path: &str, target: &str) {
        self.links.push(Node::link(path, target));
    }

    /// The file, merged over the one that the image has.
    pub fn over(&self, present: Option<&[u8]>) -> Result<Vec<u8>> {
        let empty = Config::of_version("3.0.0");
        let mut config = present
            .map_or(Ok(empty), ignition::parse)
            .context("the image's own base.ign")?;
        let mut storage = (self.volumes.clone())
            .with(Storage::files, self.files.clone())
            .with(Storage::links, self.links.clone());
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
        let systemd = Systemd::default().with(Systemd::units, self.units.clone());
        let ours = Config::default()
            .with(Config::storage, storage)
            .with(Config::systemd, systemd);
        Ok(format!("{:#}", merge::merge(config, vec![ours])).into_bytes())
    }
}
