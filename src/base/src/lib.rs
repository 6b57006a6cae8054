//! The foundation for glowplug's other crates. This crate knows nothing about installing disks or
//! running clusters.

pub mod failure;
pub mod fetch;
pub mod hash;
pub mod mac;
pub mod pki;
pub mod sys;
pub mod text;
pub mod warnings;
pub mod yaml;
