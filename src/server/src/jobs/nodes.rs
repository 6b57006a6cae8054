//! Finds the node that can carry a task out.

use anyhow::Result;

use glowplug_base::text;
use glowplug_cluster::node_task::NodeTask;

use crate::health::{self, Health};
use crate::store::machines::{self, Record};
use crate::store::{Db, bmcs};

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
        NodeTask::ListDisks | NodeTask::Leave { .. } | NodeTask::Unknown => itself(),
    }
}
