//! Finds the first thing that keeps a node from working. Each check leans on those before it, so
//! none runs after a broken one. Nothing is written, and nothing is signed.

mod finding;
mod network;
mod services;
mod trust;

use super::options::Options;
use super::settings::NodeSettings;
pub use finding::{Broken, Finding};
use finding::{Checked, CheckedNode};

type Check = fn(&CheckedNode<'_>) -> Checked;

const CHECKS: [(&str, Check); 8] = [
    ("clock", network::clock),
    ("DNS", network::dns),
    ("proxy", network::proxy),
    ("signer", trust::signer),
    ("certificates", trust::certificates),
    ("containerd", services::containerd),
    ("kubelet", services::kubelet),
    ("API server", services::api_server),
];

/// `tell` hears of each check that passes, as it does. Returns the name of the one that did not.
pub fn examine(
    settings: &NodeSettings,
    options: &Options,
    mut tell: impl FnMut(&str, Finding),
) -> Result<(), (&'static str, Broken)> {
    let patient = CheckedNode { settings, options };
    CHECKS.into_iter().try_for_each(|(name, check)| {
        tell(name, check(&patient).map_err(|broken| (name, broken))?);
        Ok(())
    })
}
