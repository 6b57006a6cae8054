//! The list of API servers behind the balancer, and their addresses. Both are kept on disk, so the
//! balancer needs neither glowplug-server nor DNS to go on working.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{SocketAddr, ToSocketAddrs};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::warn;

use glowplug_base::sys::files;
use glowplug_cluster::kube::names;

use crate::file::File;
use crate::root::Root;

/// One URL on each line. The balancer does not follow the settings file, because an upgrade stores
/// that only after the node has proved healthy with the new list.
const LIST_PATH: &str = "/etc/kubernetes/config/api-backends";
const ADDRESSES_PATH: &str = "/var/lib/glowplug/balancer/addresses.json";
const LIST_INTERVAL: Duration = Duration::from_millis(500);
const LOOKUP_INTERVAL: Duration = Duration::from_secs(30);
/// The time between lookups of a name that has never had an address.
const FIRST_LOOKUP_INTERVAL: Duration = Duration::from_secs(2);
/// How often to see whether a lookup has finished.
const LOOKUP_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_ADDRESSES_PER_NAME: usize = 8;

/// The addresses that each URL's host last had.
type Addresses = BTreeMap<String, BTreeSet<SocketAddr>>;

pub(crate) fn file(urls: &[String]) -> File {
    let lines: String = urls.iter().map(|url| format!("{url}\n")).collect();
    File::optional(LIST_PATH, (!urls.is_empty()).then_some(lines))
}

/// Returns `None` if the list is missing or empty.
pub(crate) fn read(root: &Root) -> Option<Vec<String>> {
    let text = String::from_utf8(root.read(LIST_PATH)?).ok()?;
    let urls = Vec::from_iter(text.split_whitespace().map(str::to_owned));
    (!urls.is_empty()).then_some(urls)
}

/// Returns no address if the lookup fails.
fn look_up(url: &str) -> BTreeSet<SocketAddr> {
    let found = names::host_and_port(url).and_then(|host| host.to_socket_addrs().ok());
    let sorted = BTreeSet::from_iter(found.into_iter().flatten());
    sorted.into_iter().take(MAX_ADDRESSES_PER_NAME).collect()
}

/// Each name is looked up on a thread of its own, so that a slow name server delays nothing else.
enum Lookup {
    Running(JoinHandle<BTreeSet<SocketAddr>>),
    DueAt(Instant),
}

impl Lookup {
    /// Starts the lookup if it is due, or stores its result if it has finished. A name keeps its
    /// addresses if the lookup fails.
    fn advance(self, url: &str, known: &mut Addresses) -> Self {
        match self {
            Self::DueAt(due) if due <= Instant::now() => {
                let url = url.to_owned();
                let started = thread::Builder::new().spawn(move || look_up(&url));
                started.map_or(Self::DueAt(due + FIRST_LOOKUP_INTERVAL), Self::Running)
            }
            Self::Running(thread) if thread.is_finished() => {
                let found = thread.join().unwrap_or_default();
                if !found.is_empty() {
                    known.insert(url.to_owned(), found);
                }
                let pause = match known.contains_key(url) {
                    true => LOOKUP_INTERVAL,
                    false => FIRST_LOOKUP_INTERVAL,
                };
                Self::DueAt(Instant::now() + pause)
            }
            unchanged => unchanged,
        }
    }
}

/// Follows the list and its names for ever, and passes the addresses to `on_change` whenever they
/// change. `urls` applies until there is a stored list.
pub(super) fn follow(
    mut urls: Vec<String>,
    root: &Root,
    on_change: impl Fn(BTreeSet<SocketAddr>),
) -> ! {
    let stored = root.read(ADDRESSES_PATH).unwrap_or_default();
    let mut known: Addresses = serde_json::from_slice(&stored).unwrap_or_default();
    let (mut lookups, mut in_use) = (BTreeMap::<String, Lookup>::new(), Addresses::new());
    loop {
        urls = read(root).unwrap_or(urls);
        let mut advance = |url: &String| {
            let lookup = lookups.remove(url).unwrap_or(Lookup::DueAt(Instant::now()));
            (url.clone(), lookup.advance(url, &mut known))
        };
        lookups = BTreeSet::from_iter(&urls)
            .into_iter()
            .map(&mut advance)
            .collect();
        known.retain(|url, _| urls.contains(url));
        // The old addresses stay in use until a new list has an address.
        if known != in_use && !known.is_empty() {
            in_use.clone_from(&known);
            on_change(known.values().flatten().copied().collect());
            if let Err(error) = store(&known, root) {
                warn!(
                    "the controllers' addresses are not saved, so a restart will need DNS: {error:#}"
                );
            }
        }
        let is_waiting = |(url, lookup): (&String, &Lookup)| {
            matches!(lookup, Lookup::Running(_)) && !known.contains_key(url)
        };
        thread::sleep(match lookups.iter().any(is_waiting) {
            true => LOOKUP_POLL_INTERVAL,
            false => LIST_INTERVAL,
        });
    }
}

fn store(known: &Addresses, root: &Root) -> Result<()> {
    files::refresh(
        &root.path(ADDRESSES_PATH)?,
        &serde_json::to_vec(known)?,
        0o644,
    )
}
