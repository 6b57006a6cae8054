//! Configs for a first boot: Butane and Ignition JSON, read into one typed model, then checked,
//! merged and written. The entry point is `load::load`, which gives a `model::Config`.
//!
//! Nothing here changes the machine or fetches: a caller hands in what does. Only Butane's `local`
//! paths are read.

mod butane;
pub mod cloud_config;
mod credentials;
mod installer;
mod json;
pub mod load;
mod lookalike;
pub mod merge;
pub mod model;
mod problems;
mod references;
pub mod resolve;
pub mod resource;
mod schema;
mod schema2;
pub mod secrets;
#[cfg(test)]
mod tests;
mod typed;
mod url;
pub mod validate;
pub mod version;

pub use installer::{INSTALLER_PATH, INSTALLER_UNIT, is_installer};
pub use json::parse;
pub use model::Config;
pub use resource::MAX_CONFIG_BYTES;
