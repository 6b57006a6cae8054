//! glowplug's interface to systemd: `units` holds the unit files, `calendar` validates calendar
//! events, and `systemctl` controls services. Each module is used directly.
//!
//! Only `systemctl` changes the machine. The callers decide which units to restart.

pub mod calendar;
pub mod systemctl;
pub mod units;
