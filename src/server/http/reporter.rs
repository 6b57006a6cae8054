//! Who sends a node's routine reports.

use axum::http::StatusCode;

use super::answer::{Peer, Problem};
use crate::server::admission;
use crate::server::fleet::{Fleet, Listed};
use crate::server::shared::Server;

/// A pending node reports its wait, which is no news, and no refusal worth a record.
pub fn reporter<'a>(server: &Server, fleet: &'a Fleet, peer: &Peer) -> Result<Listed<'a>, Problem> {
    let key = peer.fingerprint.as_deref().unwrap_or_default();
    let holder = server.store.read(|db| admission::holder(db, key))?;
    let listed = holder.ok().and_then(|record| fleet.with_id(record.id));
    let listed = listed
        .ok_or_else(|| Problem::new(StatusCode::FORBIDDEN, "this key has not been admitted"))?;
    match server.node_reports.allows(listed.0.mac) {
        true => Ok(listed),
        false => Err(Problem::too_often()),
    }
}
