//! Carries out a plan between a drain and an uncordon, and rolls back if the node is unhealthy.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tracing::{info, warn};

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::fetch::{RetryError, poll_until_ready_with_clock};
use glowplug_base::sys::files;

use super::health::{self, HealthCheck};
use super::install::Installer;
use super::journal::Journal;
use super::trial::{self, Trial};
use super::{drain, undo, workloads};
use crate::api::{Api, User};
use crate::apply;
use crate::etcd::snapshot;
use crate::host::{RunningNode, UpgradeRequest};
use crate::labels;
use crate::settings::downloads::Program;
use crate::system::os::flatcar;
use crate::system::restart;
use crate::systemd::units;

const QUORUM_TIMEOUT: Duration = Duration::from_secs(60);
/// How long to wait for health again after a failure that left nothing to undo.
const RECHECK_TIMEOUT: Duration = Duration::from_secs(30);

/// The node's state after a successful upgrade.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Healthy,
    Rebooting,
    /// The machine reboots, and keeps the upgrade only if it is healthy then.
    OnTrial,
    KeysChanged,
    /// Only files were written, because of `--root`.
    FilesWritten,
    /// The controller's cluster has never run, so its health was not checked.
    AwaitingCluster,
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Healthy => "healthy",
            Self::Rebooting => "rebooting; the next upgrade uncordons the node",
            Self::OnTrial => "rebooting; the node then keeps the upgrade if it is healthy, and otherwise rolls back",
            Self::KeysChanged => "the SSH keys are up to date",
            Self::FilesWritten => "the files are up to date; --root restarts nothing",
            Self::AwaitingCluster => {
                "the files are up to date; etcd has never run here, so health was not checked"
            }
        })
    }
}

pub fn run(
    installer: &Installer<'_>,
    request: &UpgradeRequest,
    journal: &mut Journal,
) -> Result<Outcome, Failure> {
    let is_controller = installer.desired.settings.controller.is_some();
    let reboots = request.reboots || installer.plan.system.effects.reboots();
    match installer.host.running_node() {
        // A key must be removed even from a node that is unhealthy.
        Some(_) if installer.plan.changes_only_ssh_keys() && !reboots && !journal.is_open() => {
            write_files(installer, journal).map_err(Failed)?;
            Ok(Outcome::KeysChanged)
        }
        // One controller cannot become healthy before the others have started etcd too. Waiting
        // would roll back the very change that lets etcd start.
        Some(node) if is_controller && !reboots && node.etcd_awaits_first_start() => {
            write_files(installer, journal).map_err(Failed)?;
            Ok(Outcome::AwaitingCluster)
        }
        Some(node) => Switch {
            installer,
            node,
            request,
            reboots,
        }
        .run(journal),
        None => {
            write_files(installer, journal).map_err(Failed)?;
            Ok(Outcome::FilesWritten)
        }
    }
}

fn write_files(installer: &Installer<'_>, journal: &mut Journal) -> Result<()> {
    // etcd's programs come first, because the other files may be what lets etcd start.
    let written = installer
        .install_etcd(journal)
        .and_then(|()| installer.install_all_but_etcd(journal))
        .and_then(|_| installer.commit(journal));
    let outcome = match written {
        Ok(()) => Ok(()),
        Err(cause) => {
            let rollback = restore_files(installer, &cause, journal)?;
            Err(anyhow!("{cause:#}; {rollback}"))
        }
    };
    close(journal);
    outcome
}

fn restore_files(
    installer: &Installer<'_>,
    cause: &anyhow::Error,
    journal: &mut Journal,
) -> Result<undo::Rollback> {
    warn!("{cause:#}; rolling back");
    undo::run(installer.host, journal, &installer.options.root).map_err(|error| {
        anyhow!("{cause:#}; the rollback failed too, and the next upgrade will retry it: {error:#}")
    })
}

/// Closes the journal. A failure is only logged, because the journal has nothing left to roll back.
fn close(journal: &mut Journal) {
    if let Err(error) = journal.close() {
        warn!("{error:#}");
    }
}

struct Switch<'a> {
    installer: &'a Installer<'a>,
    node: &'a dyn RunningNode,
    request: &'a UpgradeRequest,
    /// Whether a reboot was asked for, or the change needs one.
    reboots: bool,
}

