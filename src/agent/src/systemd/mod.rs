//! What glowplug knows of systemd: the texts of its `units`, `calendar` expressions, and
//! `systemctl`. Each file is an entry point.
//! Only `systemctl` touches the machine, and nothing here decides which unit is to be restarted.

pub mod calendar;
pub mod systemctl;
pub mod units;
