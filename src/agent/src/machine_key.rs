//! The key by which glowplug-server knows this machine. It is made once, and never replaced.

use anyhow::{Context, Result};

use glowplug_base::pki::leaf::{self, Pair};
use glowplug_base::pki::tpm;
use glowplug_base::sys::files;

use super::root::Root;
use super::settings::{Credentials, NodeSettings};
use crate::cluster_secrets;
use crate::issuer::Caller;
use crate::issuer::server::Client;

const CALL_PATIENCE: std::time::Duration = std::time::Duration::from_secs(30);
const KEY_PATH: &str = "/var/lib/glowplug/machine-key.pem";
/// Self-signed. It only carries the key through TLS.
const CERTIFICATE_PATH: &str = "/var/lib/glowplug/machine.pem";

/// Nothing unless the settings name glowplug-server. Its calls get one try.
pub fn server(settings: &NodeSettings, root: &Root, node_name: &str) -> Result<Option<Client>> {
    let Credentials::Issuer { signer, .. } = &settings.credentials else {
        return Ok(None);
    };
    let connect = |own| Client::new(own, CALL_PATIENCE, caller(root, node_name)?);
    signer.server().map(connect).transpose()
}

pub fn is_made(root: &Root) -> bool {
    [KEY_PATH, CERTIFICATE_PATH]
        .iter()
        .all(|path| root.read(path).is_some())
}

/// The key is on the disk before any server has seen it.
pub fn caller(root: &Root, node_name: &str) -> Result<Caller> {
    let key = match root.read_if_present(KEY_PATH).context(KEY_PATH)? {
        Some(key) => key,
        None => cluster_secrets::new_identity_key()?
            .serialize_pem()
            .into_bytes(),
    };
    let signer = leaf::read_key(&key).with_context(|| {
        format!(
            "{KEY_PATH} is no private key; restore it, or remove it and have a new one admitted"
        )
    })?;
    files::refresh(&root.path(KEY_PATH)?, &key, 0o600)?;
    let stored = root.read(CERTIFICATE_PATH).map(|certificate| Pair {
        certificate,
        key: key.clone(),
    });
    let pair = match stored.filter(Pair::belongs_together) {
        Some(pair) => pair,
        None => {
            let certificate = cluster_secrets::self_signed(node_name, &signer)?.into_bytes();
            files::replace(&root.path(CERTIFICATE_PATH)?, &certificate, 0o644)?;
            Pair { certificate, key }
        }
    };
    Ok(Caller {
        node_name: node_name.to_owned(),
        pair,
        tpm: root.path(tpm::DEVICE)?,
    })
}
