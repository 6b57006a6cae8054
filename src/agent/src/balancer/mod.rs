//! `glowplug balance`, which relays a node's connections to an API server that is ready.
//!
//! `backends` turns the node's list into addresses, `pool` checks each address and chooses among
//! them, and `relay` moves the bytes. TLS passes through unchanged.

pub mod backends;
mod pool;
mod relay;

use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tracing::info;

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::sys::daemon::{self, StopSignals};
use glowplug_base::sys::wait;
use glowplug_cluster::kube::balancer::ADDRESS;

use crate::record;
use crate::root::Root;
use pool::Pool;

/// When the balancer stops, it closes each connection once that has been quiet for this long, so
/// that it does not cut a request off.
const QUIET_PERIOD: Duration = Duration::from_millis(500);
/// New connections wait for the next balancer meanwhile, so this is well below clients' timeouts.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);

/// Relays connections until the process is told to stop.
pub fn run(config: Option<&Path>, root: &Root) -> Result<(), Failure> {
    let prepare = || {
        let signals = StopSignals::hold_back()?;
        let listener = (daemon::passed_listener())
            .map_or_else(|| TcpListener::bind(ADDRESS), Ok)
            .with_context(|| format!("listening on {ADDRESS}; is another balancer running?"))?;
        Ok((signals, listener, first_backends(config, root)?))
    };
    let (signals, listener, urls) = prepare().map_err(Refused)?;
    serve(&signals, listener, urls, root).map_err(Failed)
}

/// Returns the stored list, or the one from the settings if `glowplug node` has stored none yet.
fn first_backends(config: Option<&Path>, root: &Root) -> Result<Vec<String>> {
    if let Some(urls) = backends::read(root) {
        return Ok(urls);
    }
    let path = record::config_path(config, root)?;
    let urls = record::load_settings(&path, root)?.balanced_urls();
    ensure!(
        !urls.is_empty(),
        "{} names no API server; set api_backends",
        path.display()
    );
    Ok(urls)
}

fn serve(
    signals: &StopSignals,
    listener: TcpListener,
    urls: Vec<String>,
    root: &Root,
) -> Result<()> {
    let pool = Arc::new(Pool::new(root));
    let (followed_pool, followed_root) = (pool.clone(), root.clone());
    thread::Builder::new().spawn(move || {
        backends::follow(urls, &followed_root, |addresses| {
            followed_pool.set(addresses)
        })
    })?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()?;
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    let accepting = runtime.spawn(relay::accept_all(listener, pool.clone()));
    info!("listening on {ADDRESS}");
    signals.wait()?;
    accepting.abort();
    // A connection that has just been accepted may not have reached the pool yet.
    let has_tasks = || runtime.metrics().num_alive_tasks() > 0;
    wait::until(STOP_TIMEOUT, || {
        pool.close_quiet_connections(QUIET_PERIOD);
        !has_tasks()
    });
    Ok(())
}
