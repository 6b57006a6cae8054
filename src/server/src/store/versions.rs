//! The versions that apply where the cluster file names none. They follow what the cluster runs, so
//! an edit that never reached a machine leaves no trace.

use anyhow::{Context, Result};

use glowplug_cluster::kube::control_plane::SERVICE_ACCOUNT_KEY;
use glowplug_cluster::kube::defaults::Baseline;
use glowplug_cluster::kube::upgrade::NodeFacts;

use super::{Db, Folder, execute, machines, query_all, query_one, secrets};

/// The versions that were in effect when a cluster file was last loaded.
const RECORDED: &str = "recorded";
/// The versions of that cluster file, which the first machines are installed with.
const OFFERED: &str = "offered";

fn get(db: &Db, name: &str) -> Result<Option<Baseline>> {
    let parse = |text: String| serde_json::from_str(&text);
    let sql = "SELECT baseline FROM versions WHERE name = ?";
    let baseline = query_one(db, sql, [name], |row| row.get(0))?
        .map(parse)
        .transpose();
    baseline.context("its versions were stored by a newer glowplug-server")
}

fn set(db: &Db, name: &str, baseline: Option<&Baseline>) -> Result<()> {
    match baseline.map(serde_json::to_string).transpose()? {
        Some(json) => execute(db, "REPLACE INTO versions VALUES (?, ?)", [name, &json]),
        None => execute(db, "DELETE FROM versions WHERE name = ?", [name]),
    }
    .map(drop)
}

/// Returns the versions in effect, or None until a machine is installed.
fn in_effect(db: &Db) -> Result<Option<Baseline>> {
    let Some(offered) = get(db, OFFERED)? else {
        // Secrets that came with no versions belong to a cluster of the first release.
        let assumed = secrets::get(db, SERVICE_ACCOUNT_KEY)?.map(|_| Baseline::unrecorded());
        return Ok(get(db, RECORDED)?.or(assumed));
    };
    let sql = "SELECT present ->> '$.facts' FROM standings JOIN machines ON id = machine
        WHERE coalesce(identity ->> 'is_controller', machines.is_controller) AND position IS NOT NULL
        AND lifecycle ->> 'state' != 'retired' AND present ->> '$.facts' IS NOT NULL";
    let reported: Vec<String> = query_all(db, sql, [], |row| row.get(0))?;
    let reported = reported
        .iter()
        .filter_map(|json| serde_json::from_str::<NodeFacts>(json).ok());
    let newest = reported.max_by_key(|facts| (facts.version().ok(), facts.baseline.defaults));
    if let Some(known) = newest.map(|facts| facts.baseline).or(get(db, RECORDED)?) {
        return Ok(Some(known));
    }
    let has_system =
        |record: &machines::Record| record.state(glowplug_base::text::unix_now()).has_system();
    Ok(machines::every(db)?
        .iter()
        .any(has_system)
        .then_some(offered))
}

/// Records the versions of a cluster file that is being loaded. Call this before storing the
/// machines.
pub fn offer(db: &Db, baseline: &Baseline) -> Result<()> {
    set(db, RECORDED, in_effect(db)?.as_ref())?;
    set(db, OFFERED, Some(baseline))
}

/// Records the versions of a cluster that was created elsewhere.
pub fn adopt(db: &Db, baseline: Option<Baseline>) -> Result<()> {
    set(
        db,
        RECORDED,
        Some(&baseline.unwrap_or(Baseline::unrecorded())),
    )
}

/// Returns the versions in effect. It changes nothing, so that a cluster file can be checked first.
pub fn of(folder: &Folder) -> Result<Option<Baseline>> {
    Ok(folder.peek(in_effect)?.flatten())
}
