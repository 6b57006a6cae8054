//! Keeps the key with which a controller's API server may have encrypted Secrets.

use anyhow::{Result, ensure};
use tracing::warn;

use glowplug_base::yaml;
use glowplug_cluster::kube::api_server::{self, ENCRYPTION_CONFIG};
use glowplug_cluster::kube::control_plane::{API_SERVER, ENCRYPTION_KEY, Encryption};

use super::file::File;
use super::root::Root;
use super::settings::NodeSettings;
use crate::cluster_secrets::{self, Secrets};

fn present(root: &Root) -> Option<Vec<u8>> {
    root.read(&API_SERVER.file(ENCRYPTION_CONFIG))
}

/// Switching encryption off must not make the stored Secrets unreadable.
pub fn keep_reading(settings: &mut NodeSettings, root: &Root) {
    if let Some(controller) = &mut settings.controller
        && controller.plane.encryption == Encryption::Off
        && present(root).is_some()
    {
        warn!("stored Secrets may be encrypted, so encrypt_secrets is taken as read");
        controller.plane.encryption = Encryption::Read;
    }
}

pub fn file(encryption: Encryption, secrets: &Secrets, root: &Root) -> Result<Option<File>> {
    let Some(key) = secrets.get(ENCRYPTION_KEY) else {
        return Ok(None);
    };
    let (key, path) = (
        cluster_secrets::encryption_key(key)?,
        API_SERVER.file(ENCRYPTION_CONFIG),
    );
    ensure!(
        present(root).is_none_or(|old| String::from_utf8_lossy(&old).contains(&key)),
        "the secret {ENCRYPTION_KEY} is not the key in {path}, so the stored Secrets could not be read; put that key back"
    );
    let config = yaml::render(&api_server::encryption_config(encryption, &key))?;
    Ok(Some(File::secret_in(API_SERVER, ENCRYPTION_CONFIG, config)))
}
