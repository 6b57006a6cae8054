//! Keeps track of which machines poll, without a write for each poll.
//!
//! The time of each machine's last poll is in memory. The database has only a flag for each machine,
//! which changes when the machine starts or stops polling, and one heartbeat for the whole fleet.
//! An operator's command can therefore tell, from the database alone, a time since which a machine
//! has certainly been heard. That time stands still when the server stops or hangs.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;

use super::store::{Db, machines, uptime};

/// A machine has stopped polling once a poll is this late.
pub const LATE_SECONDS: i64 = 20;
/// The total rate of polls that the server aims for. It holds for fleets of up to 6,000 machines.
const POLLS_A_SECOND: usize = 100;

/// Returns the time between an idle machine's polls.
pub fn poll_seconds(machine_count: usize) -> i64 {
    (machine_count / POLLS_A_SECOND).clamp(3, 60) as i64
}

#[derive(Clone, Copy)]
struct LastPoll {
    at: i64,
    next_due_at: i64,
}

#[derive(Default)]
pub struct LastPolls(Mutex<HashMap<i64, LastPoll>>);

impl LastPolls {
    fn lock(&self) -> MutexGuard<'_, HashMap<i64, LastPoll>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records a poll, after which the machine was told to wait for `pause_seconds`.
    pub fn record(&self, machine: i64, pause_seconds: i64, now: i64) {
        let last_poll = LastPoll {
            at: now,
            next_due_at: now + pause_seconds,
        };
        self.lock().insert(machine, last_poll);
    }
}

/// Records that the server has not been listening until now. No machine counts as polling until it
/// has polled again. Call this inside a transaction.
pub fn resume(db: &Db, now: i64) -> Result<()> {
    for machine in machines::polling(db)? {
        // This also stores the heartbeat's time as the machine's own.
        machines::change(db, machine, |record| record.is_polling = false)?;
    }
    uptime::record_downtime(db, now)
}

/// Stores the heartbeat, and the time of the last poll of each machine that has stopped polling.
/// Call this inside a transaction.
pub fn store(db: &Db, last_polls: &LastPolls, now: i64) -> Result<()> {
    if !uptime::is_unbroken(db, now)? {
        return resume(db, now);
    }
    let (last_polls, mut polled_at) = (last_polls.lock().clone(), now);
    for machine in machines::polling(db)? {
        match last_polls.get(&machine) {
            Some(poll)
                if (poll.at - LATE_SECONDS..=poll.next_due_at + LATE_SECONDS).contains(&now) =>
            {
                polled_at = polled_at.min(poll.at)
            }
            last_poll => machines::change(db, machine, |record| {
                record.is_polling = false;
                if let (Some(heard_at), Some(poll)) = (&mut record.heard_at, last_poll) {
                    *heard_at = poll.at.max(*heard_at);
                }
            })?,
        }
    }
    uptime::beat(db, polled_at, now)
}

#[cfg(test)]
mod tests {
    use glowplug_cluster::lifecycle::Event;
    use glowplug_cluster::protocol::HealthReport;

    use super::*;
    use crate::health::{self, Health};
    use crate::store::{Folder, health_reports};

    const START: i64 = 1_800_000_000;

    /// A server with two ready machines, on a simulated clock.
    struct Site {
        db: Db,
        last_polls: LastPolls,
        now: i64,
        _folder: tempfile::TempDir,
    }

    impl Site {
        fn start() -> Self {
            let folder = tempfile::tempdir().unwrap();
            let db = Folder(folder.path().to_owned()).create().unwrap();
            let mut site = Self {
                db,
                last_polls: LastPolls::default(),
                now: START,
                _folder: folder,
            };
            let report = HealthReport {
                is_ready: Some(true),
                ..HealthReport::default()
            };
            for _ in 0..2 {
                let id = site.add(Event::KeyAdmitted);
                health_reports::set(&site.db, id, Some(&report)).unwrap();
            }
            site.restart_after(0);
            site
        }

