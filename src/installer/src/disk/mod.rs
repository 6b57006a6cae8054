//! Lists disks, finds what is using them and what they contain, and writes to them.
//!
//! `names::open` returns a `Target`, which only accepts writes to ranges that have been permitted.
//! This module knows nothing about operating systems, and does not decide what may be destroyed.

pub mod boot_medium;
mod btrfs;
pub mod choose;
pub mod erase;
pub mod footprint;
pub mod gpt;
pub mod holders;
mod identity;
pub mod inventory;
pub mod mark;
pub mod md;
pub mod names;
pub mod operations;
pub mod probe;
pub mod ranges;
pub mod selector;
mod signatures;
mod tables;
pub mod tag;
pub mod target;
mod udev_links;
pub mod uefi;
pub mod volume;
pub mod wipe;
pub mod writer;
