//! One change to a node's files. Everything is fetched and checked first, and only then stored.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tracing::warn;

use glowplug_base::fetch::{Fetcher, Route};
use glowplug_base::pki::leaf::Pair;
use glowplug_base::pki::pins::Trust;
use glowplug_base::sys::{files, threads};
use glowplug_cluster::kube::control_plane::AUDIT_FOLDER;
use glowplug_cluster::kube::kubelet::API_SERVER_MANIFEST;

use super::desired::Desired;
use super::file::File;
use super::options::Options;
use super::pair_store::{self, PairPaths};
use super::root::{self, Root};
use super::services::Restarts;
use super::settings::controller::SECRETS_FOLDER;
use super::stored_secrets::StoredSecrets;
use super::{former_names, labels, record, secrets};

pub struct Change {
    pub trusts: Vec<Trust>,
    pairs: Vec<(PairPaths, Pair)>,
    pub files: Vec<File>,
    /// Every folder that a run may write in, changed or not.
    folders: BTreeSet<PathBuf>,
}

impl Change {
    /// Gathers everything to write. No certificate is requested until the CAs and secrets have
    /// passed their checks. Only a rollout and `--force` fetch a stored secret that the node has.
    pub fn prepare(desired: &Desired<'_>, is_rollout: bool, options: &Options) -> Result<Self> {
        let (settings, root) = (desired.settings, &options.root);
        let controller = settings.controller.as_ref();
        let secrets = controller
            .filter(|_| !options.only_renews)
            .map(|controller| secrets::obtain(controller, desired.groups.first(), options));
        let (secrets, mut files) = secrets.transpose()?.unwrap_or_default();
        let (trusts, issuers): (Vec<_>, Vec<_>) = desired
            .groups
            .iter()
            .map(|group| group.current_trust(options))
            .collect::<Result<_>>()?;
        if options.only_renews {
            files = desired.trust_files(&trusts)?;
        } else {
            let fetcher = Fetcher::new(options.timeout, Route::Environment, &[])?;
            let stored = StoredSecrets::obtain(desired, is_rollout || options.force, options)?;
            files.extend(desired.files(&trusts, &secrets, &stored, root, Some(&fetcher))?);
        }
        let folders = files
            .iter()
            .map(|file| root.path(files::folder_of(file.path.as_ref())));
        let folders = folders
            .chain([root.path(SECRETS_FOLDER)])
            .collect::<Result<_>>()?;
        files.retain(|file| !root.has(file));
        if !options.only_renews {
            if let Some(controller) = controller {
                former_names::warn_about_remembered(&controller.plane, root);
            }
            // The record is written first, because a node with files but no record is treated as
            // one that an old release set up.
            let facts = settings.facts(&desired.identity.name, controller.is_some());
            files.splice(..0, record::file(root, &facts, !files.is_empty())?);
        }
        let mut pairs = Vec::new();
        for ((group, trust), issuer) in desired.groups.iter().zip(&trusts).zip(issuers) {
            pairs.extend(group.obtain(trust, issuer, options)?);
        }
        Ok(Self {
            trusts,
            pairs,
            files,
            folders,
        })
    }

    /// Lists the paths that change, each with the unit that must restart to read it.
    pub fn paths(&self) -> impl Iterator<Item = (String, Option<&'static str>)> {
        let pairs = self.pairs.iter();
        let pairs = pairs.flat_map(|(paths, _)| [(paths.certificate(), None), (paths.key(), None)]);
        pairs.chain(
            self.files
                .iter()
                .map(|file| (file.path.clone(), file.restarts)),
        )
    }

    /// Stores the change. The restarts that it needs are recorded, and the caller carries them out.
    pub fn carry_out(
        &self,
        desired: &Desired<'_>,
        options: &Options,
        restarts: Restarts<'_>,
    ) -> Result<()> {
        let (Self { pairs, files, .. }, root) = (self, &options.root);
        self.sweep(desired, root)?;
        for (path, owner) in desired.writable_folders().filter(|_| !options.only_renews) {
            if let Err(error) = make_writable(root, &path, owner) {
                warn!("uid {owner} must be able to write to {path}: {error:#}");
            }
        }
        restarts.schedule(files.iter().filter_map(|file| file.restarts))?;
        if !desired.has_typhoon_unit {
            labels::mark_pending_if_changed(root, files)?;
        }
        // Concurrent flushes share the filesystem's journal commits. Files that refer to a key pair
        // are published after the pair.
        let store_pairs = || {
            threads::each(pairs, |(paths, pair)| {
                pair_store::replace(root, paths, pair)
            })
        };
        let (_, drafts) = threads::both(store_pairs, || root.draft(files))?;
        let replaces_api_server = files.iter().any(|file| file.path == API_SERVER_MANIFEST)
            && root.read(API_SERVER_MANIFEST).is_some();
        root.put(files, drafts)?;
        if replaces_api_server {
            restarts.let_api_server_stop()?;
        }
        Ok(())
    }

    /// Removes temporary files that a killed run left, even in folders where this run writes
    /// nothing.
    fn sweep(&self, desired: &Desired<'_>, root: &Root) -> Result<()> {
        self.folders
            .iter()
            .for_each(|folder| files::remove_abandoned_temporary_files(folder));
        let mut members = desired.groups.iter().flat_map(|group| &group.members);
        members.try_for_each(|(paths, _)| pair_store::sweep(&root.path(paths.folder)?, paths))
    }
}

/// Creates a folder that `owner` can write to, because the container runtime would create it for
/// root. An existing folder that the user chose is left alone.
fn make_writable(root: &Root, path: &str, owner: u32) -> Result<()> {
    let folder = root.path(path)?;
    if !folder.exists() {
        files::make_folders(&folder)?;
        std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o700))?;
    } else if path != AUDIT_FOLDER {
        return Ok(());
    }
    let owner = root::owner_if_root(Some(owner));
    std::os::unix::fs::chown(&folder, owner, owner).context("setting its owner")
}
