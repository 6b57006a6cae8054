//! Changes on a running machine what Ignition wrote at its first boot.
//!
//! `items` reads a config as the paths, units and keys that it produces. `Difference` compares two
//! configs, and `effects` says what it takes to make the difference true. Those three are pure, and
//! the server uses them to plan a rollout. `plan` then looks at the machine's own files.

mod accounts;
pub mod configs;
pub(crate) mod derived;
pub mod difference;
pub mod effects;
pub(crate) mod enablement;
mod held_back;
mod items;
mod kernel_arguments;
pub mod network;
pub mod os;
pub(crate) mod path_state;
mod paths;
pub(crate) mod plan;
pub(crate) mod restart;
mod ssh_keys;
