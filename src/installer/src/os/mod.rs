//! All that glowplug knows of each system that it installs, a folder for each.
//!
//! An install reaches a system through the trait `System`, by `named` or `of_image`; `render` and
//! `mirror` through `Provisioner`. A system says what is to be done; it chooses no disk and erases
//! nothing.

pub mod addition;
mod base_config;
mod cloud_init;
mod fedora_atomic;
mod fedora_coreos;
mod flatcar;
pub mod ignition_config;
pub mod outbound;
pub mod provisioner;
pub mod release;
pub mod setup;
pub mod system;

use anyhow::{Context, Result, bail};

use glowplug_base::text;

use crate::disk::gpt::Table;
use provisioner::{Netboot, Provisioner};
use system::System;

/// How glowplug installs a system, if it does, and how a cluster file provisions it, if it can.
type Listed = (
    Option<&'static dyn System>,
    Option<&'static dyn Provisioner>,
);

/// The first that knows an image is that image's system.
const ALL: &[Listed] = &[
    (Some(&flatcar::Flatcar), Some(&flatcar::Flatcar)),
    (
        Some(&fedora_coreos::FedoraCoreos),
        Some(&fedora_coreos::FedoraCoreos),
    ),
    (Some(&cloud_init::CloudInit), None),
    (None, Some(&fedora_atomic::FedoraAtomic)),
];
/// Whose releases are meant where no system is named.
pub const DEFAULT: &dyn System = &flatcar::Flatcar;
pub const DEFAULT_PROVISIONER: &dyn Provisioner = &flatcar::Flatcar;

pub fn systems() -> impl Iterator<Item = &'static dyn System> {
    ALL.iter().filter_map(|&(system, _)| system)
}

pub fn provisioners() -> impl Iterator<Item = &'static dyn Provisioner> {
    ALL.iter().filter_map(|&(_, provisioner)| provisioner)
}

pub fn netboots() -> impl Iterator<Item = &'static Netboot> {
    provisioners().filter_map(Provisioner::netboot)
}

/// The system that has this value of `--os`, or `DEFAULT`.
pub fn named(id: Option<&str>) -> Result<&'static dyn System> {
    let Some(id) = id.map(str::trim) else {
        return Ok(DEFAULT);
    };
    let known = || provisioners().filter_map(|own| Some((own.id(), own.netboot()?.system)));
    let found = known().find(|(own, _)| own.eq_ignore_ascii_case(id));
    found.map(|(_, system)| system).with_context(|| {
        let ids = Vec::from_iter(known().map(|(id, _)| id)).join(" or ");
        format!(
            "--os: the system {:?} is unknown; use {ids}",
            text::excerpt(id)
        )
    })
}

/// Fails on another system's version, where no system was named.
pub fn check_default_version(version: &str) -> Result<()> {
    let has_it = |own: &&dyn Provisioner| own.netboot().is_some_and(|it| (it.is_version)(version));
    match provisioners().find(has_it).map(Provisioner::id) {
        Some(id) if id != DEFAULT_PROVISIONER.id() => {
            bail!("{version} is a version of {id}; add --os {id}, or `os: {id}` to a cluster file")
        }
        _ => Ok(()),
    }
}

pub fn of_image(table: &Table) -> &'static dyn System {
    systems()
        .find(|system| system.is_image(table))
        .unwrap_or(DEFAULT)
}

/// The system that would take a disk with this table for its own.
pub fn installed_on(table: &Table) -> Option<&'static dyn System> {
    systems().find(|system| system.claims(table))
}
