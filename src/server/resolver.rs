//! Machines' addresses by DNS, remembered for a moment so that requests cannot pile up on it.

use std::collections::HashMap;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::{OnceCell, Semaphore};

const DEADLINE: Duration = Duration::from_secs(4);
const MEMORY: Duration = Duration::from_secs(5);

/// A lookup holds its thread past the deadline, and other work needs threads too.
static LOOKUPS: Semaphore = Semaphore::const_new(32);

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
