//! The versions that stand where the cluster file is silent. They are those that the cluster runs,
//! so an edit that never reached a machine leaves no trace.

use anyhow::{Context, Result};

use super::{Db, Folder, all, connect, one, vault, version_of};
use crate::kube::control_plane::SERVICE_ACCOUNT_KEY;
use crate::kube::defaults::{Baseline, Defaults};
use crate::kube::upgrade::Facts;

/// Those that stood when a file was last taken up.
const RECORDED: &str = "versions";
/// Those of that file, which the first machines get.
const OFFERED: &str = "offered-versions";

fn get(db: &Db, name: &str) -> Result<Option<Baseline>> {
    let parse = |text: String| serde_json::from_str(&text);
    let baseline = vault::get(db, name)?.map(parse).transpose();
    baseline.context("its versions are a newer glowplug-server's")
}

fn set(db: &Db, name: &str, baseline: Option<&Baseline>) -> Result<()> {
    let text = baseline.map(serde_json::to_string).transpose()?;
    vault::set(db, name, text.as_deref())
}

/// None until a machine is installed.
fn standing(db: &Db) -> Result<Option<Baseline>> {
    let Some(offered) = get(db, OFFERED)? else {
        // Secrets that came with no versions are of a cluster of the first release.
        let assumed = vault::get(db, SERVICE_ACCOUNT_KEY)?.map(|_| Defaults::First.baseline());
        return Ok(get(db, RECORDED)?.or(assumed));
    };
    let sql = "SELECT present ->> '$.facts' FROM standings JOIN machines ON id = machine
        WHERE is_controller AND position IS NOT NULL AND present ->> '$.facts' IS NOT NULL";
    let reported: Vec<String> = all(db, sql, [], |row| row.get(0))?;
    let reported = reported
        .iter()
        .filter_map(|own| serde_json::from_str::<Facts>(own).ok());
    let newest = reported.max_by_key(|own| (own.version().ok(), own.baseline.defaults));
    let sql = "SELECT 1 FROM machines WHERE is_installed OR booted_at IS NOT NULL LIMIT 1";
    let first = one(db, sql, [], |_| Ok(()))?.map(|()| offered);
    Ok(newest
        .map(|own| own.baseline)
        .or(get(db, RECORDED)?)
        .or(first))
}

/// Called as a file with these is taken up, before anything else is stored.
pub fn offer(db: &Db, baseline: &Baseline) -> Result<()> {
    set(db, RECORDED, standing(db)?.as_ref())?;
    set(db, OFFERED, Some(baseline))
}

/// For a cluster that was made elsewhere.
pub fn adopt(db: &Db, baseline: Option<Baseline>) -> Result<()> {
    set(
        db,
        RECORDED,
        Some(&baseline.unwrap_or(Defaults::First.baseline())),
    )
}

/// It changes nothing, so that a cluster file can be checked first.
pub fn of(folder: &Folder) -> Result<Option<Baseline>> {
    let path = folder.database();
    let read = || {
        let db = connect(&path)?;
        if version_of(&db)? == 0 {
            Ok(None)
        } else {
            standing(&db)
        }
    };
    let found = path.exists().then(read).transpose();
    Ok(found.with_context(|| path.display().to_string())?.flatten())
}
