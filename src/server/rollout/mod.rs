//! Brings installed machines to the cluster file, one at a time. `wanted` says what the file asks
//! of each, `plan` checks and orders the steps, and `turns` gives each its order and hears how it
//! went. The work itself is `glowplug upgrade`'s, on the node.

pub mod plan;
pub mod turns;
pub(super) mod wanted;
