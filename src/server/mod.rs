//! glowplug-server: one process, one cluster file, one state folder.
//!
//! `run::run` serves. An operator's commands, in `operator`, `overview`, `kubeconfig`, `adopt`,
//! `rollout` and `store::backup`, act on the folder's database, so no route changes anything for an operator.
//! What a machine boots is `provision`'s to say, and what it may be signed is `node`'s.

mod admission;
pub mod adopt;
mod architectures;
mod assets;
mod challenge;
pub mod details;
mod fleet;
mod http;
pub mod import;
pub mod inputs;
mod installs;
mod iso;
pub mod kubeconfig;
pub mod operator;
pub mod overview;
mod pxe;
mod rates;
pub mod reissue;
mod resolver;
pub mod rollout;
pub mod run;
mod shared;
mod signing;
pub mod store;
mod watch;
