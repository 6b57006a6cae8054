//! Finds the node that can carry a task out.

use anyhow::Result;

use glowplug_base::text;
use glowplug_cluster::etcd_copy::{EtcdCopy, EtcdHealth};
use glowplug_cluster::node_task::NodeTask;

use crate::health::{self, Health};
use crate::store::machines::{self, Record};
use crate::store::{Db, bmcs, cluster_facts, node_status};

/// Whether the machine polls, with a glowplug that knows tasks.
pub fn can_act(db: &Db, record: &Record) -> Result<bool> {
    let health = health::of(db, record, text::unix_now())?.health;
    Ok(matches!(health, Some(Health::Ready | Health::NotReady))
        && !bmcs::switched_off(db)?.contains(&record.id))
}

/// Returns the nodes that could carry the task out for this machine. Without another controller, a node
/// can still drain and uncordon itself.
pub fn for_task(db: &Db, task: &NodeTask, machine: i64) -> Result<Vec<Record>> {
    let able_among = |candidates: Vec<Record>| {
        let mut able = Vec::new();
        for record in candidates {
            able.extend(can_act(db, &record)?.then_some(record));
        }
        Ok(able)
    };
    let itself = || able_among(vec![machines::get(db, machine)?]);
    let mut controllers = machines::controllers(db)?;
    controllers.retain(|record| record.id != machine && record.listing.is_controller);
    let controllers = able_among(controllers)?;
    match task {
        NodeTask::Drain { .. } | NodeTask::Uncordon { .. } if controllers.is_empty() => itself(),
        NodeTask::Drain { .. }
        | NodeTask::Uncordon { .. }
        | NodeTask::DeleteNode { .. }
        | NodeTask::RemoveMember { .. } => Ok(controllers),
        _ => itself(),
    }
}

/// Whether a controller has ever reported etcd's data, or may have had it before the server knew.
pub fn has_had_etcd(db: &Db) -> Result<bool> {
    let has_held = |record: &Record| matches!(record.etcd(), EtcdCopy::Held | EtcdCopy::Lost);
    Ok(cluster_facts::get(db)?.had_etcd || machines::controllers(db)?.iter().any(has_held))
}

/// Returns a controller that can act, and whose etcd answers. The choice is random, so that a retry gets
/// past a controller with a fault of its own.
pub fn serving_etcd(db: &Db) -> Result<Option<Record>> {
    let mut serving = Vec::new();
    for record in machines::controllers(db)? {
        let health =
            node_status::get(db, record.id)?.and_then(|status| status.present?.etcd_health);
        let answers = health.is_some_and(|health| health != EtcdHealth::NotServing);
        if answers && can_act(db, &record)? {
            serving.push(record);
        }
    }
    Ok(fastrand::choice(serving))
}
