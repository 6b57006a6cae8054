//! The running server's background loop. It reloads the cluster file after an edit, applies
//! deadlines that have passed, stores the heartbeat, and copies new events to the log.

use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow};
use tracing::{error, info};

use glowplug_base::sys::lease;
use glowplug_base::text;

use super::inputs::stamp;
use super::loader::{self, Loader};
use super::shared::Server;
use super::store::last_load::Stamp;
use super::store::{self, Db, diagnostics, events, uptime};
use super::{deadlines, heartbeat};

const INTERVAL: Duration = Duration::from_millis(250);
/// A refused file is retried this often, because the cause may lie outside it, such as a full disk
/// or a missing key file.
const RETRY_INTERVAL: Duration = Duration::from_secs(15);
/// A file that stays open for writing longer than this is reported.
const WRITER_TIMEOUT: Duration = Duration::from_secs(10);

/// Why the current cluster file has not been loaded.
struct Refusal {
    at: Instant,
    problem: String,
    /// A file was open for writing, so the load is retried as soon as it is closed.
    awaits_writer: bool,
}

struct Watch<'a> {
    server: &'a Server,
    loader: Loader,
    refusal: Option<Refusal>,
    /// The files' stamps at the last check, and the time at which they last changed.
    seen: (Vec<Stamp>, Instant),
}

/// Returns only when the server must stop. `problem` says why the server started with the last good
/// file, if it did.
pub fn run(server: &Server, loader: Loader, mut db: Db, problem: Option<String>) -> Error {
    let database = server.store.folder.database();
    let identity = || stamp(&database).map(|(inode, ..)| inode);
    let (first_identity, mut logged) = (identity(), events::last_id(&db).unwrap_or_default());
    let mut watch = Watch {
        server,
        loader,
        refusal: None,
        seen: (Vec::new(), Instant::now()),
    };
    problem
        .into_iter()
        .for_each(|problem| watch.refuse(problem, true));
    let mut heartbeat_at = text::unix_now();
    while identity() == first_identity {
        std::thread::sleep(INTERVAL);
        let now = text::unix_now();
        if !(0..uptime::HEARTBEAT_SECONDS).contains(&(now - heartbeat_at)) {
            let _ = store::transact(&mut db, |db| heartbeat::store(db, &server.last_polls, now));
            let _ = diagnostics::remove_expired(&db, now);
            heartbeat_at = now;
        }
        let _ = deadlines::store_passed(&mut db, now);
        let logged_before = logged;
        log_events(&db, &mut logged);
        if logged != logged_before {
            server.new_events.send_replace(());
        }
        watch.reload_if_due(&mut db);
    }
    anyhow!(
        "{} was removed or replaced, so no more changes can be stored; restore a backup",
        database.display()
    )
}

impl Watch<'_> {
    fn has_writer(&self) -> bool {
        self.loader
            .inputs
            .keys()
            .any(|path| lease::has_writer(path))
    }

    fn reload_if_due(&mut self, db: &mut Db) {
        let stamps: Vec<_> = self.loader.inputs.keys().map(|path| stamp(path)).collect();
        // Not every writer can be detected, so a file is also left alone until it has stopped
        // changing.
        if stamps != self.seen.0 {
            self.seen = (stamps, Instant::now());
            return;
        }
        let is_edited = !stamps.iter().eq(self.loader.inputs.values());
        let is_due = match &self.refusal {
            _ if is_edited => self.seen.1.elapsed() > WRITER_TIMEOUT || !self.has_writer(),
            Some(refusal) if refusal.awaits_writer => !self.has_writer(),
            Some(refusal) if refusal.at.elapsed() > RETRY_INTERVAL => true,
            _ => self.server.take_stale(),
        };
        if !is_due {
            return;
        }
        match self.reload(db) {
            Ok(()) => self.refusal = None,
            Err(error) => {
                // On a full disk the problem cannot be stored, but it can still be logged.
                let _ = store::transact(db, |db| self.loader.note_refusal(db, &error));
                self.refuse(loader::describe_refusal(&error), is_edited);
            }
        }
    }

    fn refuse(&mut self, problem: String, is_new_edit: bool) {
        if is_new_edit
            || self
                .refusal
                .as_ref()
                .is_none_or(|earlier| earlier.problem != problem)
        {
            error!("{problem}");
        }
        self.refusal = Some(Refusal {
            at: Instant::now(),
            problem,
            awaits_writer: self.has_writer(),
        });
    }

    fn reload(&mut self, db: &mut Db) -> Result<()> {
        let (server, folder) = (self.server, &self.server.store.folder);
        let candidate = self.loader.read(folder)?;
        // No request may see the new rows beside the old file.
        let loading = server.begin_loading();
        let fleet = self.loader.load(db, folder, candidate, text::unix_now())?;
        let count = fleet.cluster.machines.len();
        server.assets.want(&fleet);
        server.replace(fleet)?;
        drop(loading);
        info!(
            "reloaded {}, with {count} machine(s)",
            self.loader.path.display()
        );
        Ok(())
    }
}

/// Logs the events after `logged`. They come from the database, so that the log shows only what was
/// stored, and includes operators' commands.
fn log_events(db: &Db, logged: &mut i64) {
    for event in events::after(db, *logged).unwrap_or_default() {
        info!("{}: {}", event.machine.unwrap_or(event.kind), event.text);
        *logged = event.id;
    }
}
