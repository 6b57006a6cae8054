//! Machines' addresses by DNS, remembered for a moment so that requests cannot pile up on it.

use std::collections::HashMap;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::{OnceCell, Semaphore};

const DEADLINE: Duration = Duration::from_secs(4);
const MEMORY: Duration = Duration::from_secs(5);

const MAX_LOOKUPS: usize = 32;

/// A lookup holds its thread past the deadline, and other work needs threads too.
static LOOKUPS: Semaphore = Semaphore::const_new(MAX_LOOKUPS);

type Lookup = (Instant, Arc<OnceCell<Vec<IpAddr>>>);

/// It is asked only for names in the cluster file, which bounds it.
#[derive(Default)]
pub struct Resolver(Mutex<HashMap<String, Lookup>>);

impl Resolver {
    /// None if DNS has none, or does not answer.
    pub async fn addresses(&self, host: &str) -> Vec<IpAddr> {
        let cell = {
            let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            let fresh = || (Instant::now(), Arc::default());
            let lookup = all.entry(host.to_owned()).or_insert_with(fresh);
            if lookup.0.elapsed() > MEMORY {
                *lookup = fresh();
            }
            lookup.1.clone()
        };
        let look_up = || async {
            let found = tokio::time::timeout(DEADLINE, look_up(host.to_owned())).await;
            found.ok().flatten().unwrap_or_default()
        };
        cell.get_or_init(look_up).await.clone()
    }
}

/// Each host's addresses, asked for side by side.
pub async fn addresses_of_all(resolver: &Arc<Resolver>, hosts: Vec<String>) -> Vec<Vec<IpAddr>> {
    let mut found = Vec::new();
    // So many at a time that each has its whole deadline.
    for batch in hosts.chunks(MAX_LOOKUPS) {
        let start = |host: &String| {
            let (resolver, host) = (resolver.clone(), host.clone());
            tokio::spawn(async move { resolver.addresses(&host).await })
        };
        for lookup in Vec::from_iter(batch.iter().map(start)) {
            found.push(lookup.await.unwrap_or_default());
        }
    }
    found
}

/// The same, for a command.
pub fn resolve_all(hosts: Vec<String>) -> anyhow::Result<Vec<Vec<IpAddr>>> {
    if hosts.is_empty() {
        return Ok(Vec::new());
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()?;
    let found = runtime.block_on(addresses_of_all(&Arc::default(), hosts));
    // Dropping it would wait for DNS.
    runtime.shutdown_background();
    Ok(found)
}

async fn look_up(host: String) -> Option<Vec<IpAddr>> {
    let turn = LOOKUPS.acquire().await.ok()?;
    let found = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        (host, 0).to_socket_addrs()
    });
    Some(
        found
            .await
            .ok()?
            .ok()?
            .map(|own| own.ip().to_canonical())
            .collect(),
    )
}
