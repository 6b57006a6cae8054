//! Builds the media that a machine boots glowplug from.
//!
//! `initrd::build` creates the initramfs, and `iso` builds an ISO around it. `depmod` reads the
//! module tables, both for `initrd` and for PID 1. This module does not need root, load kernel
//! modules, or know which system is being installed.

pub mod boot_folder;
pub mod depmod;
pub mod grub;
pub mod initrd;
pub mod iso;
