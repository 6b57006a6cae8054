//! Plans what a rollout changes in each machine's operating system, and what that will take.

use std::collections::HashMap;

use anyhow::{Context, Result};

use glowplug_agent::system::configs;
use glowplug_agent::system::difference::Difference;
use glowplug_agent::system::effects::Effects;

use crate::store::status_record::{IGNITION, StatusRecord, is_about_release, setup_names};
use crate::store::steps::SystemTask;
use crate::store::{Db, ignition_configs};

pub struct SystemChange {
    pub task: SystemTask,
    /// The changed keys of the cluster file.
    pub keys: Vec<String>,
    pub effects: Effects,
}

#[derive(Default)]
pub struct SystemPlanner {
    /// The effects of going from one config to another. Most machines share both.
    known: HashMap<[Option<String>; 2], Effects>,
}

impl SystemPlanner {
    /// Returns `None` if a rollout has nothing to change in the machine's system.
    pub fn change(&mut self, db: &Db, status: &StatusRecord) -> Result<Option<SystemChange>> {
        let ((keys, _), wanted) = (status.changed_setup(), &status.wanted);
        let Some(installed) = status.installed_with.as_ref().filter(|_| !keys.is_empty()) else {
            return Ok(None);
        };
        let has = |is_wanted: fn(&str) -> bool| keys.iter().any(|key| is_wanted(key));
        let digest_of = |key: &String| (key.clone(), wanted.setup.get(key).cloned());
        let mut task = SystemTask {
            network: wanted
                .network
                .clone()
                .filter(|_| has(|key| key == "network")),
            release: wanted.release.clone().filter(|_| has(is_about_release)),
            setup: keys.iter().map(digest_of).collect(),
            ..SystemTask::default()
        };
        let mut effects = Effects::default();
        if has(|key| key == IGNITION || key == "ssh_authorized_key") {
            let digests = [installed, &wanted.setup].map(|setup| setup.get(IGNITION).cloned());
            if !self.known.contains_key(&digests) {
                self.known
                    .insert(digests.clone(), effects_between(db, &digests)?);
            }
            effects.clone_from(&self.known[&digests]);
            [task.previous_ignition, task.ignition] = digests;
        }
        let release = task
            .release
            .as_ref()
            .map(|new| format!("the release {}", new.version));
        let network = task.network.as_ref().map(|_| "the network".to_owned());
        effects.reboot_cause = release.or(network).or(effects.reboot_cause);
        task.reboots = effects.reboots();
        Ok(Some(SystemChange {
            task,
            keys: setup_names(&keys),
            effects,
        }))
    }
}

fn effects_between(db: &Db, [old, new]: &[Option<String>; 2]) -> Result<Effects> {
    let read = |digest: &Option<String>| {
        let json = ignition_configs::get(db, digest.as_deref())?;
        json.map(|json| configs::parse(json.as_bytes())).transpose()
    };
    let new =
        read(new)?.context("the state lacks a machine's Ignition config; restart the server")?;
    let Some(old) = read(old)? else {
        let mut effects = Effects::default();
        effects.reboot_for("a config of which the server has no copy");
        return Ok(effects);
    };
    Ok(Difference::between(&old, &new)?.effects())
}
