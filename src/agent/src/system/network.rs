//! Replaces the network files that glowplug's installer wrote. They are known by their names.

use std::collections::BTreeMap;

use anyhow::Result;

use glowplug_base::sys::files;

use super::os::Os;
use super::path_state::{Attributes, PathState};
use super::paths::Writes;
use crate::root::Root;

/// The start of the path of each networkd unit. The first unit that matches a port wins. systemd
/// reserves the numbers below 70 for the administrator. From 70 up, its generator creates less
/// complete units from the first boot's `ip=`. The system's default units come last.
pub const NETWORKD_PREFIX: &str = "/etc/systemd/network/69-glowplug";
pub const RESOLVED_PATH: &str = "/etc/systemd/resolved.conf.d/10-glowplug.conf";
pub const CONNECTIONS_FOLDER: &str = "/etc/NetworkManager/system-connections";
pub const KEYFILE_PREFIX: &str = "glowplug-";

/// One network, in the form that each system reads.
#[derive(Clone, Default)]
pub struct NetworkFiles {
    /// The path and text of each file.
    pub networkd: Vec<(String, String)>,
    /// The name and text of each of NetworkManager's keyfiles.
    pub keyfiles: Vec<(String, String)>,
}

fn with_prefix(root: &Root, prefix: &str) -> Result<Vec<String>> {
    let folder = files::folder_of(prefix.as_ref());
    let names = files::entries(&root.path(folder)?).into_iter();
    let paths = names.map(|entry| format!("{}/{}", folder.display(), files::name_of(&entry)));
    Ok(Vec::from_iter(paths.filter(|path| {
        path.starts_with(prefix) && !path.ends_with(".d")
    })))
}

/// Returns the paths of the installer's files for ports, bonds and VLANs, on either system.
pub fn port_files(root: &Root) -> Result<Vec<String>> {
    let keyfiles = with_prefix(root, &format!("{CONNECTIONS_FOLDER}/{KEYFILE_PREFIX}"))?;
    Ok([with_prefix(root, NETWORKD_PREFIX)?, keyfiles].concat())
}

pub(super) fn writes(root: &Root, os: Os, network: &NetworkFiles) -> Result<Writes> {
    let keyfile = |name: &str| format!("{CONNECTIONS_FOLDER}/{name}");
    let (prefixes, mode, new) = match os {
        Os::Flatcar => (
            vec![NETWORKD_PREFIX.to_owned(), RESOLVED_PATH.to_owned()],
            0o644,
            network.networkd.clone(),
        ),
        // NetworkManager ignores a keyfile that other users can read.
        Os::FedoraCoreos => {
            let keyfiles = network.keyfiles.iter();
            let paths = keyfiles.map(|(name, text)| (keyfile(name), text.clone()));
            (vec![keyfile(KEYFILE_PREFIX)], 0o600, paths.collect())
        }
    };
    let mut wanted = BTreeMap::new();
    for prefix in prefixes {
        let own = with_prefix(root, &prefix)?.into_iter();
        wanted.extend(own.map(|path| (path, PathState::Absent)));
    }
    for (path, text) in new {
        wanted.insert(path, PathState::File(Attributes::root(mode), text.into()));
    }
    let mut writes = Writes::new();
    for (path, state) in wanted {
        let differs = PathState::read(root, &path)?.contents() != state.contents();
        writes.extend(differs.then_some((path, state)));
    }
    Ok(writes)
}
