//! What the running server does with BMCs by itself. It never switches any power here.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use tracing::warn;

use glowplug_base::sys::{files, threads};
use glowplug_base::text;

use super::access::Access;
use crate::iso;
use crate::shared::Server;
use crate::store::media::{self, Medium};
use crate::store::{Db, Folder, bmcs, installs, jobs, machines};

const PARALLEL: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(60);
const POWER_INTERVAL: Duration = Duration::from_secs(300);
const MEDIA_INTERVAL: Duration = Duration::from_secs(1);
/// An ISO that no installer has reported from is ejected after this long.
const MEDIUM_SECONDS: i64 = 2 * 3600;

/// Keeps the stored power states current. A BMC that no command has contacted yet is left alone, so
/// that an edit of the cluster file sends no login anywhere.
pub fn read_power_states(folder: &Folder) {
    loop {
        std::thread::sleep(POWER_INTERVAL);
        let mut records = folder
            .open()
            .and_then(|db| bmcs::every(&db))
            .unwrap_or_default();
        records.retain(|record| record.since.is_some());
        // Each failure is stored for its machine.
        let _ = threads::limited(&records, PARALLEL, |record| {
            refresh(folder, record.machine, TIMEOUT)
        });
    }
}

pub fn refresh(folder: &Folder, machine: i64, timeout: Duration) -> Result<()> {
    let db = folder.open()?;
    let access = Access::open(&db, folder, machine, timeout)?;
    access.power().map(drop)
}

/// An installer runs from memory, so its first report shows that it needs its ISO no more. Nor does a
/// machine whose reinstall or wipe was cancelled.
fn is_spent(db: &Db, medium: &Medium) -> Result<bool> {
    let (record, now) = (machines::get(db, medium.machine)?, text::unix_now());
    let report = installs::get(db, &record.listing.mac)?;
    let is_wiped = jobs::of(db, record.id)?.is_some_and(|job| job.offered_wipe().is_some());
    Ok(report.is_some_and(|report| report.at > medium.inserted_at)
        || (record.boots_from_disk(now) && !is_wiped)
        || (now - medium.inserted_at).abs() > MEDIUM_SECONDS)
}

/// Each eject has a thread of its own, so that a slow BMC delays no other machine's.
pub fn eject_used_media(server: &Server) {
    let ejecting = Arc::new(Mutex::new(HashSet::new()));
    let lock = |set: &Mutex<HashSet<String>>, change: &dyn Fn(&mut HashSet<String>) -> bool| {
        change(&mut set.lock().unwrap_or_else(PoisonError::into_inner))
    };
    loop {
        std::thread::sleep(MEDIA_INTERVAL);
        let links = files::entries(&iso::media_folder(&server.assets.folder));
        let Ok(inserted) = server.store.read(media::inserted) else {
            continue;
        };
        let ids = HashSet::<_>::from_iter(inserted.iter().map(|medium| medium.id.clone()));
        for link in links
            .iter()
            .filter(|link| !ids.contains(&files::name_of(link)))
        {
            let _ = std::fs::remove_file(link);
        }
        for medium in inserted {
            if server
                .store
                .read(|db| is_spent(db, &medium))
                .unwrap_or(false)
                && lock(&ejecting, &|set| set.insert(medium.id.clone()))
            {
                let (folder, ejecting) = (server.store.folder.clone(), ejecting.clone());
                let _ = std::thread::Builder::new().spawn(move || {
                    if let Err(error) = eject(&folder, &medium) {
                        warn!("{error:#}");
                    }
                    lock(&ejecting, &|set| set.remove(&medium.id));
                });
            }
        }
    }
}

/// The URL ends even if the BMC fails, so that the machine cannot boot from it again.
fn eject(folder: &Folder, medium: &Medium) -> Result<()> {
    let db = folder.open()?;
    let access = Access::open(&db, folder, medium.machine, TIMEOUT);
    let ejected = access.and_then(|access| match media::with_id(&db, &medium.id)? {
        Some(_) => access.control(&|_| false)?.eject(),
        // A command has inserted another ISO meanwhile.
        None => Ok(()),
    });
    media::withdraw(&db, &medium.id).and(ejected)
}
