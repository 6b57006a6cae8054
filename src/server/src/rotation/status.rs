//! Describes the unfinished rotation, for `rotate`, `machines`, the page and the metrics.

use anyhow::Result;
use serde::Serialize;

use glowplug_cluster::rotation::{KeyKind, Phase};

use crate::store::rotations::{self, Rotation, RotationState};
use crate::store::{Db, Folder};

#[derive(Serialize)]
pub struct RotationStatus {
    pub keys: Vec<KeyKind>,
    pub phase: Phase,
    pub state: RotationState,
    pub headline: String,
    pub detail: String,
    /// The command that lets it go on, if it needs one.
    pub command: Option<String>,
}

impl RotationStatus {
    pub fn read(db: &Db, folder: &Folder) -> Result<Option<Self>> {
        Ok(rotations::unfinished(db)?.map(|rotation| Self::of(&rotation, folder)))
    }

    pub fn of(rotation: &Rotation, folder: &Folder) -> Self {
        let verb = match rotation.state {
            RotationState::Running | RotationState::Done => "is",
            RotationState::Waiting => "waits",
            RotationState::Stopped => "stopped",
        };
        let needs_command = rotation.state == RotationState::Stopped || rotation.asks_about_pods();
        Self {
            keys: rotation.keys.clone(),
            phase: rotation.phase,
            state: rotation.state,
            headline: format!("{} {verb} in {}", rotation.command(), rotation.phase),
            detail: rotation.detail.clone(),
            command: needs_command.then(|| folder.command(&rotation.command())),
        }
    }
}
