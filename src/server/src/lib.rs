//! glowplug-server: one process, one cluster file, one state folder.
//!
//! `run::run` starts the server. An operator's commands (`approval`, `removal`, `rollout`, `restore`
//! and others) work directly on the state folder's database, so the server has no HTTP route by
//! which an operator changes anything.
//!
//! Other crates make three decisions: `glowplug_cluster::guard` decides whether a change is safe,
//! `glowplug_provision` what a machine boots, and `glowplug_agent` which certificates a node needs.

mod admission;
pub mod adopt;
pub mod approval;
mod assets;
pub mod backup;
pub mod bmc;
mod challenge;
mod cluster_state;
mod deadlines;
pub mod details;
pub mod diagnostics;
pub mod first_file;
mod fleet;
pub mod health;
mod heartbeat;
mod http;
pub mod import;
pub mod inputs;
mod installs;
mod iso;
pub mod jobs;
pub mod kubeconfig;
mod loader;
#[cfg(test)]
mod model;
pub mod node_settings;
pub mod overview;
pub mod power;
pub mod preview;
mod pruning;
mod pxe;
mod rates;
pub mod reissue;
pub mod removal;
mod reports;
mod resolver;
pub mod restore;
pub mod rollout;
pub mod rotation;
pub mod run;
mod shared;
mod signing;
pub mod store;
mod watch;
