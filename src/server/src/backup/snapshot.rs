//! The server's copy of the newest snapshot of etcd. A controller sends it for each backup, and gets it
//! back after a disaster.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use tracing::info;

use glowplug_agent::etcd::snapshot::check_digest;
use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::sys::files::{self, TemporaryFile};
use glowplug_base::text;
use glowplug_cluster::guard;
use glowplug_cluster::guard::restore::RestoreEtcd;
use glowplug_cluster::node_task::NodeTask;
use glowplug_cluster::rotation::Phase;

use super::archive::SnapshotInfo;
use crate::jobs::nodes;
use crate::store::directory::Directory;
use crate::store::machines::{self, Record};
use crate::store::rotations::{self, Stage};
use crate::store::{self, Db, Folder, events};
use crate::{cluster_state, diagnostics, health};

pub fn open(folder: &Folder) -> Option<File> {
    File::open(folder.snapshot()).ok()
}

pub fn describe(file: &File) -> Result<SnapshotInfo> {
    let metadata = file.metadata()?;
    Ok(SnapshotInfo {
        taken_at: metadata.mtime(),
        bytes: metadata.len(),
    })
}

/// Has a controller send a new snapshot, unless the cluster has never had etcd.
pub fn refresh(folder: &Folder) -> Result<()> {
    if folder.peek(nodes::has_had_etcd)? != Some(true) {
        return Ok(());
    }
    ensure!(
        folder.is_claimed(),
        "no server runs, so no controller can send one"
    );
    let db = folder.open()?;
    let controller = nodes::serving_etcd(&db)?.context("no controller reports a healthy etcd")?;
    info!("asking {} for a snapshot of etcd", controller.listing.name);
    files::remove_abandoned_temporary_files(&folder.0);
    let draft = TemporaryFile::new(&folder.snapshot(), 0o600)?;
    folder.chown_to_owner(draft.temporary_path())?;
    let transfer = files::name_of(draft.temporary_path());
    diagnostics::task_output(
        &db,
        folder,
        &controller,
        &NodeTask::SendSnapshot { transfer },
    )?;
    check_digest(draft.temporary_path()).context("the snapshot that arrived")?;
    draft.publish()
}

/// A restore of etcd that the guard has approved.
pub struct EtcdRestore {
    pub controller: Record,
    pub snapshot: SnapshotInfo,
    /// Whether the snapshot may be from before a rotation ended.
    pub may_predate_rotation: bool,
}

pub fn plan_restore(db: &Db, folder: &Folder, name: Option<&str>, now: i64) -> Result<EtcdRestore> {
    let snapshot = open(folder)
        .context("the server has no snapshot of etcd; restore a backup that has one")?;
    ensure!(
        folder.is_claimed(),
        "no server runs on {}; start glowplug-server run",
        folder.0.display()
    );
    let directory = Directory::load(db)?;
    let action = RestoreEtcd {
        machine: name
            .map(|name| directory.listed(name))
            .transpose()?
            .map(|record| record.id),
        reachable: &health::reachable(db, now)?,
    };
    let controller = guard::approve(&cluster_state::of_controllers(db, now)?, action)?;
    let snapshot = describe(&snapshot)?;
    Ok(EtcdRestore {
        controller: machines::get(db, *controller)?,
        may_predate_rotation: (rotations::last(db)?)
            .is_some_and(|rotation| rotation.outdates_snapshot(snapshot.taken_at)),
        snapshot,
    })
}

pub fn restore(db: &Db, folder: &Folder, plan: &EtcdRestore) -> Result<(), Failure> {
    let command = format!("restore-etcd, from {}", text::date(plan.snapshot.taken_at));
    events::command(db, plan.controller.id, &command).map_err(Refused)?;
    let task = NodeTask::RestoreSnapshot {
        transfer: files::name_of(&folder.snapshot()),
        size: plan.snapshot.bytes,
    };
    repeat_rewrite(folder).map_err(Refused)?;
    diagnostics::task_output(db, folder, &plan.controller, &task)
        .map(drop)
        .map_err(Failed)
}

/// Takes a rotation back to before its scan of etcd, so that it drops no key that the restored Secrets
/// need.
fn repeat_rewrite(folder: &Folder) -> Result<()> {
    store::transact(&mut folder.open()?, |db| match rotations::unfinished(db)? {
        Some(rotation) if rotation.phase == Phase::Use => rotations::change(db, |rotation| {
            rotation.stage = rotation.stage.min(Stage::RollingOut);
        }),
        _ => Ok(()),
    })
}
