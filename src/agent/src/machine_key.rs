//! The key that identifies this machine to glowplug-server. It is created once, and never replaced.

use anyhow::{Context, Result};

use glowplug_base::pki::leaf::{self, Pair};
use glowplug_base::pki::tpm;
use glowplug_base::sys::files;

use super::root::Root;
use super::settings::{Credentials, NodeSettings};
use crate::cluster_secrets;
use crate::issuer::Caller;
use crate::issuer::server::{self, Client};

/// The token that admits this machine's first key, in the installer's initramfs and then on the disk.
pub const TOKEN_PATH: &str = "/etc/glowplug/enrolment-token";
const CALL_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);
const KEY_PATH: &str = "/var/lib/glowplug/machine-key.pem";
/// A self-signed certificate, whose only purpose is to present the key in TLS.
const CERTIFICATE_PATH: &str = "/var/lib/glowplug/machine.pem";

/// Returns a client for glowplug-server, or `None` if the settings name no server. The client does
/// not retry its calls.
pub fn server(settings: &NodeSettings, root: &Root, node_name: &str) -> Result<Option<Client>> {
    let connect = |server| connect(server, root, node_name);
    server_settings(settings).map(connect).transpose()
}

pub fn server_settings(settings: &NodeSettings) -> Option<&server::Settings> {
    match &settings.credentials {
        Credentials::Issuer { signer, .. } => signer.server(),
        Credentials::Bootstrap { .. } => None,
    }
}

pub fn connect(server: &server::Settings, root: &Root, node_name: &str) -> Result<Client> {
    Client::new(server, CALL_TIMEOUT, caller(root, node_name)?)
}

pub fn exists(root: &Root) -> bool {
    [KEY_PATH, CERTIFICATE_PATH]
        .iter()
        .all(|path| root.read(path).is_some())
}

/// Loads or creates the machine's key. A new key is stored on disk before any server sees it.
pub fn caller(root: &Root, node_name: &str) -> Result<Caller> {
    let key = match root.read_if_present(KEY_PATH).context(KEY_PATH)? {
        Some(key) => key,
        None => cluster_secrets::new_identity_key()?
            .serialize_pem()
            .into_bytes(),
    };
    let signer = leaf::read_key(&key).with_context(|| {
        format!(
            "{KEY_PATH} is not a valid private key; restore it, or remove it and have the server admit a new key"
        )
    })?;
    files::refresh(&root.path(KEY_PATH)?, &key, 0o600)?;
    let stored = root.read(CERTIFICATE_PATH).map(|certificate| Pair {
        certificate,
        key: key.clone(),
    });
    let pair = match stored.filter(Pair::key_matches_certificate) {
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
        token: (root.read(TOKEN_PATH)).and_then(|token| String::from_utf8(token).ok()),
    })
}
