//! Reads `secret_files` and `proxy_login`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use glowplug_base::fetch::{Proxies, web_url};
use glowplug_base::yaml::Fields;
use glowplug_cluster::kube::names;

use super::extras;

/// glowplug-node.service may write only under these folders.
const WRITABLE_FOLDERS: [&str; 3] = ["/etc/", "/var/lib/", "/run/"];
const OWN_FOLDERS: [&str; 5] = [
    "/etc/glowplug",
    "/var/lib/glowplug",
    "/run/glowplug",
    "/etc/kubernetes/pki",
    "/etc/kubernetes/ssl",
];
/// A node reports each secret's version with every poll, and a poll's size is limited.
const MAX_FILES: usize = 100;

pub struct SecretFile {
    pub secret: String,
    pub mode: u32,
}

pub struct ProxyLogin {
    pub secret: String,
    pub proxies: Proxies,
}

/// Returns the files by their paths. A machine's entry for a path replaces the cluster's.
pub fn files(fields: &mut Fields<'_>) -> BTreeMap<String, SecretFile> {
    let items = fields.one_or_more("secret_files");
    if let Some(item) = items.get(MAX_FILES) {
        item.reject(format_args!("over the limit of {MAX_FILES} files"));
        return BTreeMap::new();
    }
    let read = |fields: &mut Fields<'_>| {
        let path = fields.require("path").and_then(|field| field.parse(path));
        let mode = fields.parse("mode", mode).unwrap_or(0o600);
        let secret = fields.require("secret")?.parse(names::secret_name)?;
        Some((path?, SecretFile { secret, mode }))
    };
    items.iter().filter_map(|item| item.fields(read)).collect()
}

fn path(input: &str) -> Result<String> {
    let written = extras::folder(input)?;
    let parts = written.split('/').filter(|part| !["", "."].contains(part));
    let path: String = parts.map(|part| format!("/{part}")).collect();
    ensure!(
        WRITABLE_FOLDERS
            .iter()
            .any(|folder| path.starts_with(folder))
            && !written.ends_with('/'),
        "expected a file under {}",
        WRITABLE_FOLDERS.join(" or ")
    );
    match OWN_FOLDERS
        .iter()
        .find(|own| Path::new(&path).starts_with(own))
    {
        Some(own) => anyhow::bail!("glowplug keeps its own files in {own}; choose another folder"),
        None => Ok(path),
    }
}

/// The digits are octal with or without a leading zero, as they are for chmod.
fn mode(input: &str) -> Result<u32> {
    let mode = u32::from_str_radix(input.trim_start_matches("0o"), 8).ok();
    mode.filter(|mode| (0o400..=0o777).contains(mode) && mode & 0o022 == 0)
        .context("expected an octal mode that lets only the owner write, such as 0600 or 0644")
}

pub fn proxy_login(fields: &mut Fields<'_>) -> Option<ProxyLogin> {
    fields.get("proxy_login")?.fields(|fields| {
        let [http, https] = ["http", "https"].map(|key| fields.parse(key, web_url));
        let hosts = fields.one_or_more("no_proxy");
        let except = hosts
            .iter()
            .filter_map(|host| Some(host.text()?.to_owned()));
        let proxies = Proxies {
            http,
            https,
            except: except.collect(),
        };
        let secret = fields.require("secret")?.parse(names::secret_name)?;
        Some(ProxyLogin { secret, proxies })
    })
}
