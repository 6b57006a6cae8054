//! Keeps a node's files as its `settings` want them. `update` compares, gets what is missing, then
//! changes; `status::inspect` only compares; `apply::run` sends a controller's manifests to the
//! API.
//! It touches no disk's layout.

pub mod apply;
mod certificates;
mod controller;
mod desired;
mod file;
mod identity;
mod machine_key;
mod metrics;
mod options;
mod pair_store;
mod root;
mod secrets;
mod services;
mod serving;
pub mod settings;
pub mod status;
mod typhoon;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tracing::warn;

use crate::failure::Failure::{self, Failed, Refused};
use crate::fetch::without_logins;
use crate::kube::control_plane::SERVICE_ACCOUNT_KEY;
use crate::pki::leaf::{self, Pair};
use crate::pki::pins::Trust;
use crate::pki::server::protocol::Run;
use crate::sys::{files, threads};
use desired::Desired;
pub use desired::requests;
use file::File;
pub use identity::Identity;
pub use options::Options;
use pair_store::PairPaths;
pub use root::Root;
use settings::controller::SECRETS_FOLDER;
use settings::{MAX_SETTINGS_BYTES, NodeSettings};

pub fn load_settings(path: &Path) -> Result<NodeSettings> {
    let bytes = files::read(path, MAX_SETTINGS_BYTES)
        .context("the node's settings (--config names the file)")?;
    NodeSettings::parse(&bytes).with_context(|| path.display().to_string())
}

struct Changes {
    trusts: Vec<Trust>,
    pairs: Vec<(PairPaths, Pair)>,
    files: Vec<File>,
    /// Every folder that a run may write in, changed or not.
    folders: BTreeSet<PathBuf>,
}

/// Brings the node up to date, and returns the paths that changed.
pub fn update(settings: &NodeSettings, options: &Options) -> Result<Vec<String>, Failure> {
    let root = &options.root;
    let desired = Identity::find(settings, options)
        .and_then(|identity| Desired::new(settings, identity, root, options.timeout))
        .map_err(Refused)?;
    let _lock = root.lock(options.timeout).map_err(Refused)?;
    let outcome = change(settings, &desired, options);
    report(settings, &desired, options, &outcome);
    outcome
}

fn change(
    settings: &NodeSettings,
    desired: &Desired<'_>,
    options: &Options,
) -> Result<Vec<String>, Failure> {
    let root = &options.root;
    let changes = prepare(settings, desired, options).map_err(Refused)?;
    sweep(desired, &changes.folders, root).map_err(Failed)?;
    let changed = store(root, &changes).map_err(Failed)?;
    services::finish(desired, options).map_err(Failed)?;
    // These are not glowplug's to renew, so they stop neither the rest of the work nor a boot.
    for (path, problem) in status::front_proxy(settings, root)
        .into_iter()
        .filter_map(|found| Some((found.path, found.problem?)))
    {
        if !options.at_boot {
            return Err(Failed(anyhow!(
                "{path}: {problem}; replace the front proxy's secrets"
            )));
        }
        warn!("{path}: {problem}");
    }
    if let Err(error) = metrics::write(settings, desired, &changes.trusts, root) {
        warn!("the metrics are not up to date: {error:#}");
    }
    Ok(changed)
}

/// Tells glowplug-server how the run ended. A boot with nothing to do asks no server.
fn report(
    settings: &NodeSettings,
    desired: &Desired<'_>,
    options: &Options,
    outcome: &Result<Vec<String>, Failure>,
) {
    let changed = outcome.as_deref().unwrap_or_default();
    let members = desired.groups.iter().flat_map(|group| &group.members);
    let mut renewed: Vec<_> = members.map(|(paths, _)| paths.certificate()).collect();
    renewed.retain(|path| changed.contains(path));
    if let Some(group) = desired.groups.first().filter(|own| own.signer.is_server())
        && !(options.at_boot && outcome.is_ok() && renewed.is_empty())
        && let Ok(server) = group.connect(&options.root, Duration::ZERO)
    {
        let signing_key = settings.controller.as_ref().and_then(|controller| {
            let (stored, _) = secrets::stored(controller, &options.root);
            leaf::key_digest(stored.get(SERVICE_ACCOUNT_KEY)?)
        });
        server.report(&Run {
            renewed,
            error: outcome
                .as_ref()
                .err()
                .map(|failure| without_logins(&failure.to_string())),
            signing_key,
        });
    }
}

/// Gets and checks all that is to be stored. Nothing is signed until the CAs and secrets have
/// passed.
fn prepare(settings: &NodeSettings, desired: &Desired<'_>, options: &Options) -> Result<Changes> {
    let secrets = settings
        .controller
        .as_ref()
        .map(|controller| secrets::obtain(controller, desired.groups.first(), options));
    let (secrets, mut files) = secrets.transpose()?.unwrap_or_default();
    let (trusts, issuers): (Vec<_>, Vec<_>) = desired
        .groups
        .iter()
        .map(|group| group.current_trust(options))
        .collect::<Result<_>>()?;
    files.extend(desired.files(&trusts, &secrets)?);
    let folders = files
        .iter()
        .map(|file| options.root.path(files::folder_of(file.path.as_ref())));
    let folders = folders
        .chain([options.root.path(SECRETS_FOLDER)])
        .collect::<Result<_>>()?;
    files.retain(|file| !options.root.has(file));
    let mut pairs = Vec::new();
    for ((group, trust), issuer) in desired.groups.iter().zip(&trusts).zip(issuers) {
        pairs.extend(group.obtain(trust, issuer, options)?);
    }
    Ok(Changes {
        trusts,
        pairs,
        files,
        folders,
    })
}

/// Removes what a killed run left, even where this one has nothing to write.
fn sweep(desired: &Desired<'_>, folders: &BTreeSet<PathBuf>, root: &Root) -> Result<()> {
    folders
        .iter()
        .for_each(|folder| files::remove_drafts(folder));
    let mut members = desired.groups.iter().flat_map(|group| &group.members);
    members.try_for_each(|(paths, _)| pair_store::sweep(&root.path(paths.folder)?, paths))
}

fn store(root: &Root, Changes { pairs, files, .. }: &Changes) -> Result<Vec<String>> {
    services::note_restarts(root, files)?;
    let paths = pairs
        .iter()
        .flat_map(|(paths, _)| [paths.certificate(), paths.key()]);
    let paths: Vec<_> = paths
        .chain(files.iter().map(|file| file.path.clone()))
        .collect();
    // Flushes that wait side by side share the filesystem's commits. Files that name a pair come
    // after it.
    let store_pairs = || {
        threads::each(pairs, |(paths, pair)| {
            pair_store::replace(root, paths, pair)
        })
    };
    let (_, drafts) = threads::both(store_pairs, || root.draft(files))?;
    root.put(files, drafts)?;
    Ok(paths)
}
