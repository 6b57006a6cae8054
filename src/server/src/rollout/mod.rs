//! Rolls the cluster file out to installed machines. `wanted` computes each
//! machine's desired config, `start` has the guard plan the steps, `progress` sends each machine its
//! order and records the result, and `status` describes how far it has got. The upgrade itself is
//! done by `glowplug upgrade` on the node.

mod groups;
mod obstacles;
pub mod progress;
pub mod start;
pub mod status;
mod system;
pub(super) mod wanted;
