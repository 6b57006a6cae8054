//! Records each deadline that has passed, so that a clock that jumps back cannot reopen it.

use anyhow::Result;

use glowplug_cluster::lifecycle::Event;

use super::rollout::progress;
use super::store::events::{self, EventKind};
use super::store::{self, Db, machines, steps};

/// Applies the deadlines that have passed. It takes the write lock only if there may be any.
pub fn store_passed(db: &mut Db, now: i64) -> Result<()> {
    if machines::overdue(db, now)?.is_empty() && steps::due(db)?.is_empty() {
        return Ok(());
    }
    store::transact(db, |db| {
        for record in machines::overdue(db, now)? {
            if record.has_stored_reinstall() {
                events::record(
                    db,
                    record.id,
                    EventKind::Install,
                    "its reinstall has lapsed",
                )?;
            }
            machines::apply(db, record.id, Event::TimePassed, now)?;
        }
        progress::apply_deadlines(db, now)
    })
}
