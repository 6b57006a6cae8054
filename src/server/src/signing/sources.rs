//! Remembers where each machine's last signing requests came from. One request has one source, but
//! a dual-stack node needs an address of each family in one certificate.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::store::keys::Key;

const REMEMBERED_FOR: Duration = Duration::from_secs(60);

struct Source {
    fingerprint: String,
    address: IpAddr,
    seen_at: Instant,
}

/// The last source, by machine id and by whether it is IPv4. Only admitted keys get an entry.
#[derive(Default)]
pub struct RecentSources(Mutex<HashMap<(i64, bool), Source>>);

impl RecentSources {
    /// Records a request's source. Returns it, and the key's recent source of the other family.
    pub fn record(&self, key: &Key, address: IpAddr) -> Vec<IpAddr> {
        let mut sources = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let source = Source {
            fingerprint: key.fingerprint.clone(),
            address,
            seen_at: Instant::now(),
        };
        sources.insert((key.machine, address.is_ipv4()), source);
        let other = (sources.get(&(key.machine, !address.is_ipv4()))).filter(|other| {
            other.fingerprint == key.fingerprint && other.seen_at.elapsed() < REMEMBERED_FOR
        });
        (std::iter::once(address).chain(other.map(|other| other.address))).collect()
    }
}
