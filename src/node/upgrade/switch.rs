//! Carries a plan out, between a drain and an uncordon.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};
use tracing::{info, warn};

use super::health::Watch;
use super::journal::Journal;
use super::plan::{self, Plan};
use super::programs::{self, Replacement};
use super::{drain, undo, workloads};
use crate::failure::Failure::{self, Failed, Refused};
use crate::node::api::{self, Api};
use crate::node::desired::Desired;
use crate::node::etcd::local::Local;
use crate::node::etcd::snapshot;
use crate::node::options::Options;
use crate::node::settings::DEFAULT_PATH;
use crate::node::settings::downloads::{INSTALLED_PATH, Program};
use crate::node::{apply, services};
use crate::pki::server::protocol::Limits;
use crate::sys::files;
use crate::systemd::{systemctl, units};

pub struct Switch<'a> {
    pub desired: &'a Desired<'a>,
    pub plan: &'a Plan,
    pub options: &'a Options,
    pub limits: Limits,
    pub reboots: bool,
}

impl Switch<'_> {
    /// `settings` are stored at the end. Returns what became of the node.
    pub fn run(
        &self,
        settings: Option<&[u8]>,
        journal: &mut Journal,
    ) -> Result<&'static str, Failure> {
        let (root, name) = (&self.options.root, &self.desired.identity.name);
        self.await_spare_member().map_err(Refused)?;
        let api = Api::as_kubelet(root).map_err(Refused)?;
        let mut watch = Watch {
            root,
            name,
            is_controller: self.is_controller(),
            must_be_ready: api
                .node(name)
                .ok()
                .flatten()
                .is_some_and(|own| api::is_ready(&own)),
            since: SystemTime::now(),
        };
        let uncordon = || drain::uncordon(&Api::as_kubelet(root)?, name);
        let give_up = |error| {
            let _ = uncordon().inspect_err(|error| warn!("{error:#}"));
            Failed(error)
        };
        if (self.reboots || self.plan.changes_kubelet(root)) && !self.limits.skips_drain {
            info!("draining {name}");
            // Another member may fail while this takes its time.
            drain::drain(
                &api,
                name,
                Duration::from_secs(self.limits.drain_seconds.into()),
            )
            .and_then(|()| self.await_spare_member())
            .map_err(give_up)?;
        }
        if let Err(cause) = self.switch(settings, journal, &watch) {
            warn!("{cause:#}; going back");
            // With nothing to undo, its health has had its time.
            let patience = match journal.entries.is_empty() {
                true => self.timeout().min(Duration::from_secs(30)),
                false => self.timeout(),
            };
            watch.since = SystemTime::now();
            let back = undo::run(journal, root)
                .context("going back failed too")
                .and_then(|()| {
                    let well = watch.wait(patience).and_then(|()| uncordon());
                    well.context("the node has what it had, but is not well, and any cordon stays")
                });
            return Err(Failed(match back {
                Ok(()) => anyhow!("{cause:#}; the node went back to what it had"),
                Err(error) => anyhow!("{cause:#}; {error:#}"),
            }));
        }
        if self.reboots {
            self.await_spare_member()
                .and_then(|()| systemctl::reboot())
                .map_err(give_up)?;
            return Ok("rebooting; the next upgrade opens the node to pods again");
        }
        uncordon().map(|()| "healthy").map_err(Failed)
    }

    fn is_controller(&self) -> bool {
        self.desired.settings.controller.is_some()
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs(self.limits.health_seconds.into())
    }

    fn await_spare_member(&self) -> Result<()> {
        match self.is_controller() && (self.reboots || self.plan.restarts_etcd()) {
            true => plan::await_spare_member(&self.options.root),
            false => Ok(()),
        }
    }

    fn switch(
        &self,
        settings: Option<&[u8]>,
        journal: &mut Journal,
        watch: &Watch<'_>,
    ) -> Result<()> {
        let (plan, root) = (self.plan, &self.options.root);
        let admin = self
            .is_controller()
            .then(|| Api::as_admin(root).ok())
            .flatten();
        let serving = admin
            .map(|api| workloads::serving(&api))
            .unwrap_or_default();
        // First, since new units may run commands that the old one lacks.
        replace(plan.glowplug.as_slice(), None, journal)?;
        self.keep_timer_to_renewals(journal)?;
        self.install(Program::Cni, None, journal)?;
        self.install(Program::Kubelet, Some(units::KUBELET.name), journal)?;
        let paths: Vec<_> = plan
            .change
            .paths()
            .map(|(path, unit)| (path.into(), unit))
            .collect();
        if !paths.is_empty() {
            info!("writing {} file(s)", paths.len());
            journal.keep(paths)?;
        }
        plan.change.carry_out(self.desired, self.options)?;
        watch.wait(self.timeout())?;
        if self.is_controller() {
            let applied = apply::run(root, self.options.timeout).map_err(Failure::into_error)?;
            workloads::await_new_pods(&Api::as_admin(root)?, &applied, &serving, self.timeout())?;
        }
        self.switch_etcd(journal, watch)?;
        let mut installed = programs::installed(root);
        installed.extend(
            plan.programs
                .iter()
                .map(|own| (own.program.key().to_owned(), own.cache_path.clone())),
        );
        journal.keep([INSTALLED_PATH, DEFAULT_PATH].map(|path| (path.into(), None)))?;
        files::refresh(
            INSTALLED_PATH.as_ref(),
            &serde_json::to_vec(&installed)?,
            0o644,
        )?;
        settings.map_or(Ok(()), |own| {
            files::refresh(DEFAULT_PATH.as_ref(), own, 0o600)
        })?;
        journal.close()
    }

    /// It comes last, since an etcd that has run may be past going back.
    fn switch_etcd(&self, journal: &mut Journal, watch: &Watch<'_>) -> Result<()> {
        if !self.plan.replaces(Program::Etcd) {
            return self.install(Program::Etcd, None, journal);
        }
        let (etcd, folder) = (
            Local::open(&self.options.root)?,
            Path::new(snapshot::FOLDER),
        );
        files::make_folders(folder)?;
        snapshot::take(&etcd, &folder.join("before-upgrade.db")).map_err(Failure::into_error)?;
        self.await_spare_member()?;
        self.install(Program::Etcd, None, journal)?;
        etcd.start()?;
        watch.wait(self.timeout())
    }

    fn install(
        &self,
        program: Program,
        unit: Option<&'static str>,
        journal: &mut Journal,
    ) -> Result<()> {
        for staged in self
            .plan
            .programs
            .iter()
            .filter(|own| own.program == program && !own.files.is_empty())
        {
            info!("installing the new {}", program.key());
            services::note_restarts(&self.options.root, unit)?;
            replace(&staged.files, unit, journal)?;
        }
        Ok(())
    }

    /// The first release's timer also undid every edit by hand.
    fn keep_timer_to_renewals(&self, journal: &mut Journal) -> Result<()> {
        let path = units::RENEWAL.path();
        let old = self
            .options
            .root
            .read(&path)
            .and_then(|own| String::from_utf8(own).ok());
        if let Some(old) = old.filter(|own| own.contains("/glowplug node\n")) {
            journal.keep([(path.clone().into(), None)])?;
            let new = old.replace("/glowplug node\n", "/glowplug node --renew\n");
            files::replace(path.as_ref(), new.as_bytes(), 0o644)?;
            systemctl::reload()?;
        }
        Ok(())
    }
}

fn replace(files: &[Replacement], unit: Option<&'static str>, journal: &mut Journal) -> Result<()> {
    for Replacement { staged, target } in files {
        journal.keep([(target.clone(), unit)])?;
        files::copy(staged, target, 0o755, None)?;
    }
    Ok(())
}
