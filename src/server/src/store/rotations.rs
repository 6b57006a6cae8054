//! The last rotation.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use glowplug_cluster::node_task::OldPods;
use glowplug_cluster::rotation::{KeyKind, Phase, list};

use super::columns::Json;
use super::{Db, execute, query_one};

/// The stages of a phase, in order. Each can be repeated after a restart of the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The machines' settings do not have the phase yet. Loading the cluster file ends this stage.
    Loading,
    BackingUp,
    RollingOut,
    /// Only the second phase has this stage and the next.
    RewritingSecrets,
    RestartingPods,
    /// Only the last phase has this stage.
    ForgettingCas,
    Ending,
}

/// What the operator wants done with the pods that may still hold an old CA or token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PodChoice {
    Undecided,
    Restart,
    Keep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RotationState {
    Running,
    /// It goes on by itself once the cause in `detail` is gone.
    Waiting,
    /// It goes on when the operator runs `rotate` again.
    Stopped,
    Done,
}

#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub struct Rotation {
    /// Counts the cluster's rotations, from 1.
    pub number: u32,
    pub keys: Vec<KeyKind>,
    pub phase: Phase,
    pub stage: Stage,
    pub state: RotationState,
    pub detail: String,
    /// The rollout that it last started, until the result of that has been looked at.
    pub rollout: Option<i64>,
    /// When the last machine began to use the new keys.
    pub switched_at: Option<i64>,
    /// When a rotation last finished: this one, or else the one before it.
    pub last_finished_at: Option<i64>,
    pub pods: PodChoice,
    pub old_pods: OldPods,
    /// The server's address when the operator last ran `rotate`. It shares a section of the nodes'
    /// settings with the keys, and a rotation must not roll out an edit of it.
    pub endpoint: Option<String>,
}

impl Rotation {
    pub fn command(&self) -> String {
        match self.keys == KeyKind::ALL {
            true => "rotate all".to_owned(),
            false => format!("rotate {}", list(&self.keys, " ")),
        }
    }

    /// Whether it waits for the operator to say what to do with the old pods.
    pub fn asks_about_pods(&self) -> bool {
        self.stage == Stage::RestartingPods
            && self.pods == PodChoice::Undecided
            && self.old_pods.count > 0
    }

    /// Whether a snapshot of etcd from this time may hold Secrets, tokens or CAs of an older key.
    pub fn outdates_snapshot(&self, taken_at: i64) -> bool {
        self.state != RotationState::Done || Some(taken_at) < self.last_finished_at
    }

    /// Notes what it is doing, or waiting for.
    pub fn report(&mut self, state: RotationState, detail: impl Into<String>) {
        (self.state, self.detail) = (state, detail.into());
    }
}

pub fn last(db: &Db) -> Result<Option<Rotation>> {
    query_one(db, "SELECT record FROM rotation", [], |row| {
        Ok(row.get::<_, Json<_>>(0)?.0)
    })
}

pub fn unfinished(db: &Db) -> Result<Option<Rotation>> {
    Ok(last(db)?.filter(|rotation| rotation.state != RotationState::Done))
}

pub fn set(db: &Db, rotation: &Rotation) -> Result<()> {
    execute(db, "REPLACE INTO rotation VALUES (1, ?)", [Json(rotation)]).map(drop)
}

/// Applies `change` to the last rotation. Call this inside a transaction.
pub fn change(db: &Db, change: impl FnOnce(&mut Rotation)) -> Result<()> {
    let old = last(db)?.context("there has been no rotation")?;
    let mut new = old.clone();
    change(&mut new);
    if new == old { Ok(()) } else { set(db, &new) }
}

/// Fails while a rotation is unfinished, for a command that would change the same keys.
pub fn check_none_runs(db: &Db) -> Result<()> {
    match unfinished(db)? {
        Some(rotation) => {
            anyhow::bail!("`{}` has not finished; finish it first", rotation.command())
        }
        None => Ok(()),
    }
}
