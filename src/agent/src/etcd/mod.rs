//! Manages a controller's etcd member.
//!
//! `join` changes the cluster's membership, `snapshot` backs up and restores, `defragment` frees
//! space, `cluster` only reads, and `membership`, `alarm` and `space` hold the rules. They talk to
//! etcd through `gateway`, and run etcd's programs only for snapshots. All of them take the
//! member's configuration from etcd's environment file, not from the node's settings.

pub mod alarm;
pub mod cluster;
mod database;
pub mod defragment;
pub(crate) mod gateway;
pub mod join;
pub mod local;
pub mod membership;
mod origin;
pub mod snapshot;
mod snapshot_tool;
mod space;
pub mod transfer;
