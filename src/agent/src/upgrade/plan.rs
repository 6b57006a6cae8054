//! Everything that one upgrade will do, downloaded and checked before the first change.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tracing::warn;

use glowplug_cluster::kube::containerd;
use glowplug_cluster::kube::kubelet::{self, CONFIG_PATH, ENVIRONMENT_PATH};
use glowplug_cluster::kube::upgrade::{check_etcd_step, check_no_downgrade};
use glowplug_cluster::kube::version::Version;

use super::programs::{self, Replacement, Staged};
use crate::api::User;
use crate::change::Change;
use crate::desired::Desired;
use crate::file::File;
use crate::host::{Host, UpgradeRequest};
use crate::options::Options;
use crate::root::Root;
use crate::settings::downloads::Program;
use crate::system::plan::SystemPlan;
use crate::systemd::units;
use crate::{apply, deliveries, node_status};

pub struct UpgradePlan {
    pub change: Change,
    /// The running glowplug, if it differs from the installed one.
    pub glowplug: Option<Replacement>,
    pub programs: Vec<Staged>,
    /// The systemd units from the install of which this glowplug has newer versions.
    pub units: Vec<File>,
    pub system: SystemPlan,
}

/// Plans to replace the installed glowplug with the running one. Returns `None` if they are
/// identical, or if a package installed it.
pub fn glowplug_replacement(host: &dyn Host, root: &Root) -> Option<Replacement> {
    programs::replacement(
        host.running_program(),
        node_status::glowplug_path(root)?,
        root,
    )
}

impl UpgradePlan {
    /// Makes the plan, and downloads the new programs into `folder`.
    pub fn make(
        host: &dyn Host,
        desired: &Desired<'_>,
        request: &UpgradeRequest,
        folder: &Path,
        options: &Options,
    ) -> Result<Self> {
        let (root, mut programs) = (&options.root, Vec::new());
        let system = SystemPlan::make(request, Some(folder), options)?;
        let is_tried_by_reboot = system.effects.reboots() && host.running_node().is_some();
        check_system_plan(host, &system, request)?;
        let delivered = deliveries::paths(desired.settings, root)?;
        if let Some(path) = system.paths().find(|path| delivered.contains(*path)) {
            bail!(
                "{path} is both a snippet's file and a delivered one; take it out of the one, roll that out, and then add it to the other"
            );
        }
        for download in programs::wanted(desired.settings, root) {
            // A new etcd may be impossible to roll back, so it waits for the upgrade after the boot.
            if download.program == Program::Etcd && is_tried_by_reboot {
                continue;
            }
            let key = download.program.key();
            let staged = programs::stage(download, &request.cached, folder, options)
                .with_context(|| format!("the download {key}"))?;
            match (staged.program, staged.versions(host, root)?) {
                (Program::Etcd, Some((from, to))) => check_etcd_step(from, to)?,
                (Program::Kubelet, Some((from, to))) => {
                    check_no_downgrade(key, from, to)?;
                    // A new release brings its own containerd.
                    if request.turn.release.is_none() || system.update.is_none() {
                        check_containerd(host, &desired.identity.name, from, to)?;
                    }
                    if !kubelet_may_upgrade(host, desired, from, to, root)? {
                        continue;
                    }
                }
                _ => {}
            }
            programs.push(staged);
        }
        Ok(Self {
            change: Change::prepare(desired, request.turn.order.is_some(), options)?,
            glowplug: glowplug_replacement(host, root),
            units: super::units::outdated(root),
            programs,
            system,
        })
    }

    /// Whether nothing that runs is affected, so that the node's health cannot change.
    pub fn changes_only_ssh_keys(&self) -> bool {
        self.system.has_only_keys
            && self.change.paths().next().is_none()
            && self.glowplug.is_none()
            && self.units.is_empty()
            && self.programs.iter().all(|staged| staged.files.is_empty())
    }

