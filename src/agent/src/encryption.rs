//! Writes the API server's encryption config, and keeps any key that may have encrypted stored
//! Secrets.

use anyhow::{Result, ensure};
use tracing::warn;

use glowplug_base::yaml;
use glowplug_cluster::kube::api_server::{self, ENCRYPTION_CONFIG, EncryptionKey};
use glowplug_cluster::kube::control_plane::{API_SERVER, ENCRYPTION_KEY, Encryption};

use super::file::File;
use super::root::Root;
use super::settings::NodeSettings;
use crate::cluster_secrets::{self, Secrets};

fn current_config(root: &Root) -> Option<Vec<u8>> {
    root.read(&API_SERVER.file(ENCRYPTION_CONFIG))
}

/// Treats `encrypt_secrets: false` as `read` if the controller already has an encryption config, so
/// that stored Secrets stay readable.
pub fn keep_secrets_readable(settings: &mut NodeSettings, root: &Root) {
    if let Some(controller) = &mut settings.controller
        && controller.plane.encryption == Encryption::Off
        && current_config(root).is_some()
    {
        warn!("stored Secrets may be encrypted, so encrypt_secrets is treated as read");
        controller.plane.encryption = Encryption::Read;
    }
}

pub fn file(encryption: Encryption, secrets: &Secrets, root: &Root) -> Result<Option<File>> {
    let Some(key) = secrets.get(ENCRYPTION_KEY) else {
        return Ok(None);
    };
    let keys = cluster_secrets::encryption_keys(key)?;
    if let Some(config) = current_config(root) {
        // The key in use must be known already, and the key that was in use must be kept.
        let config = String::from_utf8_lossy(&config);
        let position = |key: &EncryptionKey| config.find(&key.secret);
        let first_known = keys.iter().filter_map(position).min();
        ensure!(
            position(&keys[0]).is_some()
                && first_known.is_some_and(|at| config[..at].matches("secret:").count() <= 1),
            "the secret {ENCRYPTION_KEY} is not the key in {}, so the stored Secrets could not be read; put that key back",
            API_SERVER.file(ENCRYPTION_CONFIG)
        );
    }
    let config = yaml::render(&api_server::encryption_config(encryption, &keys))?;
    Ok(Some(File::secret_in(API_SERVER, ENCRYPTION_CONFIG, config)))
}
