//! A machine's node.yaml, for an operator who applies it by hand.

use anyhow::Result;

use glowplug_agent::settings::with_overrides;

use super::cluster_state;
use super::store::directory::Directory;
use super::store::{Db, machines, node_status};

/// Returns a machine's node.yaml. A controller's also has the API names and token issuers that are
/// still in use.
pub fn of(db: &Db, written: &str, now: i64) -> Result<String> {
    let id = Directory::load(db)?.listed(written)?.id;
    let settings = machines::settings(db, id)?;
    let names = node_status::get(db, id)?.and_then(|status| status.wanted.names);
    let Some(mut plane) = names.and_then(|names| names.control_plane) else {
        return Ok(settings);
    };
    let lists = cluster_state::whole(db, now)?.overlap().add_to(&mut plane);
    match lists.overrides() {
        overrides if overrides.is_empty() => Ok(settings),
        overrides => with_overrides(settings.as_bytes(), &overrides),
    }
}
