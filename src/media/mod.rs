//! The media that a machine boots glowplug from.
//!
//! `initrd::build` makes the initramfs; `depmod` reads the module tables, for it and for PID 1.
//! Nothing here needs root, loads a module or knows what is installed.

pub mod depmod;
pub mod initrd;
