//! Limits how often each sender may do something that needs no authentication.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const MAX_SENDERS: usize = 50_000;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub struct Rates<K> {
    cost: Duration,
    credit: Duration,
    /// For each sender, the time by which its past requests are paid off; and the time at which
    /// senders with no debt were last removed.
    debts: Mutex<(HashMap<K, Instant>, Instant)>,
}

impl<K: Eq + Hash> Rates<K> {
    pub fn new(per_second: u32, burst: u32) -> Self {
        Self::one_every(Duration::from_secs(1) / per_second, burst)
    }

    pub fn one_every(cost: Duration, burst: u32) -> Self {
        Self {
            cost,
            credit: cost * burst,
            debts: Mutex::new((HashMap::new(), Instant::now())),
        }
    }

    pub fn allows(&self, sender: K) -> bool {
        self.allows_at(sender, Instant::now())
    }

    fn allows_at(&self, sender: K, now: Instant) -> bool {
        let mut guard = self.debts.lock().unwrap_or_else(PoisonError::into_inner);
        let (debts, swept) = &mut *guard;
        if now - *swept > SWEEP_INTERVAL {
            debts.retain(|_, paid| *paid > now);
            *swept = now;
        }
        let paid = match debts.get(&sender) {
            Some(&paid) => paid.max(now) + self.cost,
            None if debts.len() < MAX_SENDERS => now + self.cost,
            None => return false,
        };
        let is_allowed = paid - now <= self.credit;
        if is_allowed {
            debts.insert(sender, paid);
        }
        is_allowed
    }
}

/// Returns the address under which a client is rate-limited. One host can take any address in its
/// IPv6 /64, so only the last two bits of the host part count. They spread a rack over four
/// senders.
pub fn sender(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() & (!0 << 64 | 3)).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sender_gets_its_burst_and_then_its_rate_and_costs_others_nothing() {
        let (rates, start) = (Rates::new(10, 5), Instant::now());
        let granted = |sender, millis| {
            let now = start + Duration::from_millis(millis);
            (0..100).filter(|_| rates.allows_at(sender, now)).count()
        };
        assert_eq!(
            [
                granted(1, 0),
                granted(2, 0),
                granted(1, 300),
                granted(1, 9000)
            ],
            [5, 5, 3, 5]
        );
    }
}
