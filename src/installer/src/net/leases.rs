//! Keeps track of the DHCP leases that this process holds, so that it can give them back.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tracing::{info, warn};

type Release = Box<dyn FnOnce() -> std::io::Result<()> + Send>;

/// How to release each lease, by the index of its port and its address.
type Leases = BTreeMap<(u32, IpAddr), Release>;

fn held() -> MutexGuard<'static, Leases> {
    static HELD: Mutex<Leases> = Mutex::new(BTreeMap::new());
    HELD.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A lease counts as held until this is dropped.
pub struct HeldLease(u32, IpAddr);

impl HeldLease {
    pub fn new(
        port_index: u32,
        address: IpAddr,
        release: impl FnOnce() -> std::io::Result<()> + Send + 'static,
    ) -> Self {
        held().insert((port_index, address), Box::new(release));
        Self(port_index, address)
    }
}

impl Drop for HeldLease {
    fn drop(&mut self) {
        held().remove(&(self.0, self.1));
    }
}

/// Gives every lease back, so that the next system gets its reserved address even if it identifies
/// itself differently. Call this when the network is no longer needed.
pub fn release_leases() {
    let leases = std::mem::take(&mut *held());
    for ((_, address), release) in leases {
        match release() {
            Ok(()) => info!("released the lease of {address}"),
            Err(error) => warn!("the lease of {address} cannot be released: {error}"),
        }
    }
}