impl Switch<'_> {
    fn run(&self, journal: &mut Journal) -> Result<Outcome, Failure> {
        let (host, name) = (self.installer.host, self.name());
        if self.is_controller() {
            self.node.check_no_etcd_alarm().map_err(Refused)?;
        }
        self.wait_until_etcd_may_stop().map_err(Refused)?;
        let api = self.node.api(User::Kubelet).map_err(Refused)?;
        let must_be_ready = journal.must_be_ready() || health::must_end_ready(host, &*api, name);
        let may_be_cordoned = self.needs_drain() || journal.is_open();
        journal.begin(must_be_ready).map_err(Refused)?;
        if self.installer.plan.system.effects.reboots() {
            return self.start_trial(&*api, journal);
        }
        self.drain(&*api)
            .map_err(|error| self.fail_and_uncordon(error, journal))?;
        if let Err(cause) = self.switch(journal, &self.health_check(must_be_ready)) {
            return Err(Failed(self.roll_back(&cause, may_be_cordoned, journal)));
        }
        if self.request.reboots {
            self.wait_until_etcd_may_stop()
                .and_then(|()| self.node.services().reboot())
                .context("the node has its new settings, but did not reboot")
                .map_err(|error| self.fail_and_uncordon(error, journal))?;
            return Ok(Outcome::Rebooting);
        }
        self.uncordon(journal)
            .context("the node is healthy with its new settings")
            .map_err(Failed)?;
        Ok(Outcome::Healthy)
    }

    fn drain(&self, api: &dyn Api) -> Result<()> {
        if !self.needs_drain() {
            return Ok(());
        }
        info!("draining {}", self.name());
        let timeout = Duration::from_secs(self.request.limits.drain_seconds.into());
        drain::drain(self.installer.host, api, self.name(), timeout)?;
        // Another member of etcd may fail while the drain takes its time.
        self.wait_until_etcd_may_stop()
    }

    /// Writes everything, and reboots. `trial::settle` takes over from there.
    fn start_trial(&self, api: &dyn Api, journal: &mut Journal) -> Result<Outcome, Failure> {
        let Installer {
            host,
            plan,
            options,
            ..
        } = *self.installer;
        let root = &options.root;
        let mut prepare = || {
            let trial = Trial::begin(self.node, &plan.system, self.request, root)?;
            if let Some(update) = &plan.system.update {
                info!("staging the system's update");
                journal.save_exactly([flatcar::UPDATE_CONFIG].into_iter())?;
                update.stage(self.node, root)?;
            }
            self.drain(api)?;
            self.installer.install_all_but_etcd(journal)?;
            self.installer.store_settings(journal)?;
            trial.reboot(self.node, root)
        };
        let Err(cause) = prepare() else {
            return Ok(Outcome::OnTrial);
        };
        warn!("{cause:#}; rolling back");
        Err(match trial::abandon(host, self.node, journal, root) {
            Ok(()) => {
                // If this fails, the labels stay pending, and the next `glowplug node` sends them.
                let api = self.node.api(User::Kubelet);
                let _ = api.and_then(|api| labels::send(&*api, root, self.name()));
                self.fail_and_uncordon(anyhow!("{cause:#}; {}", undo::Rollback::Complete), journal)
            }
            Err(error) => Failed(anyhow!(
                "{cause:#}; the rollback failed too, and the next upgrade will retry it: {error:#}"
            )),
        })
    }

    fn name(&self) -> &str {
        &self.installer.desired.identity.name
    }

    fn is_controller(&self) -> bool {
        self.installer.desired.settings.controller.is_some()
    }

    fn health_timeout(&self) -> Duration {
        Duration::from_secs(self.request.limits.health_seconds.into())
    }

    fn needs_drain(&self) -> bool {
        let Installer { plan, options, .. } = self.installer;
        (self.reboots || plan.changes_kubelet(&options.root)) && !self.request.limits.skips_drain
    }

    fn health_check(&self, must_be_ready: bool) -> HealthCheck<'_> {
        HealthCheck {
            host: self.installer.host,
            node: self.node,
            root: &self.installer.options.root,
            name: self.name(),
            is_controller: self.is_controller(),
            must_be_ready,
            since: self.installer.host.time(),
        }
    }

    /// Uncordons the node. If that fails, the journal stays open so that a later run retries.
    fn uncordon(&self, journal: &mut Journal) -> Result<()> {
        drain::uncordon(self.installer.host, self.node, self.name())?;
        close(journal);
        Ok(())
    }

    /// Uncordons the node after a failure that leaves no file to restore.
    fn fail_and_uncordon(&self, cause: anyhow::Error, journal: &mut Journal) -> Failure {
        Failed(match self.uncordon(journal) {
            Ok(()) => cause,
            Err(error) => anyhow!("{cause:#}; {error:#}"),
        })
    }

    /// Rolls back, and returns an error that says what state the node is now in.
    fn roll_back(
        &self,
        cause: &anyhow::Error,
        may_be_cordoned: bool,
        journal: &mut Journal,
    ) -> anyhow::Error {
        let timeout = match journal.entries.is_empty() {
            true => self.health_timeout().min(RECHECK_TIMEOUT),
            false => self.health_timeout(),
        };
        let health_check = self.health_check(journal.must_be_ready());
        let rollback = match restore_files(self.installer, cause, journal) {
            Ok(rollback) => rollback,
            Err(error) => return error,
        };
        if let Err(error) = health_check.wait(timeout) {
            // If the node may be cordoned, the journal stays open, so that a later run uncordons
            // the node once it is healthy.
            if !may_be_cordoned {
                close(journal);
            }
            return anyhow!(
                "{cause:#}; {rollback}, but it is still unhealthy, so it is not uncordoned: {error:#}"
            );
        }
        self.fail_and_uncordon(anyhow!("{cause:#}; {rollback}"), journal)
            .into_error()
    }

    /// If the upgrade stops this etcd member, waits until the cluster can keep its quorum without
    /// it.
    fn wait_until_etcd_may_stop(&self) -> Result<()> {
        if !self.is_controller() || !(self.reboots || self.installer.plan.restarts_etcd()) {
            return Ok(());
        }
        let check = || {
            self.node
                .check_etcd_member_may_stop()
                .map_err(RetryError::transient)
        };
        poll_until_ready_with_clock(self.installer.host, QUORUM_TIMEOUT, check)
            .context("this controller's etcd cannot be stopped now")
    }

    fn switch(&self, journal: &mut Journal, health_check: &HealthCheck<'_>) -> Result<()> {
        let (installer, timeout) = (self.installer, self.health_timeout());
        let Installer { host, options, .. } = *installer;
        let serving = match self.is_controller() {
            true => workloads::serving(host, self.node),
            false => Vec::new(),
        };
        let restarted = installer.install_all_but_etcd(journal)?;
        health_check.wait(timeout)?;
        restart::check(host, self.node, &restarted, timeout)?;
        if self.is_controller() {
            let api = self.node.api(User::Admin)?;
            // `apply` may have to wait for new pods, such as CoreDNS's.
            let applied = apply::run_with(&*api, &options.root, options.timeout.max(timeout))
                .map_err(Failure::into_error)?;
            workloads::await_new_pods(host, &*api, &applied, &serving, timeout)?;
        }
        self.switch_etcd(journal, health_check)?;
        installer.commit(journal)
    }

    /// Upgrades etcd. This is the last step, because a new etcd that has run may be impossible to
    /// roll back.
    fn switch_etcd(&self, journal: &mut Journal, health_check: &HealthCheck<'_>) -> Result<()> {
        let installer = self.installer;
        if !installer.plan.replaces(Program::Etcd) {
            return installer.install_etcd(journal);
        }
        let folder = installer.options.root.path(snapshot::FOLDER)?;
        files::make_folders(&folder)?;
        self.node.snapshot_etcd(&folder.join("before-upgrade.db"))?;
        self.wait_until_etcd_may_stop()?;
        installer.install_etcd(journal)?;
        installer.restarts().schedule([units::ETCD.name])?;
        installer.restarts().carry_out()?;
        health_check.wait(self.health_timeout())
    }
}
