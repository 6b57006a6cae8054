//! The versions that stand where the cluster file is silent. They are those that the cluster runs,
//! so an edit that never reached a machine leaves no trace.

use anyhow::{Context, Result};

use glowplug_cluster::kube::control_plane::SERVICE_ACCOUNT_KEY;
use glowplug_cluster::kube::defaults::Baseline;
use glowplug_cluster::kube::upgrade::NodeFacts;

use super::{Db, Folder, all, execute, machines, one, secrets};

/// Those that stood when a file was last taken up.
const RECORDED: &str = "recorded";
/// Those of that file, which the first machines get.
const OFFERED: &str = "offered";

fn get(db: &Db, name: &str) -> Result<Option<Baseline>> {
    let parse = |text: String| serde_json::from_str(&text);
    let sql = "SELECT baseline FROM versions WHERE name = ?";
    let baseline = one(db, sql, [name], |row| row.get(0))?
        .map(parse)
        .transpose();
    baseline.context("its versions are a newer glowplug-server's")
}

fn set(db: &Db, name: &str, baseline: Option<&Baseline>) -> Result<()> {
    match baseline.map(serde_json::to_string).transpose()? {
        Some(json) => execute(db, "REPLACE INTO versions VALUES (?, ?)", [name, &json]),
        None => execute(db, "DELETE FROM versions WHERE name = ?", [name]),
    }
    .map(drop)
}

/// None until a machine is installed.
fn standing(db: &Db) -> Result<Option<Baseline>> {
    let Some(offered) = get(db, OFFERED)? else {
        // Secrets that came with no versions are of a cluster of the first release.
        let assumed = secrets::get(db, SERVICE_ACCOUNT_KEY)?.map(|_| Baseline::unrecorded());
        return Ok(get(db, RECORDED)?.or(assumed));
    };
    let sql = "SELECT present ->> '$.facts' FROM standings JOIN machines ON id = machine
        WHERE coalesce(identity, wanted -> 'identity') ->> 'is_controller' AND position IS NOT NULL
        AND lifecycle ->> 'state' != 'retired' AND present ->> '$.facts' IS NOT NULL";
    let reported: Vec<String> = all(db, sql, [], |row| row.get(0))?;
    let reported = reported
        .iter()
        .filter_map(|own| serde_json::from_str::<NodeFacts>(own).ok());
    let newest = reported.max_by_key(|own| (own.version().ok(), own.baseline.defaults));
    let has_system =
        |record: &machines::Record| record.state(glowplug_base::text::unix_now()).has_system();
    let first = machines::every(db)?
        .iter()
        .any(has_system)
        .then_some(offered);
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
        Some(&baseline.unwrap_or(Baseline::unrecorded())),
    )
}

/// It changes nothing, so that a cluster file can be checked first.
pub fn of(folder: &Folder) -> Result<Option<Baseline>> {
    Ok(folder.peek(standing)?.flatten())
}
