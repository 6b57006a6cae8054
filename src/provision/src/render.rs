//! Writes the rendered files to the output folder, and removes the files that an earlier render of
//! the same cluster wrote but this one does not.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use glowplug_agent::cluster_secrets;
use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::mac::Mac;
use glowplug_base::sys::files::{self, TemporaryFile};
use glowplug_cluster::kube::control_plane::{ENCRYPTION_KEY, SERVICE_ACCOUNT_KEY};
use glowplug_cluster::kube::defaults::Baseline;

use super::changes::{self, MachineChange};
use super::cluster_file::Cluster;
use super::ledger::{LEDGER_NAME, Ledger, MAX_FILE_BYTES};
use super::matchbox::{self, GROUPS, Rendered};
use super::output;
use super::secrets::Stored;

const FILE_MODE: u32 = 0o644;
/// The name of Matchbox's folder while it is first being filled. A fixed name is safe, because a
/// render holds the lock on the output folder.
const DRAFT_FOLDER: &str = ".glowplug-draft-matchbox";

pub struct Outcome {
    /// The machines whose files changed.
    pub machines: Vec<MachineChange>,
    pub written: usize,
    pub unchanged: usize,
    pub removed: usize,
}

/// Returns the versions of the cluster that was rendered into the folder. A folder that has files
/// or secrets but no record of versions comes from glowplug's first release.
pub fn recorded(folder: &Path) -> Result<Option<Baseline>> {
    let ledger = Ledger::read(folder)?;
    let is_used = !ledger.is_empty() || folder.join("secrets").join(SERVICE_ACCOUNT_KEY).exists();
    Ok(ledger
        .versions
        .map(|facts| facts.baseline)
        .or(is_used.then(Baseline::unrecorded)))
}

/// Works like `recorded` on the nearest output folder that contains `folder`, as an output folder
/// contains Matchbox's assets.
pub fn recorded_above(folder: &Path) -> Result<Option<Baseline>> {
    let folder = std::path::absolute(folder)?;
    let mut ancestors = folder.ancestors();
    ancestors
        .find(|ancestor| ancestor.join(LEDGER_NAME).exists())
        .map_or(Ok(None), recorded)
}

