//! The rules for changing a cluster, with no I/O.
//!
//! - `settings` is the table of every key that a cluster file or a node's settings can have.
//! - `lifecycle` and `etcd_copy` are the states of a machine and of its etcd data.
//! - `running` describes what the cluster runs now, and what the cluster file wants.
//! - `guard` judges an action against that. Only what it approves can be carried out.
//! - `kube` has Kubernetes's rules for names and values, and the files that it reads.
//! - `protocol` is what a node and the server say to each other.

pub mod etcd_copy;
pub mod guard;
pub mod identity;
pub mod kube;
pub mod lifecycle;
pub mod protocol;
pub mod running;
pub mod settings;
