//! The Ignition configs that `render` writes, for any system that reads them.

use anyhow::Result;

use glowplug_agent::fetches::Fetch;
use glowplug_ignition::model::{Config, Node, Part, Resource, Section, Unit, User};
use glowplug_ignition::{load, resource};

use super::outbound::Outbound;
use super::provisioner::{Host, Payload};

pub fn file(path: &str, mode: u32, text: &str) -> Node {
    Node::file(path, mode, resource::plain(text.as_bytes()))
}

pub fn fetched(fetch: &Fetch) -> Node {
    let mut contents = Resource::at(&fetch.url);
    contents.verification.hash = fetch.hash.clone();
    Node::file(&fetch.path, fetch.mode, contents)
}

/// Merges units that have the same name, so that a unit and its drop-ins form one entry.
fn merge_same_names(units: Vec<Unit>) -> Vec<Unit> {
    let mut merged: Vec<Unit> = Vec::new();
    for unit in units {
        match merged.iter_mut().find(|earlier| earlier.name == unit.name) {
            Some(earlier) => earlier.merge(vec![unit]),
            None => merged.push(unit),
        }
    }
    merged
}

/// Builds a config and merges the snippets over it. The config uses spec 3.3, the newest that every
/// Matchbox since 0.10 reads, unless a snippet raises the version.
pub fn assemble(
    admin: &str,
    ssh_keys: &[String],
    files: Vec<Node>,
    units: Vec<Unit>,
    outbound: &Outbound,
    snippets: Vec<Config>,
) -> Result<Config> {
    let user = User::default()
        .with(User::name, admin)
        .with(User::ssh_authorized_keys, ssh_keys);
    let mut config = Config::of_version("3.3.0");
    config.passwd.users.push(user);
    config.storage.files = files;
    config.systemd.units = merge_same_names(units);
    outbound.apply_to(&mut config);
    load::combine(config, snippets)
}

/// Matchbox 0.11 serves every config as 3.4, whose rules are stricter.
pub fn check_as_served(config: &Config) -> Result<()> {
    load::combine(config.clone(), vec![matchbox_base_config()]).map(drop)
}

pub fn matchbox_base_config() -> Config {
    Config::of_version("3.4.0")
}

/// The parts of a node's config that differ from one operating system to another.
pub struct SystemDetails {
    pub admin: &'static str,
    /// The system's units that download updates.
    pub updaters: &'static [&'static str],
    /// The folder from which the system's CA tool reads extra certificates.
    pub ca_folder: &'static str,
    pub files: Vec<Node>,
    pub units: Vec<Unit>,
}

/// Builds the installed system's config. glowplug and its units are left out: the installer adds
/// them when it sees the node's settings in the config.
pub fn installed(host: &Host<'_>, payload: &Payload, details: SystemDetails) -> Result<Config> {
    let (keys, outbound) = (&host.os.ssh_keys, &payload.outbound);
    let mut files = vec![file("/etc/hostname", 0o644, &host.member.domain)];
    for (path, mode, text) in payload
        .files
        .iter()
        .chain(&outbound.files(details.ca_folder))
    {
        files.push(file(path, *mode, text));
    }
    files.extend(payload.fetches.iter().map(fetched).chain(details.files));
    let units = payload.units.iter().map(Unit::from).chain(details.units);
    let units = units.chain(outbound.units(details.updaters)).collect();
    let snippets = host
        .os
        .snippets
        .iter()
        .map(|snippet| Config::clone(snippet));
    assemble(
        details.admin,
        keys,
        files,
        units,
        outbound,
        snippets.collect(),
    )
}

/// Returns the first file or link that the config would write under /usr. Paths under `writable`
/// and on filesystems that the config mounts under /usr do not count.
pub fn path_in_usr<'a>(config: &'a Config, writable: &str) -> Option<&'a str> {
    let storage = &config.storage;
    let mounts = storage
        .filesystems
        .iter()
        .map(|filesystem| filesystem.path.as_str())
        .filter(|path| path.starts_with("/usr/"));
    let writable: Vec<_> = mounts.chain([writable]).collect();
    let on_root = storage
        .files
        .iter()
        .chain(&storage.links)
        .filter(|node| ["", "root"].contains(&node.filesystem.as_str()));
    let is_writable = |path: &str| {
        writable
            .iter()
            .any(|mount| std::path::Path::new(path).starts_with(mount))
    };
    on_root
        .map(|node| node.path.as_str())
        .find(|path| path.starts_with("/usr/") && !is_writable(path))
}
