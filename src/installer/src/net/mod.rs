//! The network of a bare initramfs: DHCP and IPv6 on every port with a link, or what `ip=` says.
//!
//! `NetworkPlan::parse` reads the kernel arguments, and `bring_up` carries the plan out. Nothing
//! here loads a driver by itself, writes to a disk, or knows which system is installed.

pub mod addressing;
pub mod advertisement;
pub mod assignment;
pub mod bond;
mod bonding;
mod config;
mod dhcp;
pub mod dhcp6_message;
pub mod dhcp_message;
mod domain_list;
mod ip_fields;
mod ipv6;
mod keyfiles;
mod link;
mod monitor;
mod named_ports;
mod networkd;
pub mod plan;
pub mod ports;
mod profiles;
mod setup;
pub mod words;

pub use config::NetworkConfig;
pub use monitor::READY_FLAG;
pub use named_ports::{Bonded, Drivers};
pub use setup::{bring_up, foresee, start};
