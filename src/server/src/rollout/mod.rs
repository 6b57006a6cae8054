//! Brings installed machines to the cluster file, one at a time. `wanted` says what the file asks
//! of each, `start` has the guard plan the steps, and `turns` gives each machine its order and hears
//! how it went. The work itself is `glowplug upgrade`'s, on the node.

pub mod start;
pub mod turns;
pub(super) mod wanted;
