//! The options of one run, as opposed to the node's settings.

use std::time::Duration;

use super::root::Root;

#[derive(Clone)]
pub struct Options {
    pub root: Root,
    pub force: bool,
    pub at_boot: bool,
    pub only_renews: bool,
    pub timeout: Duration,
}
