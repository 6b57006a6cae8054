//! Works out the files that give each user the new config's SSH keys. Keys that were added in any
//! other way stay.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use tracing::warn;

use super::accounts::{Accounts, User};
use super::difference::Difference;
use super::path_state::{Attributes, PathState};
use super::paths::Writes;
use crate::root::Root;

/// Flatcar's first boot runs this, which copies Ignition's keys into `authorized_keys`.
const MERGING_PROGRAM: &str = "/usr/bin/update-ssh-keys";

pub fn writes(root: &Root, difference: &Difference, accounts: &Accounts) -> Result<Writes> {
    let (old, new) = (&difference.old.keys, &difference.new.keys);
    let mut writes = Writes::new();
    for name in BTreeSet::from_iter(old.keys().chain(new.keys())) {
        let keys = new.get(name).map_or(&[][..], Vec::as_slice);
        match accounts.user(name) {
            Some(user) => writes.append(&mut of_user(root, &user, keys)?),
            None if keys.is_empty() => {}
            None => warn!("the keys of {name} are left out until a reinstall makes that account"),
        }
    }
    Ok(writes)
}

fn of_user(root: &Root, user: &User, keys: &[String]) -> Result<Writes> {
    let private = |mode| Attributes {
        mode,
        user: user.id,
        group: user.group,
    };
    let file = |lines: Vec<&str>| {
        let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
        PathState::File(private(0o600), text.into())
    };
    let text_at = |path: &str| {
        let state = PathState::read(root, path)?;
        anyhow::Ok(String::from_utf8_lossy(state.contents().unwrap_or_default()).into_owned())
    };
    let [ssh_folder, keys_folder, own_path, merged_path] = [
        "",
        "/authorized_keys.d",
        "/authorized_keys.d/ignition",
        "/authorized_keys",
    ]
    .map(|rest| format!("{}/.ssh{rest}", user.home));
    let (present, wanted) = (text_at(&own_path)?, keys.iter().map(String::as_str));
    if present.lines().eq(wanted.clone()) {
        return Ok(Writes::new());
    }
    let mut writes = Writes::new();
    for folder in [ssh_folder, keys_folder] {
        let state = PathState::read(root, &folder)?;
        // The user could otherwise have root write a file anywhere.
        ensure!(
            matches!(state, PathState::Absent | PathState::Directory(_)),
            "{folder} is not a folder, so no SSH key can be changed safely; make it one"
        );
        let folder = (folder, PathState::Directory(private(0o700)));
        writes.extend((state == PathState::Absent).then_some(folder));
    }
    let own = (!keys.is_empty()).then(|| file(wanted.clone().collect()));
    writes.push((own_path, own.unwrap_or(PathState::Absent)));

    let merged = text_at(&merged_path)?;
    let ours = BTreeSet::from_iter(present.lines().chain(wanted.clone()).map(key_in));
    let (copies, mut others): (Vec<_>, Vec<_>) =
        (merged.lines()).partition(|line| !line.is_empty() && ours.contains(key_in(line)));
    if !copies.is_empty() || root.path(MERGING_PROGRAM)?.exists() {
        others.extend(wanted);
        writes.push((merged_path, file(others)));
    }
    Ok(writes)
}

/// Returns the key itself, without its options and its comment, which a copy may spell differently.
fn key_in(line: &str) -> &str {
    let mut words = line.split_whitespace();
    words.find(|word| word.starts_with("AAAA")).unwrap_or(line)
}
