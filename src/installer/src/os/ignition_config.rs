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

/// With a unit and what others add to it as one entry.
pub fn joined(units: Vec<Unit>) -> Vec<Unit> {
    let mut all: Vec<Unit> = Vec::new();
    for unit in units {
        match all.iter_mut().find(|own| own.name == unit.name) {
            Some(own) => own.merge(vec![unit]),
            None => all.push(unit),
        }
    }
    all
}

/// Spec 3.3 is the newest that every Matchbox since 0.10 reads. A snippet may raise it.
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
    config.systemd.units = joined(units);
    outbound.tell_ignition(&mut config);
    let config = load::combine(config, snippets)?;
    // Matchbox 0.11 serves every config as 3.4, whose rules are stricter.
    load::combine(config.clone(), vec![as_served()])?;
    Ok(config)
}

pub fn as_served() -> Config {
    Config::of_version("3.4.0")
}

/// What one system's nodes have, and another's do not.
pub struct SystemDetails {
    pub admin: &'static str,
    /// Its own units that download updates.
    pub updaters: &'static [&'static str],
    /// Where its own tool takes more CAs from.
    pub ca_folder: &'static str,
    pub files: Vec<Node>,
    pub units: Vec<Unit>,
}

/// The installer adds glowplug and its own units, since the config holds the node's settings.
pub fn installed(host: &Host<'_>, payload: &Payload, own: SystemDetails) -> Result<Config> {
    let (keys, outbound) = (&host.os.ssh_keys, &payload.outbound);
    let mut files = vec![file("/etc/hostname", 0o644, &host.member.domain)];
    for (path, mode, text) in payload.files.iter().chain(&outbound.files(own.ca_folder)) {
        files.push(file(path, *mode, text));
    }
    files.extend(payload.fetches.iter().map(fetched).chain(own.files));
    let units = payload.units.iter().map(Unit::from).chain(own.units);
    let units = units.chain(outbound.units(own.updaters)).collect();
    let snippets = host.os.snippets.iter().map(|own| Config::clone(own));
    assemble(own.admin, keys, files, units, outbound, snippets.collect())
}

/// The first file or link that would be written in /usr, but for the folder that is `writable`
/// and the filesystems that are mounted there.
pub fn path_in_usr<'a>(config: &'a Config, writable: &str) -> Option<&'a str> {
    let storage = &config.storage;
    let mounts = storage
        .filesystems
        .iter()
        .map(|it| it.path.as_str())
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
