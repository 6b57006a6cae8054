//! The state that every route of the running server shares.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use anyhow::Result;
use rustls::ServerConfig;

use glowplug_base::mac::Mac;

use super::assets::Assets;
use super::challenge::Challenges;
use super::fleet::Fleet;
use super::heartbeat::LastPolls;
use super::http::media::Isos;
use super::http::tls;
use super::pxe::loaders::Loaders;
use super::rates::{self, Rates};
use super::resolver::Resolver;
use super::signing::sources::RecentSources;
use super::store::integrity::IntegrityCheck;
use super::store::pool::Pool;
use super::store::unknown;

pub struct Server {
    pub store: Pool,
    pub assets: Assets,
    pub isos: Isos,
    pub loaders: Loaders,
    pub resolver: Arc<Resolver>,
    pub challenges: Challenges,
    pub recent_sources: RecentSources,
    pub last_polls: LastPolls,
    /// Wakes the polls that wait for their machines' turns.
    pub ended_steps: tokio::sync::watch::Sender<()>,
    /// Wakes the machines that wait for approval. Another process stores an approval, so the server
    /// learns of it from the table of events.
    pub new_events: tokio::sync::watch::Sender<()>,
    /// Limits unauthenticated writes by source address. A whole rack may share one address.
    pub anonymous_writes: Rates<IpAddr>,
    /// Limits installers' reports and boot requests for each machine.
    pub reports: Rates<Mac>,
    /// Limits nodes' reports. This is separate from `reports`, which anyone can use up in a
    /// machine's name.
    pub node_reports: Rates<Mac>,
    pub loader_requests: Rates<IpAddr>,
    /// Limits how often a machine's unanswered firmware is recorded.
    pub unanswered_boots: Rates<Mac>,
    integrity: IntegrityCheck,
    current: RwLock<FleetAndTls>,
    is_stale: AtomicBool,
    is_loading: AtomicBool,
}

/// While this guard exists, the cluster file is being reloaded.
pub struct Loading<'a>(&'a Server);

impl Drop for Loading<'_> {
    fn drop(&mut self) {
        self.0.is_loading.store(false, SeqCst);
    }
}

type FleetAndTls = (Arc<Fleet>, Arc<ServerConfig>);

fn with_tls(fleet: Fleet) -> Result<FleetAndTls> {
    let config = tls::server_config(&fleet.tls)?;
    Ok((fleet.into(), config.into()))
}

impl Server {
    pub fn new(store: Pool, assets: Assets, loaders: Loaders, fleet: Fleet) -> Result<Self> {
        Ok(Self {
            store,
            assets,
            isos: Isos::default(),
            loaders,
            resolver: Arc::default(),
            challenges: Challenges::default(),
            recent_sources: RecentSources::default(),
            last_polls: LastPolls::default(),
            ended_steps: Default::default(),
            new_events: Default::default(),
            anonymous_writes: Rates::new(500, 3000),
            reports: Rates::new(5, 30),
            node_reports: Rates::new(5, 30),
            loader_requests: Rates::new(2, 20),
            unanswered_boots: Rates::one_every(Duration::from_secs(60), 5),
            integrity: IntegrityCheck::default(),
            current: RwLock::new(with_tls(fleet)?),
            is_stale: AtomicBool::new(false),
            is_loading: AtomicBool::new(false),
        })
    }

    fn fleet_and_tls(&self) -> FleetAndTls {
        self.current
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    pub fn fleet(&self) -> Arc<Fleet> {
        self.fleet_and_tls().0
    }

    pub fn tls(&self) -> Arc<ServerConfig> {
        self.fleet_and_tls().1
    }

    pub fn replace(&self, fleet: Fleet) -> Result<()> {
        let new = with_tls(fleet)?;
        let mut guard = self.current.write().unwrap_or_else(PoisonError::into_inner);
        let old = std::mem::replace(&mut *guard, new);
        // Freeing a large fleet takes a while, so the lock is released first.
        drop((guard, old));
        Ok(())
    }

    /// Marks the start of a reload. Until the result is dropped, the database may reflect a newer
    /// cluster file than `fleet` does.
    pub fn begin_loading(&self) -> Loading<'_> {
        self.is_loading.store(true, SeqCst);
        Loading(self)
    }

    /// Whether this fleet matches what was just read from the database.
    pub fn is_current(&self, fleet: &Fleet) -> bool {
        !self.is_loading.load(SeqCst) && std::ptr::eq(fleet, &*self.fleet())
    }

    /// Requests a reload of the cluster file, even though the file has not changed.
    pub fn mark_stale(&self) {
        self.is_stale.store(true, SeqCst);
    }

    pub fn take_stale(&self) -> bool {
        self.is_stale.swap(false, SeqCst)
    }

    /// Says why the database cannot be relied on, if it cannot. This call may block.
    pub fn state_problem(&self) -> Option<String> {
        match self.store.is_failing() {
            true => Some("the state cannot be written; is its disk full?".to_owned()),
            false => self.integrity.problem(&self.store.folder),
        }
    }

    pub fn allows(&self, address: IpAddr) -> bool {
        self.anonymous_writes.allows(rates::sender(address))
    }

    /// Records a request from a machine that the cluster file does not list.
    pub fn record_unknown(&self, mac: Mac, address: IpAddr) {
        if self.allows(address) {
            self.store.write_best_effort(move |db| {
                unknown::record(db, &mac.to_string(), &address.to_string())
            });
        }
    }
}