        fn add(&self, event: Event) -> i64 {
            let listing = machines::Listing {
                position: Some(0),
                ..Default::default()
            };
            let id = machines::add(&self.db, listing, None).unwrap();
            machines::apply(&self.db, id, event, self.now).unwrap();
            machines::change(&self.db, id, |record| record.heard_at = Some(self.now)).unwrap();
            id
        }

        fn restart_after(&mut self, seconds: i64) {
            (self.now, self.last_polls) = (self.now + seconds, LastPolls::default());
            resume(&self.db, self.now).unwrap();
        }

        /// Lets whole minutes pass, in which these machines poll every three seconds.
        fn run(&mut self, minutes: i64, polling: &[i64]) {
            for tick in 1..=minutes * 20 {
                self.now += 3;
                for &id in polling {
                    self.last_polls.record(id, 3, self.now);
                    if !self.record(id).is_polling {
                        let start = |record: &mut machines::Record| {
                            (record.is_polling, record.heard_at) = (true, Some(self.now))
                        };
                        machines::change(&self.db, id, start).unwrap();
                    }
                }
                if tick % 20 == 0 {
                    store(&self.db, &self.last_polls, self.now).unwrap();
                }
            }
        }

        fn record(&self, id: i64) -> machines::Record {
            machines::get(&self.db, id).unwrap()
        }

        fn health(&self, id: i64) -> health::MachineHealth {
            health::of(&self.db, &self.record(id), self.now).unwrap()
        }

        fn healths(&self) -> [Health; 2] {
            [1, 2].map(|id| self.health(id).health.unwrap())
        }
    }

    #[test]
    fn a_silent_machine_is_unreachable_after_three_minutes_and_stays_so_through_a_restart() {
        let mut site = Site::start();
        site.run(1, &[1, 2]);
        let changes = site.db.total_changes();
        site.run(10, &[1, 2]);
        assert_eq!(site.db.total_changes() - changes, 10, "one row a minute");
        let last_poll = site.now;
        site.run(3, &[1]);
        assert_eq!(site.healths(), [Health::Ready; 2]);
        site.now += 1;
        assert_eq!(site.healths(), [Health::Ready, Health::Unreachable]);
        assert_eq!(site.record(2).heard_at, Some(last_poll));
        site.run(1, &[1]);
        site.restart_after(5);
        assert_eq!(site.healths(), [Health::Ready, Health::Unreachable]);
        site.run(1, &[1, 2]);
        assert_eq!(site.healths(), [Health::Ready; 2]);
    }

    #[test]
    fn downtime_is_held_against_nobody_and_is_not_taken_for_contact() {
        for is_restarted in [true, false] {
            let mut site = Site::start();
            site.run(10, &[1, 2]);
            let (installed, stopped_at) = (site.add(Event::InstallFinished), site.now);
            let check = |site: &Site| {
                assert_eq!(site.healths(), [Health::Ready; 2]);
                assert!(!site.health(installed).needs_attention);
                // The guard judges etcd's quorum by this time.
                assert_eq!(site.record(2).heard_at, Some(stopped_at));
            };
            site.now += 86_400;
            check(&site);
            match is_restarted {
                true => site.restart_after(0),
                // The server was suspended.
                false => store(&site.db, &site.last_polls, site.now).unwrap(),
            }
            check(&site);
            site.run(3, &[1]);
            check(&site);
            site.run(1, &[1]);
            assert_eq!(site.healths(), [Health::Ready, Health::Unreachable]);
            site.run(7, &[1]);
            let health = site.health(installed);
            assert!(health.needs_attention && health.health.is_none());
        }
    }

    #[test]
    fn a_clock_that_goes_back_hides_no_silence() {
        let mut site = Site::start();
        site.run(2, &[1, 2]);
        site.now -= 86_400;
        store(&site.db, &site.last_polls, site.now).unwrap();
        site.run(4, &[1]);
        assert_eq!(site.healths(), [Health::Ready, Health::Unreachable]);
        assert_eq!(site.record(1).heard_at, Some(site.now));
    }
}
