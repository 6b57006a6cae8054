//! The rules for changing a cluster. This crate does no I/O.
//!
//! - `settings` is the table of every key that a cluster file or a node's settings can have.
//! - `lifecycle` and `etcd_copy` are the state machines of a machine and of its etcd data.
//! - `running` describes what the cluster runs now, and what the cluster file asks for.
//! - `guard` checks an action against that description. Only an approved action can be carried out.
//! - `kube` has Kubernetes's rules for names and values, and generates its config files.
//! - `protocol` defines the messages between a node and the server.

pub mod diagnostics;
pub mod etcd_copy;
pub mod guard;
pub mod identity;
pub mod kube;
pub mod lifecycle;
pub mod node_task;
pub mod protocol;
pub mod rotation;
pub mod running;
pub mod settings;
pub mod turn;
