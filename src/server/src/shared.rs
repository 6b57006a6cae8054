//! What every route of the running server has.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, PoisonError, RwLock};

use anyhow::Result;
use rustls::ServerConfig;

use glowplug_base::mac::Mac;

use super::assets::Assets;
use super::challenge::Challenges;
use super::fleet::Fleet;
use super::http::tls;
use super::pxe::loaders::Loaders;
use super::rates::{self, Rates};
use super::resolver::Resolver;
use super::store::pool::Pool;
use super::store::unknown;

pub struct Server {
    pub store: Pool,
    pub assets: Assets,
    pub loaders: Loaders,
    pub resolver: Arc<Resolver>,
    pub challenges: Challenges,
    /// Changes that need no admitted key, by address. A whole rack may lie behind one.
    pub strangers: Rates<IpAddr>,
    pub reports: Rates<Mac>,
    /// Apart from installers' reports, which anyone can send in a machine's name.
    pub node_reports: Rates<Mac>,
    pub loader_requests: Rates<IpAddr>,
    in_force: RwLock<InForce>,
    is_stale: AtomicBool,
    is_loading: AtomicBool,
}

pub struct Loading<'a>(&'a Server);

impl Drop for Loading<'_> {
    fn drop(&mut self) {
        self.0.is_loading.store(false, SeqCst);
    }
}

type InForce = (Arc<Fleet>, Arc<ServerConfig>);

fn in_force(fleet: Fleet) -> Result<InForce> {
    let config = tls::server_config(&fleet.tls)?;
    Ok((fleet.into(), config.into()))
}

impl Server {
    pub fn new(store: Pool, assets: Assets, loaders: Loaders, fleet: Fleet) -> Result<Self> {
        Ok(Self {
            store,
            assets,
            loaders,
            resolver: Arc::default(),
            challenges: Challenges::default(),
            strangers: Rates::new(500, 3000),
            reports: Rates::new(5, 30),
            node_reports: Rates::new(5, 30),
            loader_requests: Rates::new(2, 20),
            in_force: RwLock::new(in_force(fleet)?),
            is_stale: AtomicBool::new(false),
            is_loading: AtomicBool::new(false),
        })
    }

    fn both(&self) -> InForce {
        self.in_force
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    pub fn fleet(&self) -> Arc<Fleet> {
        self.both().0
    }

    pub fn tls(&self) -> Arc<ServerConfig> {
        self.both().1
    }

    pub fn replace(&self, fleet: Fleet) -> Result<()> {
        let new = in_force(fleet)?;
        let mut guard = self
            .in_force
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        let old = std::mem::replace(&mut *guard, new);
        // Freeing a large fleet takes a while.
        drop((guard, old));
        Ok(())
    }

    /// Until the result is dropped, the database may be of a newer cluster file than `fleet` is.
    pub fn begin_loading(&self) -> Loading<'_> {
        self.is_loading.store(true, SeqCst);
        Loading(self)
    }

    /// Whether what was just read from the database belongs with this fleet.
    pub fn is_in_force(&self, fleet: &Fleet) -> bool {
        !self.is_loading.load(SeqCst) && std::ptr::eq(fleet, &*self.fleet())
    }

    /// Asks for the cluster file to be taken up again, though it has not changed.
    pub fn mark_stale(&self) {
        self.is_stale.store(true, SeqCst);
    }

    pub fn take_stale(&self) -> bool {
        self.is_stale.swap(false, SeqCst)
    }

    pub fn allows(&self, address: IpAddr) -> bool {
        self.strangers.allows(rates::sender(address))
    }

    /// Lists a machine that the cluster file lacks.
    pub fn hear_unknown(&self, mac: Mac, address: IpAddr) {
        if self.allows(address) {
            self.store
                .note(move |db| unknown::hear(db, &mac.to_string(), &address.to_string()));
        }
    }
}
