//! The binary against real peers. `tests/run` installs them and names the binary to test.

mod add_ons;
mod authority;
mod controllers;
mod coreos;
mod disk_choice;
mod doctor;
mod download;
mod etcd;
mod failover;
mod faults;
mod first_boot;
mod first_downloads;
mod first_install;
mod install;
mod interruption;
mod iso;
mod keeps;
mod kubelet;
mod limits;
mod manual;
mod mirror;
mod node;
mod old_disks;
mod other_systems;
mod overlap;
mod packaging;
mod production;
mod protections;
mod refusal;
mod rehearsal;
mod render;
mod renewal;
mod server;
mod settings;
mod signature;
mod snippets;
// Each of the three test targets uses a part of it.
#[allow(dead_code)]
#[path = "../support/mod.rs"]
mod support;
mod system_config;
mod translate;
mod upgrade;
mod used_disks;
mod validation;
