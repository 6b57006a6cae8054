//! Enables and disables units as the first boot would have. `systemctl --root` only changes links,
//! so this starts and stops nothing.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use glowplug_base::sys::{files, process};

use super::difference::{Difference, changed_units};
use super::items::UnitItem;
use crate::root::Root;
use crate::systemd::units;

const TIMEOUT: Duration = Duration::from_secs(60);
const VENDOR_FOLDERS: [&str; 3] = [
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
];

/// Each symbolic link among the units, with its target.
pub type Links = BTreeMap<PathBuf, PathBuf>;

#[derive(Default)]
pub struct Enablement {
    /// These are disabled while their old files still say which links they have.
    to_disable: Vec<String>,
    /// The command for each unit once the new files are written.
    commands: Vec<(&'static str, String)>,
}

impl Enablement {
    pub fn of(Difference { old, new, .. }: &Difference) -> Self {
        let (mut enablement, absent) = (Self::default(), UnitItem::default());
        for name in changed_units(old, new) {
            let [before, after] = [old, new].map(|items| items.units.get(name).unwrap_or(&absent));
            let state = |unit: &UnitItem| (unit.enabled, unit.is_masked, unit.contents.clone());
            if state(before) == state(after) || before.enabled.or(after.enabled).is_none() {
                continue;
            }
            let was_enabled = before.enabled == Some(true) && !before.is_masked;
            (enablement.to_disable).extend(was_enabled.then(|| name.to_owned()));
            let verb = match after.enabled {
                _ if after.is_masked => continue,
                Some(true) => "enable",
                Some(false) => "disable",
                None => "preset",
            };
            enablement.commands.push((verb, name.to_owned()));
        }
        enablement
    }

    pub fn is_empty(&self) -> bool {
        self.to_disable.is_empty() && self.commands.is_empty()
    }

    pub fn before_writing(&self, root: &Root) -> Result<()> {
        (self.to_disable.iter()).try_for_each(|name| systemctl(root, "disable", name))
    }

    pub fn after_writing(&self, root: &Root) -> Result<()> {
        (self.commands.iter()).try_for_each(|(verb, name)| systemctl(root, verb, name))
    }
}

/// A unit that does not exist is skipped, as it is at the first boot.
fn systemctl(root: &Root, verb: &str, name: &str) -> Result<()> {
    if !is_in(root, units::FOLDER, name) && !system_has(root, name) {
        return Ok(());
    }
    let mut command = Command::new("systemctl");
    command
        .arg("--root")
        .arg(std::path::absolute(root.path("/")?)?);
    process::run(command.args([verb, "--", name]), b"", TIMEOUT)
        .with_context(|| format!("systemctl {verb} {name}"))?;
    Ok(nix::unistd::syncfs(std::fs::File::open(
        root.path(units::FOLDER)?,
    )?)?)
}

fn is_in(root: &Root, folder: &str, name: &str) -> bool {
    let template = units::template_of(name).map(|(template, _)| template);
    let mut names = [name].into_iter().chain(template.as_deref());
    names.any(|name| (root.path(format!("{folder}/{name}"))).is_ok_and(|path| path.is_file()))
}

/// Whether the system itself brings a unit of this name.
pub fn system_has(root: &Root, name: &str) -> bool {
    VENDOR_FOLDERS
        .iter()
        .any(|folder| is_in(root, folder, name))
}

pub fn links(root: &Root) -> Result<Links> {
    let (top, mut links) = (root.path(units::FOLDER)?, Links::new());
    let entries = files::entries(&top);
    let folders = entries.iter().filter(|entry| !entry.is_symlink());
    let inner = Vec::from_iter(folders.flat_map(|folder| files::entries(folder)));
    for entry in entries.iter().chain(&inner) {
        if let Ok(target) = entry.read_link() {
            links.insert(
                Path::new(units::FOLDER).join(entry.strip_prefix(&top)?),
                target,
            );
        }
    }
    Ok(links)
}

pub fn restore_links(root: &Root, saved: &Links) -> Result<()> {
    let present = links(root)?;
    for path in present.keys().filter(|path| !saved.contains_key(*path)) {
        super::path_state::PathState::Absent.write(root, path)?;
    }
    for (path, target) in saved {
        if present.get(path) != Some(target) {
            files::make_folders(&root.path(files::folder_of(path))?)?;
            files::replace_link(&root.entry(path)?, target)?;
        }
    }
    Ok(())
}
