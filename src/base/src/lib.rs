//! What every other crate of glowplug builds on. Nothing here knows about disks or clusters.

pub mod failure;
pub mod fetch;
pub mod hash;
pub mod mac;
pub mod pki;
pub mod sys;
pub mod text;
pub mod yaml;
