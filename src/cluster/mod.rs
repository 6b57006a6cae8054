//! The rules for changing a cluster, with no I/O.
//!
//! `settings` is the table of every key that a cluster file or a node's settings can have.

pub mod settings;