/// Renders the cluster into `folder`. `source` is the cluster file's path. A dry run makes the same
/// checks and comparisons as a real run, but writes nothing.
pub fn render(
    cluster: &Cluster,
    source: &Path,
    folder: &Path,
    is_dry_run: bool,
) -> Result<Outcome, Failure> {
    let secrets_folder = folder.join("secrets");
    let stored = || Stored::read(&secrets_folder).map_err(Refused);
    let rendered = output::files(cluster, &cluster_secrets::proxy_name(&stored()?.present));
    let rendered = rendered
        .with_context(|| source.display().to_string())
        .map_err(Refused)?;
    let handle = (!is_dry_run).then(|| super::lock_folder(folder));
    let handle = handle.transpose().map_err(Refused)?;
    let current: BTreeSet<_> = rendered.iter().map(|(path, _)| path.clone()).collect();
    let ledger = Ledger::read(folder).map_err(Refused)?;
    let (facts, old) = (cluster.facts(), ledger.versions.as_ref());
    let old = old.filter(|old| old.is_controller() == facts.is_controller());
    let mut refused = Vec::new();
    for (key, reason) in old
        .map(|old| old.forbidden_changes(&facts))
        .unwrap_or_default()
    {
        tracing::warn!("if this cluster is running: {reason}");
        refused.push(key);
    }
    let had_key = ledger.has_encryption_key;
    let earlier = ledger.files_of(cluster, folder).map_err(Refused)?;
    let (changed, owned) = (
        changed(folder, &rendered, &earlier).map_err(Refused)?,
        &earlier | &current,
    );
    let subfolders = BTreeSet::from_iter(owned.iter().map(|path| files::folder_of(path.as_ref())));
    check_links(folder, &subfolders).map_err(Refused)?;
    check_other_groups(cluster, folder, &owned).map_err(Refused)?;
    let (stored, needs_key) = (stored()?, cluster.node.encrypts());
    let has_key = stored.present.contains_key(ENCRYPTION_KEY);
    if needs_key && had_key && !has_key {
        return Err(Refused(anyhow!(
            "{} lacks {ENCRYPTION_KEY}, without which the cluster's Secrets cannot be read; restore it from a backup or from a controller",
            secrets_folder.display()
        )));
    }
    let obsolete = obsolete(folder, earlier.difference(&current));
    let outcome = Outcome {
        machines: changed_machines(cluster, folder, &rendered, &changed, &earlier, &refused),
        written: changed.len() + stored.missing(needs_key).len(),
        unchanged: rendered.len() - changed.len(),
        removed: obsolete.len(),
    };
    for MachineChange { name, .. } in outcome.machines.iter().filter(|change| change.leaves_etcd) {
        tracing::warn!(
            "{name} is no longer a controller, but stays a member of etcd and counts for its quorum; first run glowplug etcd remove {name} on another controller"
        );
    }
    let Some(handle) = handle else {
        return Ok(outcome);
    };
    let store = || {
        for subfolder in &subfolders {
            files::remove_abandoned_temporary_files(&folder.join(subfolder));
        }
        // Files are listed in the ledger before they are written, so that a crash leaves no file
        // without an owner.
        Ledger::write(cluster, folder, owned.clone(), had_key || has_key)?;
        stored.complete(&secrets_folder, needs_key)?;
        let written = write_all(folder, &changed);
        written.inspect_err(|_| drop(files::remove_folder(&folder.join(DRAFT_FOLDER))))?;
        for path in &obsolete {
            fs::remove_file(path).with_context(|| format!("removing {}", path.display()))?;
        }
        nix::unistd::syncfs(&handle).context("flushing the files")?;
        Ledger::write(cluster, folder, current, had_key || has_key || needs_key)?;
        Ok(outcome)
    };
    store().map_err(Failed)
}

/// Returns the changed machines in the cluster file's order, followed by the machines that were
/// removed from the file.
fn changed_machines(
    cluster: &Cluster,
    folder: &Path,
    rendered: &[Rendered],
    changed: &[&Rendered],
    earlier: &BTreeSet<String>,
    refused: &[String],
) -> Vec<MachineChange> {
    let listed = cluster
        .machines
        .iter()
        .map(|machine| machine.member.name.as_str());
    let known: HashSet<_> = listed.clone().collect();
    let before = earlier
        .iter()
        .filter_map(|path| matchbox::installed_by(path));
    let texts: HashMap<_, _> = rendered
        .iter()
        .map(|(path, text)| (&**path, text))
        .collect();
    let changed: HashSet<_> = changed.iter().map(|(path, _)| &**path).collect();
    let old = |path: &str| {
        let path = earlier.get(path).map(|path| folder.join(path))?;
        String::from_utf8(files::read(&path, MAX_FILE_BYTES).ok()?).ok()
    };
    let compare = |name: &str| {
        let group = matchbox::install_group(name);
        if !earlier.contains(&group) && changed.contains(group.as_str()) {
            return Some(MachineChange::of_new(name));
        }
        let is_touched = Cell::new(!known.contains(name));
        let new = matchbox::Stored::read(&cluster.name, name, &|path| {
            is_touched.set(is_touched.get() || changed.contains(path));
            texts.get(path).copied().cloned()
        });
        let old = is_touched
            .get()
            .then(|| matchbox::Stored::read(&cluster.name, name, &old))?;
        changes::between(name, old, new, refused)
    };
    let names = listed.chain(before.filter(|name| !known.contains(name)));
    names.filter_map(compare).collect()
}

