//! One change of a node's files: all of it is got and checked first, and then stored.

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

use super::desired::Desired;
use super::file::File;
use super::options::Options;
use super::pair_store::{self, PairPaths};
use super::root::{self, Root};
use super::services::Restarts;
use super::settings::controller::SECRETS_FOLDER;
use super::{labels, overlap, record, secrets};

pub struct Change {
    pub trusts: Vec<Trust>,
    pairs: Vec<(PairPaths, Pair)>,
    pub files: Vec<File>,
    /// Every folder that a run may write in, changed or not.
    folders: BTreeSet<PathBuf>,
}

impl Change {
    /// Nothing is signed until the CAs and secrets have passed.
    pub fn prepare(desired: &Desired<'_>, options: &Options) -> Result<Self> {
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
            files.extend(desired.files(&trusts, &secrets, root, Some(&fetcher))?);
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
                overlap::announce(&controller.plane, root);
            }
            // First, since a node that has files and no record is taken for an old one.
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

    /// Each with the unit that reads it only at its start.
    pub fn paths(&self) -> impl Iterator<Item = (String, Option<&'static str>)> {
        let pairs = self.pairs.iter();
        let pairs = pairs.flat_map(|(paths, _)| [(paths.certificate(), None), (paths.key(), None)]);
        pairs.chain(
            self.files
                .iter()
                .map(|own| (own.path.clone(), own.restarts)),
        )
    }

    /// It notes the restarts that the files need, and leaves them to the caller.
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
        restarts.note(files.iter().filter_map(|file| file.restarts))?;
        if !desired.has_typhoon_unit {
            labels::note_change(root, files)?;
        }
        // Flushes that wait side by side share the filesystem's commits. Files that name a pair
        // come after it.
        let store_pairs = || {
            threads::each(pairs, |(paths, pair)| {
                pair_store::replace(root, paths, pair)
            })
        };
        let (_, drafts) = threads::both(store_pairs, || root.draft(files))?;
        root.put(files, drafts)
    }

    /// Removes what a killed run left, even where this one has nothing to write.
    fn sweep(&self, desired: &Desired<'_>, root: &Root) -> Result<()> {
        self.folders
            .iter()
            .for_each(|folder| files::remove_drafts(folder));
        let mut members = desired.groups.iter().flat_map(|group| &group.members);
        members.try_for_each(|(paths, _)| pair_store::sweep(&root.path(paths.folder)?, paths))
    }
}

/// The container runtime would make it root's. A folder of the user's that exists is left alone.
fn make_writable(root: &Root, path: &str, owner: u32) -> Result<()> {
    let folder = root.path(path)?;
    if !folder.exists() {
        files::make_folders(&folder)?;
        std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o700))?;
    } else if path != AUDIT_FOLDER {
        return Ok(());
    }
    let owner = root::givable(Some(owner));
    std::os::unix::fs::chown(&folder, owner, owner).context("setting its owner")
}
