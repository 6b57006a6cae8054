//! An upgrade that takes effect at a reboot. The journal stays open over that boot, and
//! glowplug-confirm.service then keeps the upgrade or rolls it back. That needs no network.
//!
//! The trial's record is outside the journal, so that it outlives a rollback and can say why.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use glowplug_base::fetch::{RetryError, poll_until_ready_with_clock};
use glowplug_base::sys::files;

use super::health::HealthCheck;
use super::journal::Journal;
use super::{JOURNAL_FOLDER, current_settings, drain, undo};
use crate::host::{Host, RunningNode, UpgradeRequest};
use crate::identity::Identity;
use crate::issuer::Issuer;
use crate::options::Options;
use crate::root::{RUNTIME_FOLDER, Root};
use crate::system::os::{self, Fallback};
use crate::system::path_state::PathState;
use crate::system::plan::SystemPlan;
use crate::systemd::units;
use crate::{machine_key, node_status, unit_files};

const PATH: &str = "/var/lib/glowplug/trial.json";
const CONFIRM_WANTS: &str = "/etc/systemd/system/multi-user.target.d/glowplug-confirm.conf";
/// How long to wait for a lock, on top of the time that its holder may wait for health.
const LOCK_TIMEOUT: Duration = Duration::from_secs(300);
/// How often to reboot towards the old release, before the files are rolled back without it.
const MAX_RETURNS: u32 = 3;

#[derive(Deserialize, Serialize)]
pub struct Trial {
    stage: Stage,
    order: Option<String>,
    /// The boot in which the upgrade was written.
    first_boot: Option<String>,
    /// The boot that was last told to end.
    ended_boot: Option<String>,
    health_seconds: u32,
    /// A node that lost its way to the server could never be sent a correction.
    needs_server: bool,
    release: Option<String>,
    fallback: Option<Fallback>,
    return_count: u32,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Stage {
    Preparing,
    Booting,
    /// The cause is `None` if the upgrade was only interrupted, and may be tried again.
    RollingBack(Option<String>),
    /// The old files are back, and the machine must boot with them.
    RolledBack(Option<String>),
    /// Only this message is left, for the rollout that is waiting for it.
    Failed(String),
}

pub enum Settled {
    /// No trial is open. If there was one, it succeeded or may be tried again.
    Closed,
    Rebooting,
    Failed {
        order: Option<String>,
        message: String,
    },
}

impl Trial {
    pub fn begin(
        node: &dyn RunningNode,
        system: &SystemPlan,
        request: &UpgradeRequest,
        root: &Root,
    ) -> Result<Self> {
        let update = system.update.as_ref();
        let trial = Self {
            stage: Stage::Preparing,
            order: request.turn.order.clone(),
            first_boot: node_status::boot_id(root),
            ended_boot: None,
            health_seconds: request.limits.health_seconds,
            needs_server: system.changes_network,
            release: update.and_then(|update| update.version.clone()),
            fallback: update.map(|update| update.fallback(node)).transpose()?,
            return_count: 0,
        };
        trial.save(root)?;
        set_unit(root, true).map(|()| trial)
    }

    pub fn reboot(mut self, node: &dyn RunningNode, root: &Root) -> Result<()> {
        self.reboot_at(Stage::Booting, node, root).map(drop)
    }

    fn read(root: &Root) -> Result<Option<Self>> {
        let parse = |json: Vec<u8>| serde_json::from_slice(&json);
        (root.read_if_present(PATH)?.map(parse).transpose())
            .with_context(|| format!("{PATH} is damaged; remove it"))
    }

    fn save(&self, root: &Root) -> Result<()> {
        files::replace(&root.path(PATH)?, &serde_json::to_vec(self)?, 0o600)
    }

    fn reboot_at(&mut self, stage: Stage, node: &dyn RunningNode, root: &Root) -> Result<Settled> {
        (self.stage, self.ended_boot) = (stage, node_status::boot_id(root));
        self.save(root)?;
        info!("rebooting");
        node.services().reboot().map(|()| Settled::Rebooting)
    }

