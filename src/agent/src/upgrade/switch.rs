//! Carries a plan out, between a drain and an uncordon, and goes back if the node is not healthy.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tracing::{info, warn};

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::fetch::{RetryError, poll_until_ready_with_clock};
use glowplug_base::sys::files;

use super::health::{self, Watch};
use super::install::Installer;
use super::journal::Journal;
use super::{drain, undo, workloads};
use crate::api::User;
use crate::apply;
use crate::etcd::snapshot;
use crate::host::{RunningNode, UpgradeRequest};
use crate::settings::downloads::Program;
use crate::systemd::units;

const QUORUM_PATIENCE: Duration = Duration::from_secs(60);
/// How long to wait for health again after a failure that left nothing to undo.
const SECOND_LOOK: Duration = Duration::from_secs(30);

/// What became of the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Healthy,
    Rebooting,
    /// Under `--root`.
    FilesWritten,
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Healthy => "healthy",
            Self::Rebooting => "rebooting; the next upgrade opens the node to pods again",
            Self::FilesWritten => "the files are up to date; --root restarts nothing",
        })
    }
}

pub fn run(
    installer: &Installer<'_>,
    request: &UpgradeRequest,
    journal: &mut Journal,
) -> Result<Outcome, Failure> {
    match installer.host.running_node() {
        Some(node) => Switch {
            installer,
            node,
            request,
        }
        .run(journal),
        None => write_files(installer, journal).map_err(Failed),
    }
}

fn write_files(installer: &Installer<'_>, journal: &mut Journal) -> Result<Outcome> {
    let written = installer
        .install_all_but_etcd(journal)
        .and_then(|()| installer.install_etcd(journal))
        .and_then(|()| installer.commit(journal));
    let outcome = match written {
        Ok(()) => Ok(Outcome::FilesWritten),
        Err(cause) => {
            let undone = go_back(installer, &cause, journal)?;
            Err(anyhow!("{cause:#}; {undone}"))
        }
    };
    close(journal);
    outcome
}

fn go_back(
    installer: &Installer<'_>,
    cause: &anyhow::Error,
    journal: &mut Journal,
) -> Result<undo::Undone> {
    warn!("{cause:#}; going back");
    undo::run(installer.host, journal, &installer.options.root).map_err(|error| {
        anyhow!(
            "{cause:#}; going back failed too, and the next upgrade tries that again: {error:#}"
        )
    })
}

/// A journal that stays open has nothing left to undo, so this failure changes no outcome.
fn close(journal: &mut Journal) {
    if let Err(error) = journal.close() {
        warn!("{error:#}");
    }
}

struct Switch<'a> {
    installer: &'a Installer<'a>,
    node: &'a dyn RunningNode,
    request: &'a UpgradeRequest,
}

