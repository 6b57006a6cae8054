//! Looks up machines' addresses in DNS. Results are cached briefly, so that requests cannot pile up
//! on a slow DNS server.

use std::collections::HashMap;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::{OnceCell, Semaphore};

const DEADLINE: Duration = Duration::from_secs(4);
const CACHE_LIFETIME: Duration = Duration::from_secs(5);

const MAX_LOOKUPS: usize = 32;

/// Limits concurrent lookups. A lookup keeps its thread even after its timeout, and other work
/// needs threads too.
static LOOKUPS: Semaphore = Semaphore::const_new(MAX_LOOKUPS);

/// The time at which a lookup ended, and its result. The cell is empty while the lookup runs.
type Lookup = Arc<OnceCell<(Instant, Vec<IpAddr>)>>;

/// The cache is bounded, because only names from the cluster file are looked up.
#[derive(Default)]
pub struct Resolver(Mutex<HashMap<String, Lookup>>);

impl Resolver {
    /// Returns an empty list if DNS has no address for the host, or does not answer in time.
    pub async fn addresses(&self, host: &str) -> Vec<IpAddr> {
        let cell = {
            let mut cache = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            let lookup = cache.entry(host.to_owned()).or_default();
            if (lookup.get()).is_some_and(|(ended, _)| ended.elapsed() > CACHE_LIFETIME) {
                *lookup = Arc::default();
            }
            lookup.clone()
        };
        let look_up = || async {
            let addresses = tokio::time::timeout(DEADLINE, look_up(host.to_owned())).await;
            (Instant::now(), addresses.ok().flatten().unwrap_or_default())
        };
        cell.get_or_init(look_up).await.1.clone()
    }
}

/// Returns each host's addresses. The lookups run concurrently.
pub async fn addresses_of_all(resolver: &Arc<Resolver>, hosts: Vec<String>) -> Vec<Vec<IpAddr>> {
    let mut addresses = Vec::new();
    // A batch is no larger than the limit on lookups, so that no lookup spends its timeout
    // queueing.
    for batch in hosts.chunks(MAX_LOOKUPS) {
        let start = |host: &String| {
            let (resolver, host) = (resolver.clone(), host.clone());
            tokio::spawn(async move { resolver.addresses(&host).await })
        };
        for lookup in Vec::from_iter(batch.iter().map(start)) {
            addresses.push(lookup.await.unwrap_or_default());
        }
    }
    addresses
}

/// A blocking form of `addresses_of_all`, for commands.
pub fn resolve_all(hosts: Vec<String>) -> anyhow::Result<Vec<Vec<IpAddr>>> {
    if hosts.is_empty() {
        return Ok(Vec::new());
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()?;
    let addresses = runtime.block_on(addresses_of_all(&Arc::default(), hosts));
    // Dropping the runtime would wait for DNS.
    runtime.shutdown_background();
    Ok(addresses)
}

async fn look_up(host: String) -> Option<Vec<IpAddr>> {
    let permit = LOOKUPS.acquire().await.ok()?;
    let addresses = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        (host, 0).to_socket_addrs()
    });
    Some(
        addresses
            .await
            .ok()?
            .ok()?
            .map(|address| address.ip().to_canonical())
            .collect(),
    )
}
