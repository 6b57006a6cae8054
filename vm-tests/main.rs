//! glowplug in real machines. `vm-tests/run` builds what they boot.

mod air_gap;
mod arm64;
mod bmc;
mod bonds;
mod changes;
mod cluster;
mod coreos;
mod departures;
mod disaster;
mod failures;
mod hardware;
mod ipv6;
mod kexec;
mod life;
mod machine;
mod matchbox;
mod media;
mod network;
mod nodes;
mod outage;
mod power_loss;
mod rack;
mod ready;
mod relay;
mod rendered;
mod rotation;
mod secure_boot;
mod server;
mod site;
mod storage;
// Each of the three test targets uses a part of it.
#[allow(dead_code)]
#[path = "../tests/support/mod.rs"]
mod support;
mod years;
