//! A controller's member of etcd. `join` and `snapshot` change it, through etcd's own programs;
//! `cluster` only looks, and `membership` has the rules. All know the member from its environment
//! file, not from the settings.

pub mod cluster;
pub mod join;
pub mod local;
pub mod membership;
mod origin;
pub mod snapshot;
