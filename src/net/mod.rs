//! The network of a bare initramfs: DHCP on every port with a link, or what `ip=` says.
//!
//! `NetworkPlan::parse` reads the kernel arguments, and `bring_up` carries the plan out. Nothing
//! here loads a driver by itself, writes to a disk, or knows which system is installed.

mod addressing;
mod config;
mod dhcp;
pub mod dhcp_message;
mod monitor;
mod named_ports;
mod networkd;
pub mod plan;
pub mod ports;
mod setup;

pub use config::NetworkConfig;
pub use named_ports::Drivers;
pub use setup::{READY_FLAG, bring_up, foresee};
