//! Checks the database for corruption, for `/healthz`.

use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Result, ensure};

use glowplug_base::text;

use super::{Db, Folder, explain};

/// A result is reused for this many times as long as its check took. A small database is then checked
/// at nearly every request, and a large one takes only a small share of the server's time.
const REUSE_FACTOR: u32 = 50;

/// Fails if SQLite's `check`, such as `quick_check`, finds damage.
pub fn verify(db: &Db, check: &str) -> Result<()> {
    let verdict: String = db.pragma_query_value(None, check, |row| row.get(0))?;
    ensure!(
        verdict == "ok",
        "it is damaged: {}",
        text::excerpt(&verdict)
    );
    Ok(())
}

/// The last result, and the time until which it is reused.
#[derive(Default)]
pub struct IntegrityCheck(Mutex<Option<(Option<String>, Instant)>>);

impl IntegrityCheck {
    /// Returns what is wrong with the database, if anything. It uses a new connection, because the
    /// others may have the damaged pages cached.
    pub fn problem(&self, folder: &Folder) -> Option<String> {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let started = Instant::now();
        last.take_if(|(_, until)| started >= *until);
        let check = || {
            let verdict = folder
                .open()
                .and_then(|db| verify(&db, "quick_check").map_err(explain));
            let problem = verdict.err().map(|error| {
                format!("the state fails its check, and may need a restore: {error:#}")
            });
            (problem, Instant::now() + started.elapsed() * REUSE_FACTOR)
        };
        last.get_or_insert_with(check).0.clone()
    }
}
