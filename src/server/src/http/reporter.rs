//! Identifies the node that sent a routine report.

use axum::http::StatusCode;

use glowplug_provision::cluster_file::Machine;

use super::response::{Peer, Problem};
use crate::admission;
use crate::fleet::Fleet;
use crate::shared::Server;
use crate::store::keys::Key;

/// Returns the sender's machine and key. A refusal is not recorded as an event, because a node
/// whose key is pending sends these reports too.
pub fn reporter<'a>(
    server: &Server,
    fleet: &'a Fleet,
    peer: &Peer,
) -> Result<(&'a Machine, Key), Problem> {
    let fingerprint = peer.fingerprint.as_deref().unwrap_or_default();
    let holder = server
        .store
        .read(|db| admission::holder(db, fingerprint))?
        .ok();
    let listed = holder.and_then(|holder| Some((fleet.with_id(holder.record.id)?.0, holder.key)));
    let (machine, key) = listed
        .ok_or_else(|| Problem::new(StatusCode::FORBIDDEN, "this key has not been admitted"))?;
    match server.node_reports.allows(machine.mac) {
        true => Ok((machine, key)),
        false => Err(Problem::too_many_requests()),
    }
}