    pub fn replaces(&self, program: Program) -> bool {
        let mut programs = self.programs.iter();
        programs.any(|staged| staged.program == program && staged.main_file().is_some())
    }

    /// Whether the kubelet's program, flags or configuration change. Labels do not count, because
    /// changing them disturbs no pod.
    pub fn changes_kubelet(&self, root: &Root) -> bool {
        let flags = |bytes: Option<Vec<u8>>| {
            let text = String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned();
            kubelet::split_environment(&text).1.join(" ")
        };
        self.replaces(Program::Kubelet)
            || self
                .change
                .files
                .iter()
                .any(|file| match file.path.as_str() {
                    ENVIRONMENT_PATH => {
                        flags(root.read(ENVIRONMENT_PATH)) != flags(file.contents.clone())
                    }
                    path => path == CONFIG_PATH,
                })
    }

    pub fn restarts_etcd(&self) -> bool {
        let mut files = self.change.files.iter();
        self.replaces(Program::Etcd)
            || self.system.effects.units.contains_key(units::ETCD.name)
            || files.any(|file| file.restarts == Some(units::ETCD.name))
    }
}

fn check_system_plan(host: &dyn Host, system: &SystemPlan, request: &UpgradeRequest) -> Result<()> {
    let is_running = host.running_node().is_some();
    ensure!(
        is_running || system.update.is_none(),
        "this change needs the system's own updater, and --root changes only files"
    );
    match &system.effects.reboot_cause {
        Some(cause) if is_running && request.turn.forbids_reboot => bail!(
            "the machine's own config differs in {cause}, which needs a reboot that the rollout did not plan; roll out to it with --reboot"
        ),
        _ => Ok(()),
    }
}

/// Refuses a kubelet that cannot work with the containerd that the Node reports. The cluster file's
/// check is not enough, because the machine may run another release than the file names.
fn check_containerd(host: &dyn Host, name: &str, from: Version, to: Version) -> Result<()> {
    let needs_newer = containerd::oldest_for(to) > containerd::oldest_for(from);
    let Some(running) = host.running_node().filter(|_| needs_newer) else {
        return Ok(());
    };
    let node = (running.api(User::Kubelet)?.node(name))
        .map_err(anyhow::Error::from)
        .context("asking the API for the version of this node's containerd")?;
    let node_info = node.unwrap_or_default().status.node_info;
    let runtime = node_info.container_runtime_version;
    match runtime.strip_prefix("containerd://").map(str::parse) {
        Some(Ok(version)) => containerd::check(
            to,
            version,
            "this machine",
            "update its operating system first",
        ),
        _ => Ok(()),
    }
}

/// A kubelet must not have a newer minor version than any API server. On a controller, this returns
/// false until the other controllers have been upgraded too.
fn kubelet_may_upgrade(
    host: &dyn Host,
    desired: &Desired<'_>,
    from: Version,
    to: Version,
    root: &Root,
) -> Result<bool> {
    let Some(node) = host
        .running_node()
        .filter(|_| to.major_minor() != from.major_minor())
    else {
        return Ok(true);
    };
    let (api_version, older_controller) = match &desired.settings.controller {
        Some(controller) => (
            controller.plane.baseline.kubernetes_version.parse()?,
            apply::controller_before(&*node.api(User::Admin)?, root, to),
        ),
        None => {
            let version = node.api(User::Kubelet)?.version(None);
            (
                version.context(
                    "the API server did not report its version, and the kubelet must not be newer than the API server",
                )?,
                None,
            )
        }
    };
    ensure!(
        to.major_minor() <= api_version.major_minor(),
        "the kubelet {to} would be newer than the API server, {api_version}; upgrade the controllers first"
    );
    if let Some(controller) = &older_controller {
        warn!(
            "the kubelet stays at {from} until the API server on {controller} is upgraded too; then upgrade this node again"
        );
    }
    Ok(older_controller.is_none())
}
