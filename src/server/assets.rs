//! Fills the asset cache in the background, as `glowplug mirror` would. Each release and download
//! is tried by itself until it is there.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use crossbeam_channel::{Receiver, Sender, bounded};
use tracing::{info, warn};

use super::iso;
use super::store::pool::Pool;
use super::store::vault;
use crate::failure::Failure;
use crate::fetch::{Fetcher, Location, without_logins};
use crate::ignition::resource::sha256;
use crate::media::boot_folder::BootFolder;
use crate::provision::cluster_file::{Cluster, Machine};
use crate::provision::mirror::{self, Part, Wanted};
use crate::provision::own_files::OwnFiles;
use crate::sys::files;

const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

pub struct Source {
    pub base_url: Option<String>,
    pub key: Option<Location>,
    /// A mirror that is down should not hold up the others, so it gives up soon.
    pub fetcher: Fetcher,
}

pub struct Assets {
    pub folder: PathBuf,
    source: Source,
    boot_folders: Vec<BootFolder>,
    /// The prefix of each part that has never been whole, by its name.
    awaited: Mutex<BTreeMap<String, String>>,
    wanted: Mutex<Option<Vec<Part>>>,
    wake: (Sender<()>, Receiver<()>),
}

fn locked<T>(value: &Mutex<T>) -> MutexGuard<'_, T> {
    value.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Assets {
    /// Places glowplug's own files.
    pub fn new(folder: PathBuf, source: Source, own: OwnFiles) -> Result<Self> {
        let assets = Self {
            folder,
            source,
            boot_folders: own.folders.clone(),
            awaited: Mutex::default(),
            wanted: Mutex::default(),
            wake: bounded(1),
        };
        assets.mirror(&Wanted {
            own: Some(own),
            ..Wanted::default()
        })?;
        Ok(assets)
    }

    /// What machines with `cached_install` need; given a mirror, what all do.
    pub fn want(&self, cluster: &Cluster) {
        for folder in &self.boot_folders {
            if let Err(error) = iso::refresh(cluster, folder, &self.folder) {
                warn!("the ISO for {} is not made: {error:#}", folder.architecture);
            }
        }
        let Source { base_url, key, .. } = &self.source;
        let is_cached = |machine: &Machine| machine.provisioning.os.is_cached;
        if base_url.is_some() && !cluster.machines.iter().any(is_cached) {
            warn!("no machine has cached_install: true, so none installs from --base-url");
        }
        let mut wanted = Wanted {
            key: key.clone(),
            ..Wanted::default()
        };
        wanted.add_cluster(
            cluster,
            |own| base_url.is_some() || is_cached(own),
            base_url,
        );
        let parts = wanted.into_parts();
        let missing = parts.iter().filter(|part| !self.mark(part).exists());
        *locked(&self.awaited) = missing
            .map(|own| (own.name.clone(), own.prefix.clone()))
            .collect();
        *locked(&self.wanted) = Some(parts);
        let _ = self.wake.0.try_send(());
    }

    /// Whether a file with this path, or one that starts so, is yet to come.
    pub fn awaits(&self, path: &str) -> bool {
        locked(&self.awaited)
            .values()
            .any(|prefix| path.starts_with(prefix))
    }

    pub fn is_whole(&self) -> bool {
        locked(&self.awaited).is_empty()
    }

    /// It says that the part has been whole, so that a restart with the mirror down loses nothing.
    fn mark(&self, part: &Part) -> PathBuf {
        self.folder
            .join(".whole")
            .join(sha256(part.name.as_bytes()))
    }

    fn mirror(&self, wanted: &Wanted) -> Result<()> {
        let done = mirror::run(&self.source.fetcher, wanted, &self.folder);
        done.map(drop).map_err(Failure::into_error)
    }

    fn fetch(&self, part: &Part) -> Result<()> {
        self.mirror(&part.wanted)
            .and_then(|()| files::refresh(&self.mark(part), part.name.as_bytes(), 0o644))
            .map_err(|error| anyhow!("{}: {error:#}", part.name))?;
        locked(&self.awaited).remove(&part.name);
        info!("{} is in the cache", part.name);
        Ok(())
    }

    /// Runs for ever.
    pub fn fill(&self, store: &Pool) {
        let (mut parts, mut pause) = (Vec::new(), FIRST_PAUSE);
        loop {
            if let Some(new) = locked(&self.wanted).take() {
                (parts, pause) = (new, FIRST_PAUSE);
            }
            let mut problem = None;
            let tell = |problem: Option<String>| {
                store.note(move |db| vault::set(db, vault::ASSETS_PROBLEM, problem.as_deref()));
            };
            parts.retain(|part| {
                let Err(error) = self.fetch(part) else {
                    return false;
                };
                warn!("{error}");
                if !self.mark(part).exists() && problem.is_none() {
                    problem = Some(without_logins(&format!("the asset cache lacks {error}")));
                    tell(problem.clone());
                }
                true
            });
            tell(problem);
            let _ = self.wake.1.recv_deadline(Instant::now() + pause);
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}
