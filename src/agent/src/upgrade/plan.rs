//! All that one upgrade will do, got and checked before the first change.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tracing::warn;

use glowplug_cluster::kube::kubelet::{self, CONFIG_PATH, ENVIRONMENT_PATH};
use glowplug_cluster::kube::upgrade::{check_etcd_step, check_no_downgrade};
use glowplug_cluster::kube::version::Version;
use glowplug_cluster::protocol::Source;

use super::programs::{self, Replacement, Staged};
use crate::api::User;
use crate::change::Change;
use crate::desired::Desired;
use crate::file::File;
use crate::host::Host;
use crate::options::Options;
use crate::root::Root;
use crate::settings::downloads::Program;
use crate::systemd::units;
use crate::{apply, standing};

pub struct UpgradePlan {
    pub change: Change,
    /// The program that is running, if it is not the installed one.
    pub glowplug: Option<Replacement>,
    pub programs: Vec<Staged>,
    /// Those of the install's systemd units that this glowplug has newer texts for.
    pub units: Vec<File>,
}

/// Nothing where a package brought the installed one.
pub fn own_replacement(host: &dyn Host, root: &Root) -> Option<Replacement> {
    programs::replacement(host.own_program(), standing::glowplug_path(root)?, root)
}

impl UpgradePlan {
    /// Downloads go into `folder`.
    pub fn make(
        host: &dyn Host,
        desired: &Desired<'_>,
        cached: &BTreeMap<String, Source>,
        folder: &Path,
        options: &Options,
    ) -> Result<Self> {
        let (root, mut programs) = (&options.root, Vec::new());
        for download in programs::wanted(desired.settings, root) {
            let key = download.program.key();
            let staged =
                programs::stage(download, cached.get(&download.cache_path), folder, options)
                    .with_context(|| format!("the download {key}"))?;
            match (staged.program, staged.versions(host, root)?) {
                (Program::Etcd, Some((from, to))) => check_etcd_step(from, to)?,
                (Program::Kubelet, Some((from, to))) => {
                    check_no_downgrade(key, from, to)?;
                    if !kubelet_may_move(host, desired, from, to, root)? {
                        continue;
                    }
                }
                _ => {}
            }
            programs.push(staged);
        }
        Ok(Self {
            change: Change::prepare(desired, options)?,
            glowplug: own_replacement(host, root),
            units: super::units::outdated(root),
            programs,
        })
    }

    pub fn replaces(&self, program: Program) -> bool {
        let mut programs = self.programs.iter();
        programs.any(|staged| staged.program == program && staged.main_file().is_some())
    }

    /// New labels alone disturb no pod.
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
        self.replaces(Program::Etcd) || files.any(|file| file.restarts == Some(units::ETCD.name))
    }
}

/// No kubelet may be of a later minor version than an API server. A controller's waits for the
/// other controllers, whose turn comes next.
fn kubelet_may_move(
    host: &dyn Host,
    desired: &Desired<'_>,
    from: Version,
    to: Version,
    root: &Root,
) -> Result<bool> {
    let Some(node) = host.running_node().filter(|_| to.series() != from.series()) else {
        return Ok(true);
    };
    let (plane, other) = match &desired.settings.controller {
        Some(controller) => (
            controller.plane.baseline.kubernetes_version.parse()?,
            apply::controller_before(&*node.api(User::Admin)?, root, to),
        ),
        None => {
            let version = node.api(User::Kubelet)?.version(None);
            (
                version.context(
                    "the API server does not tell its version, which a kubelet may not pass",
                )?,
                None,
            )
        }
    };
    ensure!(
        to.series() <= plane.series(),
        "the kubelet {to} would be newer than the API server, {plane}; upgrade the controllers first"
    );
    if let Some(controller) = &other {
        warn!(
            "the kubelet stays at {from} until the API server on {controller} is as new; then upgrade this node again"
        );
    }
    Ok(other.is_none())
}