    fn health_timeout(&self) -> Duration {
        Duration::from_secs(self.health_seconds.into())
    }

    /// Takes the release and the files back, with as many reboots as that needs.
    fn roll_back(
        &mut self,
        cause: Option<String>,
        host: &dyn Host,
        node: &dyn RunningNode,
        journal: &mut Journal,
        root: &Root,
    ) -> Result<Settled> {
        (self.stage, self.ended_boot) = (Stage::RollingBack(cause.clone()), None);
        self.save(root)?;
        let fallback = self.fallback.as_ref();
        let has_final_files = fallback.map_or(Ok(true), |old| old.restore(node, root))?;
        if !has_final_files && self.return_count < MAX_RETURNS {
            self.return_count += 1;
            return self.reboot_at(Stage::RollingBack(cause), node, root);
        }
        undo::files_only(host, journal, root)?;
        match node_status::boot_id(root) == self.first_boot {
            true => self.close(cause, root),
            false => self.reboot_at(Stage::RolledBack(cause), node, root),
        }
    }

    fn close(&mut self, failure: Option<String>, root: &Root) -> Result<Settled> {
        let Some(message) = failure else {
            set_unit(root, false)?;
            return forget(root).map(|()| Settled::Closed);
        };
        (self.stage, self.ended_boot) = (Stage::Failed(message.clone()), None);
        self.save(root)?;
        set_unit(root, false)?;
        let order = self.order.clone();
        Ok(Settled::Failed { order, message })
    }
}

/// The unit is written outside the journal, because it must also run after a rollback.
fn set_unit(root: &Root, is_wanted: bool) -> Result<()> {
    let mut files = vec![
        unit_files::file(units::CONFIRM, is_wanted),
        unit_files::wants(CONFIRM_WANTS, units::CONFIRM, is_wanted),
    ];
    files.retain(|file| !root.has(file));
    root.put(&files, root.draft(&files)?)
}

/// Forgets a trial that has failed.
pub fn forget(root: &Root) -> Result<()> {
    PathState::Absent.write(root, PATH)
}

/// Rolls back a trial that this process could not start. The caller holds the node's lock.
pub fn abandon(
    host: &dyn Host,
    node: &dyn RunningNode,
    journal: &mut Journal,
    root: &Root,
) -> Result<()> {
    match Trial::read(root)? {
        Some(mut trial) => trial.roll_back(None, host, node, journal, root).map(drop),
        None => Ok(()),
    }
}

/// Takes an open trial as far as this boot allows. Several processes may call this at once.
pub fn settle(host: &dyn Host, config: Option<&Path>, options: &Options) -> Result<Settled> {
    let root = &options.root;
    let Some((node, trial)) = host.running_node().zip(Trial::read(root)?) else {
        return Ok(Settled::Closed);
    };
    // The node's own lock is not held while waiting for health, because the boot needs that lock.
    let lock_path = root.path(format!("{RUNTIME_FOLDER}/trial.lock"))?;
    let _lock = root.lock_file(&lock_path, LOCK_TIMEOUT + trial.health_timeout() * 2)?;
    let settler = Settler {
        host,
        node,
        config,
        options,
    };
    let Some(trial) = Trial::read(root)? else {
        return Ok(Settled::Closed);
    };
    let awaits_reboot =
        trial.ended_boot.is_some() && trial.ended_boot == node_status::boot_id(root);
    match trial.stage.clone() {
        Stage::Failed(message) => {
            set_unit(root, false)?;
            Ok(Settled::Failed {
                order: trial.order,
                message,
            })
        }
        _ if awaits_reboot => node.services().reboot().map(|()| Settled::Rebooting),
        Stage::Preparing => settler.roll_back(None),
        Stage::RollingBack(cause) => settler.roll_back(cause),
        Stage::Booting => settler.judge(trial),
        Stage::RolledBack(cause) => settler.finish_rollback(trial, cause),
    }
}

struct Settler<'a> {
    host: &'a dyn Host,
    node: &'a dyn RunningNode,
    config: Option<&'a Path>,
    options: &'a Options,
}

