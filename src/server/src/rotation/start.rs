//! Has the guard approve a rotation, and stores it with its new keys.

use anyhow::{Result, ensure};
use serde_json::{Map, Value};

use glowplug_base::text;
use glowplug_cluster::guard;
use glowplug_cluster::guard::approval::Approved;
use glowplug_cluster::guard::rotation::{NewKeys, Rotate};
use glowplug_cluster::rotation::{KeyKind, Phase, list};
use glowplug_provision::cluster_file::served::UPSTREAM_KEYS;

use super::{attendance, keyring};
use crate::backup::schedule;
use crate::cluster_state;
use crate::store::rotations::{self, PodChoice, Rotation, RotationState, Stage};
use crate::store::{self, Db, Folder, cluster_facts, events};

/// The description of a rotation that the operator sees before it starts.
pub struct Summary {
    pub lines: Vec<String>,
    pub warnings: Vec<String>,
}

/// Returns the CAs for which the cluster file names cfssl.
fn held_by_cfssl(db: &Db) -> Result<Vec<KeyKind>> {
    let sections = cluster_facts::get(db)?.cfssl_settings;
    let sections: Map<String, Value> = serde_json::from_str(sections.as_deref().unwrap_or("{}"))?;
    let kinds = [KeyKind::Ca, KeyKind::EtcdCa]
        .into_iter()
        .zip(UPSTREAM_KEYS);
    Ok((kinds
        .filter(|(_, key)| sections.contains_key(*key))
        .map(|(kind, _)| kind))
    .collect())
}

/// Drops the keys that this cluster does not have, and says so.
fn existing(db: &Db, keys: &[KeyKind], warnings: &mut Vec<String>) -> Result<Vec<KeyKind>> {
    let (mut existing, held_by_cfssl) = (Vec::new(), held_by_cfssl(db)?);
    for &kind in keys {
        let reason = match kind {
            _ if held_by_cfssl.contains(&kind) => None,
            KeyKind::EtcdCa if cluster_facts::get(db)?.etcd_shares_ca => {
                Some("etcd shares the cluster's CA, so rotate ca")
            }
            _ if keyring::in_use(db, kind)?.is_none() => Some("the cluster has none"),
            _ => None,
        };
        match reason {
            Some(reason) => warnings.push(format!("{kind} is left out: {reason}")),
            None => existing.push(kind),
        }
    }
    ensure!(!existing.is_empty(), "{}", warnings.join("; "));
    Ok(existing)
}

pub fn plan(
    db: &Db,
    folder: &Folder,
    keys: &[KeyKind],
    now: i64,
) -> Result<(Approved<NewKeys>, Summary)> {
    rotations::check_none_runs(db)?;
    let mut warnings = Vec::new();
    let action = Rotate {
        keys: &existing(db, keys, &mut warnings)?,
        held_by_cfssl: &held_by_cfssl(db)?,
        attendance: &attendance(db, now)?,
    };
    let plan = guard::approve(&cluster_state::whole(db, now)?, action)?;
    if !plan.absent.is_empty() {
        warnings.push(format!(
            "{} cannot be reached, and will hold back the last phase; retire any that is gone",
            text::first_few(&plan.absent)
        ));
    }
    let (backup, is_elsewhere) = schedule::rotation_backup(db, folder)?;
    if !is_elsewhere {
        warnings.push(format!(
            "the cluster file has no `backups`, so the new keys are backed up only to {}; take a backup that leaves this host, because earlier ones stop working",
            backup.display()
        ));
    }
    let lines = describe(&plan.keys);
    Ok((plan, Summary { lines, warnings }))
}

/// Lists the phases, with what each does to each key.
pub fn describe(keys: &[KeyKind]) -> Vec<String> {
    let machines = match keys.iter().any(|key| key.concerns_workers()) {
        true => "the controllers one at a time, and then the workers",
        false => "the controllers one at a time",
    };
    let mut lines = Vec::new();
    for phase in Phase::ALL {
        if phase == Phase::Drop && keys.iter().any(|key| key.concerns_pods()) {
            lines.push("then: the pods that started before phase 2 ended are listed, and restarted if you agree".to_owned());
        }
        lines.push(format!("{phase}: {machines}"));
        lines.extend(
            keys.iter()
                .map(|key| format!("  {key}: {}", key.effect(phase))),
        );
    }
    lines
}

/// Starts a rotation, and returns its summary.
pub fn start(
    db: &mut Db,
    folder: &Folder,
    keys: &[KeyKind],
    pods: PodChoice,
    now: i64,
) -> Result<Summary> {
    let act = |db: &Db, (plan, summary): (Approved<NewKeys>, Summary)| {
        rotations::check_none_runs(db)?;
        keyring::add_new(db, &plan)?;
        let last = rotations::last(db)?;
        let rotation = Rotation {
            number: last.as_ref().map_or(1, |last| last.number + 1),
            last_finished_at: last.and_then(|last| last.last_finished_at),
            keys: plan.keys.clone(),
            phase: Phase::Trust,
            stage: Stage::Loading,
            state: RotationState::Running,
            detail: "starting".to_owned(),
            rollout: None,
            switched_at: None,
            pods,
            old_pods: Default::default(),
            endpoint: cluster_facts::get(db)?.endpoint,
        };
        events::command(db, events::NO_MACHINE, &rotation.command())?;
        rotations::set(db, &rotation).map(|()| summary)
    };
    store::plan_then_act(db, |db| plan(db, folder, keys, now), act)
}

/// Lets the unfinished rotation go on, if it is of these keys. Call this inside a transaction.
pub fn resume(db: &Db, keys: &[KeyKind], pods: PodChoice) -> Result<()> {
    let (keys, endpoint) = (
        existing(db, keys, &mut Vec::new())?,
        cluster_facts::get(db)?.endpoint,
    );
    if rotations::unfinished(db)?.is_some_and(|rotation| rotation.keys != keys) {
        return rotations::check_none_runs(db);
    }
    events::command(
        db,
        events::NO_MACHINE,
        &format!("rotate {}, again", list(&keys, " ")),
    )?;
    rotations::change(db, |rotation| {
        rotation.endpoint = endpoint;
        if pods != PodChoice::Undecided {
            rotation.pods = pods;
        }
        if rotation.state == RotationState::Stopped {
            rotation.report(RotationState::Running, "going on");
        }
    })
}
