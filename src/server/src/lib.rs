//! glowplug-server: one process, one cluster file, one state folder.
//!
//! `run::run` serves. An operator's commands, in `approval`, `removal`, `rollout`, `restore`
//! and others, act on the folder's database, so no route changes anything for an operator.
//! Whether a change is safe is `cluster::guard`'s to say. What a machine boots is `provision`'s to say, and what it may be signed is `node`'s.

mod admission;
pub mod adopt;
pub mod approval;
mod assets;
mod challenge;
mod cluster_state;
mod deadlines;
pub mod details;
mod fleet;
mod http;
pub mod import;
pub mod inputs;
mod installs;
mod iso;
pub mod kubeconfig;
mod loader;
#[cfg(test)]
mod model;
pub mod node_settings;
pub mod overview;
pub mod preview;
mod pxe;
mod rates;
pub mod reissue;
pub mod removal;
mod reports;
mod resolver;
pub mod restore;
pub mod rollout;
pub mod run;
mod shared;
mod signing;
pub mod store;
mod watch;
