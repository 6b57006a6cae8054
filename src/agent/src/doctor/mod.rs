//! Finds the first problem that keeps a node from working. Each check depends on the earlier ones,
//! so the first failure ends the run. Nothing is written, and no certificate is requested.

mod finding;
mod network;
mod services;
mod trust;

use glowplug_base::fetch::without_logins;
use glowplug_cluster::protocol::DoctorFailure;

use super::options::Options;
use super::settings::NodeSettings;
pub use finding::{Broken, Finding};
use finding::{CheckResult, CheckedNode};

type Check = fn(&CheckedNode<'_>) -> CheckResult;

const SIGNER: &str = "signer";

const CHECKS: [(&str, Check); 8] = [
    ("clock", network::clock),
    ("DNS", network::dns),
    ("proxy", network::proxy),
    (SIGNER, trust::signer),
    ("certificates", trust::certificates),
    ("containerd", services::containerd),
    ("kubelet", services::kubelet),
    ("API server", services::api_server),
];

/// Runs the checks in order, and calls `report` after each one that passes or is skipped. The error
/// has the name of the check that failed.
pub fn examine(
    settings: &NodeSettings,
    options: &Options,
    mut report: impl FnMut(&str, Finding),
) -> Result<(), (&'static str, Broken)> {
    let node = CheckedNode { settings, options };
    CHECKS.into_iter().try_for_each(|(name, check)| {
        report(name, check(&node).map_err(|broken| (name, broken))?);
        Ok(())
    })
}

/// Runs the checks that every node of a fleet can repeat regularly. That leaves out the signer,
/// which each poll reaches anyway.
pub fn routine(settings: &NodeSettings, options: &Options) -> Option<DoctorFailure> {
    let node = CheckedNode { settings, options };
    let mut checks = CHECKS.into_iter().filter(|(name, _)| *name != SIGNER);
    let (name, broken) = checks.find_map(|(name, check)| Some((name, check(&node).err()?)))?;
    Some(DoctorFailure {
        check: name.to_owned(),
        cause: without_logins(&broken.cause),
        remedy: without_logins(&broken.remedy),
    })
}
