//! The downloads of a first boot, on a machine whose bond or VLAN is not there while Ignition runs.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use glowplug_base::sys::files;

use super::settings::MAX_SETTINGS_BYTES;
use super::upgrade::programs;

pub const PATH: &str = "/etc/glowplug/fetches.json";
/// The node can do nothing without them, and the next boot tries again.
const PATIENCE: Duration = Duration::from_secs(3600);

/// One file to download.
#[derive(Deserialize, Serialize)]
pub struct Fetch {
    pub url: String,
    pub hash: Option<String>,
    pub path: String,
    pub mode: u32,
}

pub fn run() -> Result<()> {
    let list = files::read(PATH.as_ref(), MAX_SETTINGS_BYTES)?;
    for own in serde_json::from_slice::<Vec<Fetch>>(&list).context(PATH)? {
        let path = Path::new(&own.path);
        programs::download(&own.url, own.hash.as_deref(), path, own.mode, PATIENCE)?;
        files::sync_folder_of(path)?;
    }
    std::fs::remove_file(PATH).with_context(|| format!("removing {PATH}"))
}
