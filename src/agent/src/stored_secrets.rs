//! The secrets that an operator stores with `glowplug-server secret set`. The node keeps a copy of
//! each that it needs, so that it boots without the server. On a node with no server, the operator
//! delivers those copies.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use base64::prelude::*;

use glowplug_base::sys::files;
use glowplug_base::text;

use super::deliveries::Deliveries;
use super::desired::Desired;
use super::file::File;
use super::options::Options;
use super::root::Root;
use super::settings::NodeSettings;

pub const MAX_BYTES: u64 = 1 << 20;
const FOLDER: &str = "/etc/glowplug/stored-secrets";

#[derive(Default)]
pub struct StoredSecrets {
    contents: BTreeMap<String, Vec<u8>>,
    /// The versions of the secrets that came from the server.
    pub versions: BTreeMap<String, String>,
}

fn path_of(name: &str) -> String {
    format!("{FOLDER}/{name}")
}

/// Returns the user and the password in the secret of this name.
pub fn login<'a>(name: &str, contents: &'a [u8]) -> Result<(&'a str, &'a str)> {
    let line = text::decode(contents)
        .ok()
        .map(|text| text.trim_end_matches(['\r', '\n']));
    // A quote before the colon means JSON, such as Docker's config.
    (line.filter(|line| !line.contains(char::is_control)))
        .and_then(|line| line.split_once(':'))
        .filter(|(user, _)| !user.contains('"'))
        .with_context(|| format!("the secret {name} must be one line of the form USER:PASSWORD"))
}

fn names_in(settings: &NodeSettings) -> impl Iterator<Item = &str> {
    settings.stored_secrets(true).into_iter()
}

impl StoredSecrets {
    /// Returns those of the node's secrets that it already has.
    pub fn on_node(settings: &NodeSettings, root: &Root) -> Result<Self> {
        let (mut secrets, mut versions) =
            (Self::default(), Deliveries::read(root)?.secret_versions);
        for name in names_in(settings) {
            if let Some(contents) = root.read_if_present(&path_of(name))? {
                secrets.contents.insert(name.to_owned(), contents);
                secrets.versions.extend(versions.remove_entry(name));
            }
        }
        Ok(secrets)
    }

    pub fn missing<'a>(&self, settings: &'a NodeSettings) -> Vec<&'a str> {
        let names = names_in(settings);
        names
            .filter(|name| !self.contents.contains_key(*name))
            .collect()
    }

    /// Returns all of the node's secrets. With `refetches`, the server is asked for each again.
    pub fn obtain(desired: &Desired<'_>, refetches: bool, options: &Options) -> Result<Self> {
        let (settings, root) = (desired.settings, &options.root);
        let mut secrets = Self::on_node(settings, root)?;
        let group = (desired.groups.first()).filter(|group| group.signer.is_server());
        let wanted = match refetches && group.is_some() {
            true => names_in(settings).collect(),
            false => secrets.missing(settings),
        };
        let group = group.filter(|_| !wanted.is_empty());
        let server = group
            .map(|group| group.connect(root, options.timeout))
            .transpose()?;
        for name in wanted {
            let mut fetch = || match &server {
                None => {
                    files::wait_for_first(&[root.path(path_of(name))?], MAX_BYTES, options.timeout)
                }
                Some(server) => {
                    let secret = server.stored_secret(name)?;
                    secrets.versions.insert(name.to_owned(), secret.version);
                    Ok(BASE64_STANDARD.decode(secret.contents)?)
                }
            };
            let contents = fetch().with_context(|| format!("the secret {name}"))?;
            secrets.contents.insert(name.to_owned(), contents);
        }
        Ok(secrets)
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.contents.get(name).map(Vec::as_slice)
    }

    /// Returns the user and the password in a secret, or `None` if the node lacks the secret.
    pub fn login(&self, name: &str) -> Result<Option<(&str, &str)>> {
        (self.get(name).map(|contents| login(name, contents))).transpose()
    }

    /// Returns the node's copies of the secrets that came from the server.
    pub fn copies(&self) -> impl Iterator<Item = File> {
        let names = self.versions.keys();
        names.filter_map(|name| Some(File::secret(&path_of(name), self.get(name)?)))
    }
}
