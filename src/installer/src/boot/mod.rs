//! Runs as PID 1 of a PXE initramfs, and handles mounts, modules, the clock, the kernel arguments
//! and Typhoon's install profile.
//!
//! `init::run` is the entry point, and never returns. This folder works out what to install, and
//! leaves every write to a disk to `install`. It runs no shell.

pub mod arguments;
mod clock;
mod console;
mod free_memory;
pub mod init;
mod installer;
mod inventory;
pub mod medium;
pub mod modules;
pub mod option_names;
pub mod profile;
pub mod script;
pub mod server_arguments;
pub mod typos;
pub mod wipe;
