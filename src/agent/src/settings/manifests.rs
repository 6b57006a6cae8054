//! Reads `extra_manifests`.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use glowplug_base::fetch::{Url, web_url};
use glowplug_base::yaml::{self, Field, Fields};
use glowplug_cluster::kube::manifests::documents;
use glowplug_cluster::kube::names;

use super::downloads;

/// The limit exists because the manifests' file names have three-digit numbers.
const MAX_MANIFESTS: usize = 999;

pub enum Manifest {
    Text(String),
    Path(PathBuf),
    Url {
        url: Url,
        hash: String,
    },
    /// The name of the stored secret that holds the manifest.
    Secret(String),
}

impl Manifest {
    pub fn secret(&self) -> Option<&String> {
        match self {
            Self::Secret(name) => Some(name),
            _ => None,
        }
    }
}

pub fn read(fields: &mut Fields<'_>) -> Vec<Manifest> {
    let items = fields.one_or_more("extra_manifests");
    if let Some(item) = items.get(MAX_MANIFESTS) {
        item.reject(format_args!(
            "over the limit of {MAX_MANIFESTS}; combine some, because one manifest can hold many objects"
        ));
        return Vec::new();
    }
    items.iter().filter_map(manifest).collect()
}

fn manifest(item: &Field<'_>) -> Option<Manifest> {
    if item.node.get("kind").is_some() {
        return item
            .check(yaml::render(&item.node.to_kubernetes_json()).and_then(validated_manifest));
    }
    if item.node.get("secret").is_some() {
        let name = item.fields(|fields| fields.require("secret")?.parse(names::secret_name));
        return name.map(Manifest::Secret);
    }
    if item.is_map() {
        let (url, hash) = item.fields(downloads::url_and_hash)?;
        return Some(Manifest::Url { url, hash });
    }
    let text = item.text()?;
    if text.contains(": ") || text.trim().contains(['\n', '{']) {
        return item.check(validated_manifest(text.to_owned()));
    }
    item.parse(|input| {
        ensure!(
            web_url(input).is_err(),
            "a URL needs its digest; write {{url: URL, hash: sha256-HEX}}"
        );
        Ok(Manifest::Path(input.into()))
    })
}

fn validated_manifest(text: String) -> Result<Manifest> {
    documents::objects(&text).map(|_| Manifest::Text(text))
}
