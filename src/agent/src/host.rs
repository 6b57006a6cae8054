//! The operations that `upgrade` and `follow` need from the machine that they run on. The node's
//! files go through `Root` instead, and certificates and downloads come from the sources in the
//! settings.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use rustls::pki_types::CertificateDer;

use glowplug_base::sys::wait::Clock;
use glowplug_cluster::etcd_copy::EtcdHealth;
use glowplug_cluster::kube::version::Version;
use glowplug_cluster::protocol::{Limits, Poll, PollResponse, Source};
use glowplug_cluster::turn::Turn;

use super::api::{Api, User};
use super::desired::Desired;
use super::settings::NodeSettings;
use super::upgrade::events::UpgradeEvent;
use crate::system::network::NetworkFiles;
use crate::systemd::systemctl::Services;

/// One run of `glowplug upgrade`.
#[derive(Clone, Default)]
pub struct UpgradeRequest {
    /// The file with the new settings.
    pub path: PathBuf,
    /// Where the node keeps its settings, if not at the usual path under the root.
    pub config: Option<PathBuf>,
    /// Alternative sources for downloads, keyed by each download's path in the server's cache.
    pub cached: BTreeMap<String, Source>,
    pub limits: Limits,
    pub reboots: bool,
    /// The changes to the operating system. `follow` leaves this empty, and its child fetches it.
    pub turn: Turn,
    /// The files for `turn.network`.
    pub network_files: Option<NetworkFiles>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChildEnd {
    Succeeded,
    Failed,
    /// A signal killed the child, so it had no chance to roll back.
    Killed,
}

pub trait Host: Clock {
    /// The path of the running glowplug executable.
    fn running_program(&self) -> PathBuf;

    /// Runs a program with `--version`.
    fn program_version(&self, program: &Path) -> Result<Version>;

    /// Polls glowplug-server once. Returns `None` if the settings name no server.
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

    /// Returns `None` under `--root`, where no service runs from the node's files.
    fn running_node(&self) -> Option<&dyn RunningNode>;
}

/// The services that run from the node's files, and the cluster that the node belongs to.
pub trait RunningNode {
    fn services(&self) -> &dyn Services;

    /// Runs one of the operating system's own programs, and returns what it prints.
    fn run(&self, command: &mut Command, timeout: Duration) -> Result<String>;

    /// Opens the API with that user's current kubeconfig.
    fn api(&self, user: User) -> Result<Box<dyn Api + '_>>;

    /// The certificate that is served at an HTTPS URL, whether or not it can be trusted.
    fn served_certificate(&self, url: &str) -> Result<CertificateDer<'static>>;

    /// Whether only a restart would make the kubelet serve its present certificate.
    fn kubelet_is_stale(&self, desired: &Desired<'_>) -> bool;

    /// Whether this controller's member can read through a quorum.
    fn etcd_is_healthy(&self) -> bool;

    /// Fails if etcd has an alarm, and therefore refuses writes.
    fn check_no_etcd_alarm(&self) -> Result<()>;

    /// Checks both of the above, and also counts the voting members.
    fn etcd_health(&self) -> EtcdHealth;

    /// Whether this controller's member has never run, and no other member has a quorum.
    fn etcd_awaits_first_start(&self) -> bool;

    /// The version that this controller's member is running.
    fn etcd_version(&self) -> Result<Version>;

    /// Fails if etcd would lose its quorum while this controller's member is down.
    fn check_etcd_member_may_stop(&self) -> Result<()>;

    fn snapshot_etcd(&self, path: &Path) -> Result<()>;
}
