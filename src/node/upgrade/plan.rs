//! All that one upgrade will do, got and checked before the first change.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tracing::warn;

use super::programs::{self, Replacement, Staged};
use crate::fetch::{Setback, await_state};
use crate::kube::kubelet::{self, CONFIG_PATH, ENVIRONMENT_PATH};
use crate::kube::upgrade::{check_etcd_step, check_no_downgrade};
use crate::kube::version::Version;
use crate::node::api::Api;
use crate::node::change::Change;
use crate::node::desired::Desired;
use crate::node::etcd::local::Local;
use crate::node::etcd::membership;
use crate::node::options::Options;
use crate::node::root::Root;
use crate::node::settings::downloads::Program;
use crate::node::{apply, standing};
use crate::pki::server::protocol::Source;
use crate::systemd::units::{self, BINARY_LINK};

const QUORUM_PATIENCE: Duration = Duration::from_secs(60);

pub struct Plan {
    pub change: Change,
    /// The program that is running, if it is not the installed one.
    pub glowplug: Option<Replacement>,
    pub programs: Vec<Staged>,
}

/// Nothing where a package brought the installed one.
pub fn own_replacement(root: &Root) -> Option<Replacement> {
    standing::glowplug(root)?;
    let target = Path::new(BINARY_LINK).canonicalize().ok()?;
    programs::replacement(PathBuf::from("/proc/self/exe"), target)
}

impl Plan {
    /// Downloads go into `folder`.
    pub fn make(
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
            match (staged.program, staged.versions()?) {
                (Program::Etcd, Some((from, to))) => check_etcd_step(from, to)?,
                (Program::Kubelet, Some((from, to))) => {
                    check_no_downgrade(key, from, to)?;
                    if !kubelet_may_move(desired, from, to, root)? {
                        continue;
                    }
                }
                _ => {}
            }
            programs.push(staged);
        }
        Ok(Self {
            change: Change::prepare(desired, options)?,
            glowplug: own_replacement(root),
            programs,
        })
    }

    pub fn replaces(&self, program: Program) -> bool {
        let mut all = self.programs.iter();
        all.any(|own| {
            own.program == program
                && own
                    .files
                    .iter()
                    .any(|own| own.target.ends_with(program.key()))
        })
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
        self.replaces(Program::Etcd) || files.any(|own| own.restarts == Some(units::ETCD.name))
    }
}

/// No kubelet may be of a later minor version than an API server. A controller's waits for the
/// other controllers, whose turn comes next.
fn kubelet_may_move(
    desired: &Desired<'_>,
    from: Version,
    to: Version,
    root: &Root,
) -> Result<bool> {
    if to.series() == from.series() {
        return Ok(true);
    }
    let (plane, other) = match &desired.settings.controller {
        Some(own) => (
            own.plane.baseline.kubernetes_version.parse()?,
            apply::controller_before(&Api::as_admin(root)?, root, to),
        ),
        None => {
            let version = Api::as_kubelet(root)?.version(None);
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
    if let Some(host) = &other {
        warn!(
            "the kubelet stays at {from} until the API server on {host} is as new; then upgrade this node again"
        );
    }
    Ok(other.is_none())
}

/// Waits until this member may be away. One that is down already, or one of two, can do no better.
pub fn await_spare_member(root: &Root) -> Result<()> {
    let etcd = Local::open(root)?;
    let check = || {
        if !etcd.is_healthy(&etcd.client_url) {
            return Ok(());
        }
        let members = etcd.with_health(&etcd.members()?)?;
        let own = members.iter().find(|(own, _)| own.is_at(&etcd.peer_url));
        match own.filter(|_| members.iter().filter(|(own, _)| !own.is_learner).count() > 2) {
            Some((own, _)) => membership::check_spare(&members, own.id),
            None => Ok(()),
        }
    };
    await_state(QUORUM_PATIENCE, || check().map_err(Setback::transient))
        .context("this controller's etcd cannot be stopped now")
}
