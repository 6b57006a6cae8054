//! What `upgrade` and `follow` ask of the machine that they run on. The node's files are not part
//! of it: they go through `Root`. Nor are certificates and downloads, whose sources the settings name.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustls::pki_types::CertificateDer;

use glowplug_base::sys::wait::Clock;
use glowplug_cluster::etcd_copy::EtcdHealth;
use glowplug_cluster::kube::version::Version;
use glowplug_cluster::protocol::{Limits, Poll, PollResponse, Source};

use super::api::{Api, User};
use super::desired::Desired;
use super::settings::NodeSettings;
use super::upgrade::events::UpgradeEvent;
use crate::systemd::systemctl::Services;

/// One run of `glowplug upgrade`.
#[derive(Clone)]
pub struct UpgradeRequest {
    /// The new settings.
    pub path: PathBuf,
    /// Where the node keeps its settings, if not at the usual path under the root.
    pub config: Option<PathBuf>,
    /// Where to get downloads instead, by their paths in a cache.
    pub cached: BTreeMap<String, Source>,
    pub limits: Limits,
    pub reboots: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChildEnd {
    Succeeded,
    Failed,
    /// A signal ended it, so it had no chance to go back.
    Killed,
}

pub trait Host: Clock {
    /// The file of the glowplug that is running.
    fn own_program(&self) -> PathBuf;

    /// Runs a program with `--version`.
    fn program_version(&self, program: &Path) -> Result<Version>;

    /// One try. Returns nothing if the settings name no glowplug-server.
    fn poll_server(
        &self,
        settings: &NodeSettings,
        name: &str,
        poll: &Poll,
    ) -> Result<Option<PollResponse>>;

    /// Runs `program upgrade` to completion, and passes each event that the child reports to
    /// `on_event`. While the child reports nothing, `on_event` gets `None` about once a second. The
    /// child writes its log to this process's standard error.
    fn run_upgrade(
        &self,
        program: &Path,
        request: &UpgradeRequest,
        on_event: &mut dyn FnMut(Option<UpgradeEvent>),
    ) -> Result<ChildEnd>;

    /// Nothing under `--root`, where no service runs from the node's files.
    fn running_node(&self) -> Option<&dyn RunningNode>;
}

/// What runs from the node's files, and the cluster that it belongs to.
pub trait RunningNode {
    fn services(&self) -> &dyn Services;

    /// As that user's kubeconfig reaches it at this moment.
    fn api(&self, user: User) -> Result<Box<dyn Api + '_>>;

    /// The certificate that is served at an HTTPS URL, whether or not it can be trusted.
    fn served_certificate(&self, url: &str) -> Result<CertificateDer<'static>>;

    /// Whether only a restart would make the kubelet serve its present certificate.
    fn kubelet_is_stale(&self, desired: &Desired<'_>) -> bool;

    /// Whether this controller's member can read through a quorum.
    fn etcd_is_healthy(&self) -> bool;

    /// The same, with the number of voting members that it knows of.
    fn etcd_health(&self) -> EtcdHealth;

    /// The version that this controller's member is running.
    fn etcd_version(&self) -> Result<Version>;

    /// Fails if etcd would lose its quorum while this controller's member is away.
    fn check_etcd_can_spare_member(&self) -> Result<()>;

    fn snapshot_etcd(&self, path: &Path) -> Result<()>;
}