impl Settler<'_> {
    fn journal(&self) -> Result<Journal> {
        Journal::open(&self.options.root, JOURNAL_FOLDER)
    }

    fn judge(&self, mut trial: Trial) -> Result<Settled> {
        let root = &self.options.root;
        // With no files left to restore, an earlier run has already decided to keep the upgrade.
        if !self.journal()?.entries.is_empty()
            && let Err(cause) = self.check_new_system(&trial)
        {
            warn!("{cause:#}; rolling back");
            return self.roll_back(Some(format!("after the reboot, {cause:#}")));
        }
        let _lock = root.lock(LOCK_TIMEOUT)?;
        let mut journal = self.journal()?;
        journal.forget_files()?;
        info!("the node is healthy, and keeps the upgrade");
        self.uncordon(&mut journal)?;
        trial.close(None, root)
    }

    fn check_new_system(&self, trial: &Trial) -> Result<()> {
        let root = &self.options.root;
        if let Some(release) = &trial.release {
            let running = os::running_version(root).unwrap_or_default();
            ensure!(
                running == *release,
                "the machine runs {running}, and not {release}"
            );
        }
        let name = self.await_health(trial)?;
        let settings = current_settings(self.config, self.options)?;
        let server = machine_key::server(&settings, root, &name)?;
        let Some(server) = server.filter(|_| trial.needs_server) else {
            return Ok(());
        };
        let ask = || {
            server
                .authorities()
                .map(drop)
                .map_err(RetryError::transient)
        };
        poll_until_ready_with_clock(self.host, trial.health_timeout(), ask)
            .context("the node does not reach its server")
    }

    /// Returns the node's name. That may itself have to wait for the network.
    fn await_name(&self, timeout: Duration) -> Result<(String, bool)> {
        let settings = current_settings(self.config, self.options)?;
        let find = || Identity::find(&settings, self.options).map_err(RetryError::transient);
        let identity = poll_until_ready_with_clock(self.host, timeout, find)?;
        Ok((identity.name, settings.controller.is_some()))
    }

    fn await_health(&self, trial: &Trial) -> Result<String> {
        let (name, is_controller) = self.await_name(trial.health_timeout())?;
        let health_check = HealthCheck {
            host: self.host,
            node: self.node,
            root: &self.options.root,
            name: &name,
            is_controller,
            must_be_ready: self.journal()?.must_be_ready(),
            since: self.host.time(),
        };
        health_check.wait(trial.health_timeout())?;
        Ok(name)
    }

    fn uncordon(&self, journal: &mut Journal) -> Result<()> {
        let (name, _) = self.await_name(Duration::ZERO)?;
        drain::uncordon(self.host, self.node, &name)?;
        journal.close()
    }

    fn roll_back(&self, cause: Option<String>) -> Result<Settled> {
        let root = &self.options.root;
        let _lock = root.lock(LOCK_TIMEOUT)?;
        // An upgrade that was still preparing has ended by now, and may have left another stage.
        match Trial::read(root)? {
            None => Ok(Settled::Closed),
            Some(trial) if cause.is_none() && matches!(trial.stage, Stage::Booting) => {
                Ok(Settled::Rebooting)
            }
            Some(mut trial) => {
                trial.roll_back(cause, self.host, self.node, &mut self.journal()?, root)
            }
        }
    }

    fn finish_rollback(&self, mut trial: Trial, cause: Option<String>) -> Result<Settled> {
        let root = &self.options.root;
        let health = self.await_health(&trial);
        let _lock = root.lock(LOCK_TIMEOUT)?;
        let uncordoned = health
            .map_err(|error| anyhow!("it is still unhealthy, so it is not uncordoned: {error:#}"))
            .and_then(|_| self.uncordon(&mut self.journal()?));
        let rollback = undo::Rollback::Complete;
        let message = cause.map(|cause| match &uncordoned {
            Ok(()) => format!("{cause}; {rollback}"),
            Err(error) => format!("{cause}; {rollback}, but {error:#}"),
        });
        trial.close(message, root)
    }
}
