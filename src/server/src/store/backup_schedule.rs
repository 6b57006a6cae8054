//! The cluster file's `backups`, and how the last of them went.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use glowplug_base::text;
use glowplug_provision::cluster_file::backups::Backups;

use super::columns::Json;
use super::{Db, execute, query_one};

/// How much longer than its interval a backup may take before it counts as late.
const GRACE_SECONDS: i64 = 3600;

#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub struct Schedule {
    pub settings: Backups,
    /// When the cluster file first asked for backups.
    pub configured_at: i64,
    /// When the last file was written. It is None if a backup is due whatever the time.
    pub written_at: Option<i64>,
    /// When the last backup that lacked nothing was written.
    pub succeeded_at: Option<i64>,
    /// What went wrong with the last attempt.
    pub failure: Option<String>,
}

impl Schedule {
    pub fn interval_seconds(&self) -> i64 {
        self.settings.every.as_secs() as i64
    }

    /// A time in the future dates from before the clock was set back.
    pub fn is_due(&self, now: i64) -> bool {
        (self.written_at).is_none_or(|at| !(0..self.interval_seconds()).contains(&(now - at)))
    }

    /// Says why the backups need attention, if they do.
    pub fn problem(&self, now: i64) -> Option<String> {
        let last = match self.succeeded_at {
            Some(at) => format!("the last complete one is from {}", text::date(at)),
            None => "none has been complete".to_owned(),
        };
        let age = now - self.succeeded_at.unwrap_or(self.configured_at);
        match &self.failure {
            Some(cause) => Some(format!("backups are failing, and {last}: {cause}")),
            None if age > self.interval_seconds() + GRACE_SECONDS => {
                Some(format!("backups are late, and {last}"))
            }
            None => None,
        }
    }
}

pub fn get(db: &Db) -> Result<Option<Schedule>> {
    query_one(db, "SELECT record FROM backup_schedule", [], |row| {
        Ok(row.get::<_, Json<_>>(0)?.0)
    })
}

fn set(db: &Db, schedule: &Schedule) -> Result<()> {
    execute(
        db,
        "REPLACE INTO backup_schedule VALUES (1, ?)",
        [Json(schedule)],
    )
    .map(drop)
}

/// Applies `change`, if there is a schedule. Call this inside a transaction.
pub fn change(db: &Db, change: impl FnOnce(&mut Schedule)) -> Result<()> {
    let Some(mut schedule) = get(db)? else {
        return Ok(());
    };
    change(&mut schedule);
    set(db, &schedule)
}

/// Stores the cluster file's settings. A change makes a backup due, so that a mistake shows at once.
pub fn configure(db: &Db, settings: Option<&Backups>, now: i64) -> Result<()> {
    let old = get(db)?;
    match settings {
        _ if old.as_ref().map(|old| &old.settings) == settings => Ok(()),
        None => execute(db, "DELETE FROM backup_schedule", []).map(drop),
        Some(settings) => set(
            db,
            &Schedule {
                settings: settings.clone(),
                configured_at: old.as_ref().map_or(now, |old| old.configured_at),
                written_at: None,
                succeeded_at: old.and_then(|old| old.succeeded_at),
                failure: None,
            },
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backup_is_due_after_its_interval_and_late_an_hour_after_that() {
        let schedule = Schedule {
            settings: Backups {
                to: "/backups".into(),
                encrypt_to: Vec::new(),
                every: std::time::Duration::from_secs(100),
                keep: 1,
            },
            configured_at: 0,
            written_at: Some(1000),
            succeeded_at: Some(1000),
            failure: None,
        };
        assert_eq!(
            [999, 1000, 1099, 1100].map(|now| schedule.is_due(now)),
            [true, false, false, true]
        );
        assert_eq!(schedule.problem(4700), None);
        assert!(
            schedule
                .problem(4701)
                .unwrap()
                .starts_with("backups are late")
        );
    }
}