impl Switch<'_> {
    fn run(&self, journal: &mut Journal) -> Result<Outcome, Failure> {
        let (host, name) = (self.installer.host, self.name());
        self.await_spare_member().map_err(Refused)?;
        let api = self.node.api(User::Kubelet).map_err(Refused)?;
        let must_be_ready = journal.must_be_ready() || health::may_be_ready(host, &*api, name);
        let drains = self.needs_drain();
        let may_be_cordoned = drains || journal.is_open();
        journal.begin(must_be_ready).map_err(Refused)?;
        if drains {
            info!("draining {name}");
            let timeout = Duration::from_secs(self.request.limits.drain_seconds.into());
            // Another member of etcd may fail while the drain takes its time.
            drain::drain(host, &*api, name, timeout)
                .and_then(|()| self.await_spare_member())
                .map_err(|error| self.give_up(error, journal))?;
        }
        if let Err(cause) = self.switch(journal, &self.watch(must_be_ready)) {
            return Err(Failed(self.roll_back(&cause, may_be_cordoned, journal)));
        }
        if self.request.reboots {
            self.await_spare_member()
                .and_then(|()| self.node.services().reboot())
                .context("the node has its new settings, but did not reboot")
                .map_err(|error| self.give_up(error, journal))?;
            return Ok(Outcome::Rebooting);
        }
        self.uncordon(journal)
            .context("the node is healthy with its new settings")
            .map_err(Failed)?;
        Ok(Outcome::Healthy)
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
        (self.request.reboots || plan.changes_kubelet(&options.root))
            && !self.request.limits.skips_drain
    }

    fn watch(&self, must_be_ready: bool) -> Watch<'_> {
        Watch {
            host: self.installer.host,
            node: self.node,
            root: &self.installer.options.root,
            name: self.name(),
            is_controller: self.is_controller(),
            must_be_ready,
            since: self.installer.host.time(),
        }
    }

    /// The journal stays open if this fails, so that it is tried again.
    fn uncordon(&self, journal: &mut Journal) -> Result<()> {
        drain::uncordon(self.installer.host, self.node, self.name())?;
        close(journal);
        Ok(())
    }

    /// For a failure that leaves no file to put back.
    fn give_up(&self, cause: anyhow::Error, journal: &mut Journal) -> Failure {
        Failed(match self.uncordon(journal) {
            Ok(()) => cause,
            Err(error) => anyhow!("{cause:#}; {error:#}"),
        })
    }

    /// Returns the error to report, which says what state the node is in.
    fn roll_back(
        &self,
        cause: &anyhow::Error,
        may_be_cordoned: bool,
        journal: &mut Journal,
    ) -> anyhow::Error {
        let timeout = match journal.entries.is_empty() {
            true => self.health_timeout().min(SECOND_LOOK),
            false => self.health_timeout(),
        };
        let watch = self.watch(journal.must_be_ready());
        let undone = match go_back(self.installer, cause, journal) {
            Ok(undone) => undone,
            Err(error) => return error,
        };
        if let Err(error) = watch.wait(timeout) {
            // An open journal has the cordon lifted once the node is healthy.
            if !may_be_cordoned {
                close(journal);
            }
            return anyhow!(
                "{cause:#}; {undone}, but it is still unhealthy, so any cordon stays: {error:#}"
            );
        }
        self.give_up(anyhow!("{cause:#}; {undone}"), journal)
            .into_error()
    }

    /// Waits until etcd can do without this member, if the upgrade stops it.
    fn await_spare_member(&self) -> Result<()> {
        if !self.is_controller() || !(self.request.reboots || self.installer.plan.restarts_etcd()) {
            return Ok(());
        }
        let check = || {
            self.node
                .check_etcd_can_spare_member()
                .map_err(RetryError::transient)
        };
        poll_until_ready_with_clock(self.installer.host, QUORUM_PATIENCE, check)
            .context("this controller's etcd cannot be stopped now")
    }

    fn switch(&self, journal: &mut Journal, watch: &Watch<'_>) -> Result<()> {
        let (installer, timeout) = (self.installer, self.health_timeout());
        let Installer { host, options, .. } = *installer;
        let serving = match self.is_controller() {
            true => workloads::serving(host, self.node),
            false => Vec::new(),
        };
        installer.install_all_but_etcd(journal)?;
        watch.wait(timeout)?;
        if self.is_controller() {
            let api = self.node.api(User::Admin)?;
            let applied = apply::run_with(&*api, &options.root, options.timeout)
                .map_err(Failure::into_error)?;
            workloads::await_new_pods(host, &*api, &applied, &serving, timeout)?;
        }
        self.switch_etcd(journal, watch)?;
        installer.commit(journal)
    }

    /// It comes last, since an etcd that has run may be past going back.
    fn switch_etcd(&self, journal: &mut Journal, watch: &Watch<'_>) -> Result<()> {
        let installer = self.installer;
        if !installer.plan.replaces(Program::Etcd) {
            return installer.install_etcd(journal);
        }
        let folder = installer.options.root.path(snapshot::FOLDER)?;
        files::make_folders(&folder)?;
        self.node.snapshot_etcd(&folder.join("before-upgrade.db"))?;
        self.await_spare_member()?;
        installer.install_etcd(journal)?;
        installer.restarts().note([units::ETCD.name])?;
        installer.restarts().carry_out()?;
        watch.wait(self.health_timeout())
    }
}
