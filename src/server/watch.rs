//! Keeps the running server in step with its cluster file, gives up on a rollout that is stuck, and
//! copies the record to its log.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow};
use tracing::{error, info};

use super::fleet::{self, Fleet};
use super::inputs::{self, Inputs, stamp};
use super::rollout::turns;
use super::rollout::wanted::Digests;
use super::shared::Server;
use super::store::{self, Db, Folder, events, steps, vault, versions};
use crate::fetch::without_logins;
use crate::ignition::resource::sha256_of;
use crate::provision::cluster_file::served::ServedBy;
use crate::provision::cluster_file::{Cluster, Reading};
use crate::provision::own_files::OwnFiles;

const INTERVAL: Duration = Duration::from_millis(250);
/// A file may be refused for a cause outside it, such as a full disk or a missing key file.
const RETRY: Duration = Duration::from_secs(15);

pub struct Watch {
    path: PathBuf,
    by: ServedBy,
    own: OwnFiles,
    glowplug: Digests,
    inputs: Inputs,
}

impl Watch {
    pub fn new(path: &Path, by: ServedBy, own: OwnFiles) -> Result<Self> {
        let digest = |(&architecture, path): (_, &PathBuf)| Ok((architecture, sha256_of(path)?));
        Ok(Self {
            path: path.to_owned(),
            by,
            glowplug: own.binaries.iter().map(digest).collect::<Result<_>>()?,
            own,
            inputs: Inputs::new(),
        })
    }

    pub fn take_up(&self, db: &mut Db, folder: &Folder, cluster: Cluster) -> Result<Fleet> {
        store::transact(db, |db| Fleet::take_up(db, folder, cluster, &self.glowplug))
    }

    pub fn read(&mut self, folder: &Folder) -> Result<Cluster> {
        let (inputs, recorded) = (RefCell::new(Inputs::new()), versions::of(folder)?);
        let note = |path: &Path| {
            _ = inputs
                .borrow_mut()
                .entry(path.to_owned())
                .or_insert(stamp(path))
        };
        note(&self.path);
        let cluster = fleet::check(
            &self.path,
            &Reading {
                by: self.by,
                recorded: recorded.as_ref(),
                note: &note,
            },
        );
        self.inputs = inputs.take();
        cluster.and_then(|cluster| self.own.check_for(&cluster).map(|()| cluster))
    }

    /// Returns only when the server must stop.
    pub fn run(mut self, server: &Server, mut db: Db) -> Error {
        let database = server.store.folder.database();
        let identity = || stamp(&database).map(|(inode, ..)| inode);
        let (own, mut logged) = (identity(), events::last_id(&db).unwrap_or_default());
        let (mut last_seen, mut refusal) = (Vec::new(), None::<(Instant, String)>);
        // No machine is to blame for the time that the server was down.
        let _ = steps::restart_clock(&db);
        while identity() == own {
            let _ = inputs::record(&db, &self.inputs);
            std::thread::sleep(INTERVAL);
            if steps::open(&db, 1).is_ok_and(|open| !open.is_empty()) {
                let _ = store::transact(&mut db, turns::give_up_if_overdue);
            }
            log_events(&db, &mut logged);
            let seen: Vec<_> = self.inputs.keys().map(|path| stamp(path)).collect();
            // A file that is still being written may be a good one with fewer machines.
            let is_edited = seen == last_seen && !seen.iter().eq(self.inputs.values());
            last_seen = seen;
            let is_due = refusal.as_ref().is_some_and(|(at, _)| at.elapsed() > RETRY);
            let is_at_rest = last_seen.iter().eq(self.inputs.values());
            if is_edited || is_due || (is_at_rest && server.take_stale()) {
                let earlier = refusal
                    .take()
                    .filter(|_| !is_edited)
                    .map(|(_, cause)| cause);
                refusal = self
                    .reload(server, &mut db)
                    .err()
                    .map(|error| (Instant::now(), report(&db, &error, earlier)));
            }
        }
        anyhow!(
            "{} was removed or replaced, so nothing more could be remembered; restore a backup",
            database.display()
        )
    }

    fn reload(&mut self, server: &Server, db: &mut Db) -> Result<()> {
        let folder = &server.store.folder;
        let cluster = self.read(folder)?;
        let fleet = self.take_up(db, folder, cluster)?;
        let count = fleet.cluster.machines.len();
        server.assets.want(&fleet.cluster);
        server.replace(fleet)?;
        info!("took up {}, with {count} machine(s)", self.path.display());
        Ok(())
    }
}

fn report(db: &Db, error: &Error, earlier: Option<String>) -> String {
    let problem = without_logins(&format!(
        "the last good cluster file stays in force: {error:#}"
    ));
    if earlier.as_ref() != Some(&problem) {
        error!("{problem}");
    }
    let _ = vault::set(db, vault::CLUSTER_PROBLEM, Some(&problem));
    problem
}

/// From the database, so that the log has only what was stored, and operators' commands too.
fn log_events(db: &Db, logged: &mut i64) {
    for event in events::after(db, *logged).unwrap_or_default() {
        info!("{}: {}", event.machine.unwrap_or(event.kind), event.text);
        *logged = event.id;
    }
}
