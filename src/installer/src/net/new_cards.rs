//! Gives the ports of a new network card or mainboard the network of the ports that they replace.
//! The installed system finds its ports by their MAC addresses, so it would have no network, and
//! could not be sent a correction.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use tracing::{info, warn};

use glowplug_agent::Root;
use glowplug_agent::system::network::{NETWORKD_PREFIX, port_files};
use glowplug_agent::systemd::systemctl::{Action, Services, Systemctl};
use glowplug_base::sys::{files, wait};
use glowplug_base::text;

use super::ports;

/// The place of each port that the machine has had, by its MAC address.
const RECORD_PATH: &str = "/var/lib/glowplug/ports.json";
const MAX_FILE_BYTES: u64 = 1 << 20;
/// How long a port may take to appear.
const PORT_TIMEOUT: Duration = Duration::from_secs(30);

type Places = BTreeMap<String, String>;

fn present_ports() -> Places {
    let ports = ports::all().into_iter();
    Places::from_iter(ports.filter_map(|port| Some((port.mac.to_string(), port.place()?))))
}

/// Pairs each port that is gone with a port that the machine has never had: with the one in the same
/// place, or else in the order of their places, if as many have come as have gone.
fn replacements(known: &Places, present: &Places) -> Vec<(String, String)> {
    let only_in = |one: &Places, other: &Places| {
        let unshared = one.iter().filter(|(mac, _)| !other.contains_key(*mac));
        BTreeMap::from_iter(unshared.map(|(mac, place)| (place.clone(), mac.clone())))
    };
    let (mut gone, mut new) = (only_in(known, present), only_in(present, known));
    let mut pairs = Vec::new();
    gone.retain(|place, old| {
        let replacement = new.remove(place).map(|mac| (old.clone(), mac));
        replacement.map(|pair| pairs.push(pair)).is_none()
    });
    if gone.len() == new.len() {
        pairs.extend(gone.into_values().zip(new.into_values()));
    }
    pairs
}

/// Replaces a MAC address, also where its bare digits name a file or a connection.
fn replaced(text: &str, (old, new): &(String, String)) -> String {
    (text.replace(old, new)).replace(&old.replace(':', ""), &new.replace(':', ""))
}

pub fn adopt() -> Result<()> {
    let read = |path: &String| {
        let bytes = files::read(path.as_ref(), MAX_FILE_BYTES)?;
        anyhow::Ok((path.clone(), text::decode(&bytes)?.to_owned()))
    };
    let own_files = port_files(&Root(None))?
        .iter()
        .map(read)
        .collect::<Result<Vec<_>>>()?;
    let is_used = |mac: &String| own_files.iter().any(|(_, text)| text.contains(mac));
    let record = files::read_if_present(RECORD_PATH.as_ref(), MAX_FILE_BYTES)?;
    let mut known: Places =
        (record.and_then(|json| serde_json::from_slice(&json).ok())).unwrap_or_default();
    // A slow driver's ports must not be taken for gone, or for new at a later boot.
    let has_all = |present: Places| known.keys().all(|mac| present.contains_key(mac));
    wait::until(PORT_TIMEOUT, || {
        !known.is_empty() && has_all(present_ports())
    });
    let present = present_ports();
    let mut pairs = replacements(&known, &present);
    pairs.retain(|(old, new)| is_used(old) && !is_used(new));
    for (path, text) in &own_files {
        let new_text = pairs
            .iter()
            .fold(text.clone(), |text, pair| replaced(&text, pair));
        let new_path = pairs
            .iter()
            .fold(path.clone(), |path, pair| replaced(&path, pair));
        let mode = Path::new(path).metadata()?.permissions().mode() & 0o777;
        files::refresh(new_path.as_ref(), new_text.as_bytes(), mode)?;
        if new_path != *path {
            std::fs::remove_file(path)?;
        }
    }
    // A port that is in use and has no replacement yet stays in the record.
    known.retain(|mac, _| is_used(mac) && pairs.iter().all(|(old, _)| old != mac));
    match known.keys().find(|mac| !present.contains_key(*mac)) {
        Some(mac) => warn!("the port {mac} is gone, and no new port clearly replaces it"),
        None => known.clear(),
    }
    known.extend(present);
    files::refresh(RECORD_PATH.as_ref(), &serde_json::to_vec(&known)?, 0o644)?;
    for (old, new) in &pairs {
        info!("the port {new} replaces {old}");
    }
    let has_networkd = own_files
        .iter()
        .any(|(path, _)| path.starts_with(NETWORKD_PREFIX));
    match (pairs.is_empty(), has_networkd) {
        (true, _) => Ok(()),
        (_, true) => Systemctl.control(Action::Restart, "systemd-networkd.service"),
        (_, false) => Systemctl.control(Action::Restart, "NetworkManager.service"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_port_that_is_new_replaces_one_that_is_gone() {
        let places = |text: &str| -> Places {
            (text
                .split(' ')
                .map(|port| (port[..1].into(), port[1..].into())))
            .collect()
        };
        for (known, present, expected) in [
            ("a1 b2", "c1 d2", "ac bd"),
            ("a1 b2", "d7 c8", "ad bc"),
            ("a1 b2", "b2 c1 d5", "ac"),
            ("a1 b2", "b2", ""),
            ("a1 b2", "b1", ""),
            ("a1", "c7 d8", ""),
        ] {
            let pairs = replacements(&places(known), &places(present));
            let pairs = Vec::from_iter(pairs.into_iter().map(|(old, new)| old + &new));
            assert_eq!(pairs.join(" "), expected, "{known} to {present}");
        }
    }
}