/// Writes the files, so that Matchbox never sees a part of one.
///
/// A rename costs the kernel as much as creating the file does. So a first render fills Matchbox's
/// folder under another name, and renames only the folder.
fn write_all(folder: &Path, changed: &[&Rendered]) -> Result<()> {
    let (data, draft) = (folder.join(matchbox::FOLDER), folder.join(DRAFT_FOLDER));
    files::remove_folder(&draft)?;
    let is_absent = !data.exists();
    let mut made_folders = HashSet::new();
    for file @ (path, text) in changed {
        match Path::new(path).strip_prefix(matchbox::FOLDER) {
            Ok(relative) if is_absent => {
                let subfolder = files::folder_of(relative);
                if made_folders.insert(subfolder) {
                    files::make_folders(&draft.join(subfolder))?;
                }
                files::create_unsynced(&draft.join(relative), text.as_bytes(), FILE_MODE)?;
            }
            _ => write(folder, file)?,
        }
    }
    if !made_folders.is_empty() {
        fs::rename(&draft, &data).with_context(|| format!("writing {}", data.display()))?;
    }
    Ok(())
}

fn write(folder: &Path, (path, text): &Rendered) -> Result<()> {
    let mut temporary = TemporaryFile::new(&folder.join(path), FILE_MODE)?;
    temporary.write(text.as_bytes())?;
    temporary.publish_unsynced()
}

/// Returns those files that exist, in the order in which to remove them. Install groups go first,
/// because an install group on its own would also match the installed system's requests.
fn obsolete<'a>(folder: &Path, paths: impl Iterator<Item = &'a String>) -> Vec<PathBuf> {
    let paths = paths.map(|path| folder.join(path));
    let mut obsolete: Vec<_> = paths.filter(|path| path.is_file()).collect();
    obsolete.sort_by_key(|path| !path.to_string_lossy().contains("/groups/install-"));
    obsolete
}

/// Refuses a link to nowhere in the place of a folder that the files go into.
fn check_links(folder: &Path, subfolders: &BTreeSet<&Path>) -> Result<()> {
    for relative in subfolders.iter().flat_map(|path| path.ancestors()) {
        let path = folder.join(relative);
        ensure!(
            !path.is_symlink() || path.exists(),
            "{} is a link to a folder that does not exist; make that folder, or remove the link",
            path.display()
        );
    }
    Ok(())
}

/// Returns the rendered files that are missing from the folder or differ from what it holds.
fn changed<'a>(
    folder: &Path,
    rendered: &'a [Rendered],
    earlier: &BTreeSet<String>,
) -> Result<Vec<&'a Rendered>> {
    let mut changed = Vec::new();
    for file @ (name, text) in rendered {
        let path = folder.join(name);
        match files::read_if_present(&path, MAX_FILE_BYTES)? {
            Some(present) if present == text.as_bytes() => {}
            present if !earlier.contains(name) && (present.is_some() || path.is_symlink()) => {
                bail!(
                    "{} is not from an earlier render, and would be replaced; move it away",
                    path.display()
                )
            }
            _ => changed.push(file),
        }
    }
    Ok(changed)
}

/// Refuses a foreign group that selects one of the cluster's machines. If two groups have the same
/// selector, Matchbox may serve either.
fn check_other_groups(cluster: &Cluster, folder: &Path, owned: &BTreeSet<String>) -> Result<()> {
    let names: HashMap<_, _> = cluster
        .machines
        .iter()
        .map(|machine| (machine.mac, &machine.member.name))
        .collect();
    let selected = |path: &Path| {
        let group: Value = serde_json::from_slice(&files::read(path, MAX_FILE_BYTES).ok()?).ok()?;
        let selector = group["selector"].as_object()?;
        let is_like_ours = selector
            .iter()
            .all(|(key, value)| key == "mac" || (key == "os" && value == "installed"));
        names
            .get(&selector.get("mac")?.as_str()?.parse::<Mac>().ok()?)
            .filter(|_| is_like_ours)
    };
    for path in files::entries(&folder.join(GROUPS)) {
        let name = files::name_of(&path);
        let is_other = name.ends_with(".json") && !owned.contains(&format!("{GROUPS}/{name}"));
        if let Some(machine) = is_other.then(|| selected(&path)).flatten() {
            bail!(
                "{} selects the MAC address of {machine} too, and Matchbox may serve either; move it away",
                path.display()
            );
        }
    }
    Ok(())
}
