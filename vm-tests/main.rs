//! glowplug in real machines. `vm-tests/run` builds what they boot.

mod failures;
mod hardware;
mod life;
mod machine;
mod matchbox;
mod network;
mod nodes;
mod power_loss;
mod rack;
mod rendered;
mod server;
mod storage;
// Each of the three test targets uses a part of it.
#[allow(dead_code)]
#[path = "../tests/support/mod.rs"]
mod support;
mod years;
