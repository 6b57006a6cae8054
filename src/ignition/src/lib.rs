//! Reads Butane and Ignition JSON into one typed model, and validates, merges and writes that
//! model. The entry point is `load::load`, which returns a `model::Config`.
//!
//! This crate never changes the machine or uses the network: callers pass in a function to fetch
//! with. The only files that it reads are Butane's `local` paths.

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
