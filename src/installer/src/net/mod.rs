//! Sets up the network in a bare initramfs: either what `ip=` specifies, or DHCP and IPv6 on every
//! port that has a link.
//!
//! `NetworkPlan::parse` reads the kernel arguments, and `bring_up` applies the plan. This module
//! does not load drivers itself, write to disks, or know which system is being installed.

pub mod addressing;
pub mod advertisement;
pub mod assignment;
pub mod bond;
mod bonding;
pub mod client_id;
mod config;
mod dhcp;
pub mod dhcp6_message;
pub mod dhcp_message;
mod domain_list;
mod ip_fields;
mod ipv6;
mod keyfiles;
mod leases;
mod link;
mod monitor;
mod named_ports;
mod networkd;
pub mod new_cards;
pub mod plan;
pub mod ports;
mod profiles;
mod setup;
pub mod syntax;

pub use config::NetworkConfig;
pub use leases::release_leases;
pub use monitor::READY_FLAG;
pub use named_ports::{Bonded, Drivers};
pub use setup::{bring_up, predict, start};
