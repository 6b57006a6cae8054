//! Everything that glowplug knows about the operating systems that it installs, with one folder for
//! each system.
//!
//! An install uses a system through the `System` trait, and finds it with `named` or `of_image`.
//! `render` and `mirror` use the `Provisioner` trait. A system only describes what must be done: it
//! never chooses or erases a disk.

pub mod addition;
mod base_config;
mod cloud_init;
pub mod containerd;
mod fedora_atomic;
mod fedora_coreos;
mod flatcar;
mod grub_variables;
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

/// A system's installer support and its cluster-file support. Either may be absent.
type Listed = (
    Option<&'static dyn System>,
    Option<&'static dyn Provisioner>,
);

/// Every supported system. An image belongs to the first system that recognises it.
const ALL: &[Listed] = &[
    (Some(&flatcar::Flatcar), Some(&flatcar::Flatcar)),
    (
        Some(&fedora_coreos::FedoraCoreos),
        Some(&fedora_coreos::FedoraCoreos),
    ),
    (Some(&cloud_init::CloudInit), None),
    (None, Some(&fedora_atomic::FedoraAtomic)),
];
/// The system that is installed if the user names none.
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

/// Returns how `system` is booted over the network, if a cluster file can provision it.
pub fn netboot_of(system: &dyn System) -> Option<&'static Netboot> {
    netboots().find(|netboot| netboot.system.name() == system.name())
}

/// Returns each value of `--os`, with its system.
fn choices() -> impl Iterator<Item = (&'static str, &'static dyn System)> {
    provisioners().filter_map(|provisioner| Some((provisioner.id(), provisioner.netboot()?.system)))
}

fn choices_text() -> String {
    Vec::from_iter(choices().map(|(id, _)| id)).join(" or ")
}

/// The help text of `--os`.
pub fn option_help() -> String {
    let (choices, default) = (choices_text(), DEFAULT_PROVISIONER.id());
    format!("Operating system: {choices} [default: {default}]")
}

/// Returns the system for a value of `--os`, or `DEFAULT` if there is no value.
pub fn named(id: Option<&str>) -> Result<&'static dyn System> {
    let Some(id) = id.map(str::trim) else {
        return Ok(DEFAULT);
    };
    let choice = choices().find(|(known_id, _)| known_id.eq_ignore_ascii_case(id));
    choice.map(|(_, system)| system).with_context(|| {
        format!(
            "--os: the system {:?} is unknown; use {}",
            text::excerpt(id),
            choices_text()
        )
    })
}

/// Fails if `version` belongs to a system other than the default. Call this when the user has named
/// no system.
pub fn check_default_version(version: &str) -> Result<()> {
    let has_version = |provisioner: &&dyn Provisioner| {
        provisioner
            .netboot()
            .is_some_and(|netboot| (netboot.is_version)(version))
    };
    match provisioners().find(has_version).map(Provisioner::id) {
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

/// Returns the system that would treat a disk with this table as its own.
pub fn installed_on(table: &Table) -> Option<&'static dyn System> {
    systems().find(|system| system.claims(table))
}
