//! The rules by which Ignition refuses a config, warns about it, or is certain to fail while
//! applying it. `spec2::config` and `spec3::config` report violations to the config's `Problems`.

mod common;
mod disks;
mod nodes;
mod resources;
mod shared;
pub(super) mod spec2;
pub(super) mod spec3;
mod unit_file;
mod units;

pub use common::{clean_path, is_clean_path};
pub(super) use common::{distinct, require};
pub(super) use disks::tang_servers;
