//! Disks: which there are, what holds them, what is on them, and writing to them.
//!
//! `names::open` gives a `Target`, which takes only the writes that it has been permitted. Nothing
//! here knows an operating system, or decides what may be destroyed.

pub mod acts;
mod btrfs;
pub mod choose;
pub mod footprint;
pub mod gpt;
pub mod holders;
mod identity;
pub mod inventory;
pub mod mark;
pub mod md;
pub mod medium;
pub mod names;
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
