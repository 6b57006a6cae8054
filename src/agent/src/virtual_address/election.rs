//! The rules by which one controller at a time holds a virtual address. This module does no I/O.
//!
//! The lease is one value in etcd, which the holder replaces every second. Another controller takes
//! it once it has seen the same value for `LEASE_DURATION`, by its own clock. Every write compares
//! the old value and needs a quorum, so only one controller can win, and a holder that is cut off
//! cannot renew. etcd's own leases are not used, because each new leader of etcd restarts their
//! countdown, and the lost controller may have been the leader.
//!
//! The holder gives the address a lifetime that ends before the lease does. The kernel then removes
//! the address in time, even if the holder hangs.

use std::time::{Duration, Instant};

const LEASE_DURATION: Duration = Duration::from_millis(4200);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// The kernel looks for expired addresses at most once a second.
const KERNEL_DELAY: Duration = Duration::from_secs(1);
/// The value that a holder leaves once it has removed the address.
pub const RELEASED: &str = "released";

/// The lease's value in etcd, or `None` if it has never been written.
pub type Record = Option<String>;

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// This controller must not have the address.
    Follow,
    /// It holds the lease, and no renewal is due.
    Keep,
    /// It takes or renews the lease.
    Claim,
    /// It has removed the address, and lets another controller take the lease at once.
    Release,
}

pub struct Election {
    /// The start of every value that this process writes.
    id: String,
    claims: u64,
    renewed_at: Option<Instant>,
    /// The latest value, and when it was first seen.
    seen: Option<(Record, Instant)>,
}

impl Default for Election {
    fn default() -> Self {
        Self {
            id: uuid::Uuid::new_v4().to_string(),
            claims: 0,
            renewed_at: None,
            seen: None,
        }
    }
}

impl Election {
    /// Decides what to do about `record`, which was read just before `now`. The record may be out
    /// of date, because a write that compares it then fails.
    pub fn next(&mut self, record: &Record, is_eligible: bool, now: Instant) -> Step {
        self.seen.take_if(|(seen, _)| seen != record);
        let (_, since) = self.seen.get_or_insert_with(|| (record.clone(), now));
        let is_own = (record.as_ref()).is_some_and(|value| value.starts_with(&self.id));
        // A missing value is not free at once, because somebody may have deleted a held lease.
        let is_free = record.as_deref() == Some(RELEASED) || now >= *since + LEASE_DURATION;
        let is_fresh = self
            .renewed_at
            .is_some_and(|at| now < at + RENEWAL_INTERVAL);
        match (is_own, is_eligible) {
            (true, true) if is_fresh => Step::Keep,
            (true, true) => Step::Claim,
            (true, false) => Step::Release,
            (false, true) if is_free => Step::Claim,
            (false, _) => Step::Follow,
        }
    }

    /// Returns a value that the lease has never had.
    pub fn new_claim(&mut self) -> String {
        self.claims += 1;
        format!("{} {}", self.id, self.claims)
    }

    pub fn renewed(&mut self, sent_at: Instant) {
        self.renewed_at = Some(sent_at);
    }
}

/// Returns how many seconds the address may still live, if the claim was sent `age` ago.
pub fn address_lifetime(age: Duration) -> Option<u32> {
    let seconds = LEASE_DURATION.checked_sub(KERNEL_DELAY + age)?.as_secs();
    (seconds > 0).then_some(seconds as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a simulated controller does next.
    enum Pending {
        Read,
        Write {
            old: Record,
            new: String,
            sent_at: Instant,
        },
        Add {
            sent_at: Instant,
        },
    }

    /// Three controllers whose reads are stale, whose writes and answers are delayed or lost, whose
    /// health comes and goes, and whose kernels remove an address as late as they may.
    #[test]
    fn two_controllers_never_have_the_address_at_once() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let start = Instant::now();
            let mut history: Vec<Record> = vec![None];
            let mut nodes = [(); 3].map(|()| (Election::default(), Pending::Read, start));
            let (mut held_until, mut holders) = ([start; 3], std::collections::BTreeSet::new());
            for tick in 0..6000 {
                let now = start + Duration::from_millis(50) * tick;
                for (index, (election, pending, asleep_until)) in nodes.iter_mut().enumerate() {
                    if now < *asleep_until {
                        continue;
                    }
                    let longest_pause = if random.u8(..40) == 0 { 8000 } else { 150 };
                    *asleep_until = now + Duration::from_millis(random.u64(..longest_pause));
                    *pending = match std::mem::replace(pending, Pending::Read) {
                        Pending::Read => {
                            let lag = usize::from(random.u8(..10) == 0).min(history.len() - 1);
                            let old = history[history.len() - 1 - lag].clone();
                            let is_eligible = random.u8(..50) > 0;
                            let step = election.next(&old, is_eligible, now);
                            if !is_eligible || step == Step::Follow {
                                held_until[index] = now;
                            }
                            match step {
                                Step::Follow | Step::Keep => Pending::Read,
                                Step::Claim => Pending::Write {
                                    old,
                                    new: election.new_claim(),
                                    sent_at: now,
                                },
                                Step::Release => Pending::Write {
                                    old,
                                    new: RELEASED.into(),
                                    sent_at: now,
                                },
                            }
                        }
                        Pending::Write { old, new, sent_at } if history.last() == Some(&old) => {
                            history.push(Some(new.clone()));
                            match new != RELEASED && random.u8(..20) > 0 {
                                true => Pending::Add { sent_at },
                                false => Pending::Read,
                            }
                        }
                        Pending::Write { .. } => Pending::Read,
                        Pending::Add { sent_at } => {
                            if let Some(seconds) = address_lifetime(now - sent_at) {
                                held_until[index] =
                                    now + Duration::from_secs(seconds.into()) + KERNEL_DELAY;
                                election.renewed(sent_at);
                                holders.insert(index);
                            }
                            Pending::Read
                        }
                    };
                    let count = held_until.iter().filter(|until| now < **until).count();
                    assert!(count <= 1, "seed {seed}, tick {tick}");
                }
            }
            assert!(
                holders.len() > 1,
                "with seed {seed}, the address never moved"
            );
        }
    }

    #[test]
    fn a_released_lease_is_taken_at_once_and_any_other_only_when_it_has_expired() {
        let start = Instant::now();
        for record in [None, Some("other 1".to_owned())] {
            let mut election = Election::default();
            let mut step_at = |time| election.next(&record, true, start + time);
            assert_eq!(step_at(Duration::ZERO), Step::Follow);
            assert_eq!(step_at(Duration::from_secs(4)), Step::Follow);
            assert_eq!(step_at(LEASE_DURATION), Step::Claim);
        }
        let released = Some(RELEASED.to_owned());
        assert_eq!(
            Election::default().next(&released, true, start),
            Step::Claim
        );
        assert_eq!(
            Election::default().next(&released, false, start),
            Step::Follow
        );
    }
}
