//! The Ignition configs that `render` writes, for any system that reads them.

use anyhow::Result;

use super::outbound::Outbound;
use super::provisioner::{Fetch, Host, Payload};
use crate::ignition::model::{Config, Node, Resource, Section, Unit, User};
use crate::ignition::{load, resource};

pub fn file(path: &str, mode: u32, text: &str) -> Node {
    Node::file(path, mode, resource::plain(text.as_bytes()))
}

pub fn fetched(fetch: &Fetch) -> Node {
    let mut contents = Resource::at(&fetch.url);
    contents.verification.hash = fetch.hash.clone();
    Node::file(&fetch.path, fetch.mode, contents)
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
    config.systemd.units = units;
    outbound.tell_ignition(&mut config);
    let config = load::combine(config, snippets)?;
    // Matchbox 0.11 serves every config as 3.4, whose rules are stricter.
    load::combine(config.clone(), vec![as_served()])?;
    Ok(config)
}

pub fn as_served() -> Config {
    Config::of_version("3.4.0")
}

/// The installer adds glowplug and its own units, since the config holds the node's settings.
pub fn installed(
    host: &Host<'_>,
    payload: &Payload,
    admin: &str,
    masked_units: &[&str],
) -> Result<Config> {
    let mut files = vec![file("/etc/hostname", 0o644, &host.member.domain)];
    for (path, mode, text) in payload.files.iter().chain(&payload.outbound.files()) {
        files.push(file(path, *mode, text));
    }
    files.extend(payload.fetches.iter().map(fetched));
    let masked = masked_units
        .iter()
        .map(|name| Unit::named(name).with(Unit::mask, true));
    let units = payload.units.iter().map(Unit::from).chain(masked);
    let units = units.chain(payload.outbound.units()).collect();
    let snippets = host.os.snippets.iter().map(|own| Config::clone(own));
    let (keys, outbound) = (&host.os.ssh_keys, &payload.outbound);
    assemble(admin, keys, files, units, outbound, snippets.collect())
}
