//! The media that a machine boots glowplug from.
//!
//! `initrd::build` makes the initramfs, and `iso` an image around it; `depmod` reads the module
//! tables, for the first and for PID 1. Nothing here needs root, loads a module or knows what is
//! installed.

pub mod boot_folder;
pub mod depmod;
pub mod grub;
pub mod initrd;
pub mod iso;
