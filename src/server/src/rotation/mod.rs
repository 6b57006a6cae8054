//! `glowplug-server rotate`. The command only stores the new keys and the order, with `start`. The
//! running server takes the rotation through its phases, in `runner`.
//!
//! A phase is a change to the `server` section of the nodes' settings, which `keyring` computes. An
//! ordinary rollout delivers it, and a machine that is installed meanwhile gets it too.

pub mod keyring;
mod objects;
pub(crate) mod runner;
pub mod start;
pub mod status;

use anyhow::Result;

use glowplug_cluster::guard::rotation::Attendance;

use crate::health;
use crate::store::{Db, node_status};

fn attendance(db: &Db, now: i64) -> Result<Attendance> {
    let drifts = node_status::drifts(db)?.into_iter();
    Ok(Attendance {
        reachable: health::reachable(db, now)?,
        behind: drifts.map(|(id, drift)| (id, drift.behind)).collect(),
    })
}
