//! Speaks Redfish to the machines' BMCs.
//!
//! `connection` is HTTP, and `system`, `boot` and `virtual_media` are Redfish with each vendor's
//! quirks. None of those knows of the database. `access` joins them to a machine of the cluster, and
//! gives out the only handle that can change anything, once the BMC is known to be that machine's.

pub mod access;
mod boot;
pub mod connection;
pub mod system;
pub(crate) mod upkeep;
mod virtual_media;

pub use system::Power;
