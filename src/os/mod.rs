//! All that glowplug knows of each system that it installs, a folder for each.
//!
//! An install reaches a system through the trait `System`, by `DEFAULT` or `of_image`; `render` and
//! `mirror` through `Provisioner`. A system says what is to be done; it chooses no disk and erases
//! nothing.

pub mod addition;
mod cloud_init;
mod fedora_atomic;
mod flatcar;
pub mod ignition_config;
pub mod outbound;
pub mod provisioner;
pub mod release;
pub mod setup;
pub mod system;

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

pub fn of_image(table: &Table) -> &'static dyn System {
    systems()
        .find(|system| system.is_image(table))
        .unwrap_or(DEFAULT)
}

/// The system that would take a disk with this table for its own.
pub fn installed_on(table: &Table) -> Option<&'static dyn System> {
    systems().find(|system| system.claims(table))
}
