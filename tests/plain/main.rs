//! The binary's planning: no root, no peers and no network.

mod add_ons;
mod addresses;
mod api_access;
mod coreos;
mod dry_run;
mod fleet;
mod hardware;
mod init;
mod manual;
mod production;
mod releases;
mod render;
mod settings;
mod ssh_keys;
mod stored;
// Each of the three test targets uses a part of it.
#[allow(dead_code)]
#[path = "../support/mod.rs"]
mod support;
mod translate;
