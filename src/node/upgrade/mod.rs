//! Brings a running node to new settings and programs, or else back to what it had.
//!
//! The steps are: plan, drain, switch all but etcd, wait for health, switch etcd, wait again, and
//! uncordon. The settings are stored last, so that a boot after a crash starts from the old ones.

mod drain;
mod health;
mod journal;
mod plan;
pub(super) mod programs;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use tracing::{info, warn};

use super::api::{self, Api};
use super::desired::Desired;
use super::etcd::local::Local;
use super::etcd::snapshot;
use super::identity::Identity;
use super::options::Options;
use super::root::Root;
use super::settings::downloads::{INSTALLED_PATH, Program};
use super::settings::{DEFAULT_PATH, NodeSettings};
use super::{apply, labels, record, services, status};
use crate::failure::Failure::{self, Failed, Refused};
use crate::pki::server::protocol::{Limits, Source};
use crate::sys::files;
use crate::systemd::{systemctl, units};
use health::Watch;
use journal::Journal;
use plan::Plan;
use programs::Replacement;

const JOURNAL_FOLDER: &str = "/var/lib/glowplug/undo";
const STAGING_FOLDER: &str = "/var/lib/glowplug/staged";
const ETCD_PATH: &str = "/opt/bin/etcd";

pub struct Request {
    /// The new settings.
    pub path: PathBuf,
    /// Where to get downloads instead, by their paths in a cache.
    pub cached: BTreeMap<String, Source>,
    pub limits: Limits,
    pub reboots: bool,
}

/// The new settings, if the node can go from its present ones to them.
fn load(request: &Request, options: &Options) -> Result<(Vec<u8>, NodeSettings, Identity)> {
    let (root, written) = (&options.root, record::read_settings(&request.path)?);
    let settings = record::parse_settings(&written, root)
        .with_context(|| request.path.display().to_string())?;
    let identity = Identity::find(&settings, options)?;
    let from = match record::read(root)? {
        Some(facts) => facts,
        None => {
            let old = record::load_settings(DEFAULT_PATH.as_ref(), root)?;
            old.facts(
                &Identity::find(&old, options)?.name,
                old.controller.is_some(),
            )
        }
    };
    record::check_change(
        &from,
        &settings.facts(&identity.name, settings.controller.is_some()),
    )?;
    Ok((written, settings, identity))
}

/// What a run would do, as far as that can be told with no download.
pub fn preview(request: &Request, options: &Options) -> Result<String> {
    let (_, settings, _) = load(request, options)?;
    let changes = status::inspect(&settings, options)?.changes;
    let mut lines: Vec<_> = changes
        .iter()
        .map(|own| format!("{own}\n{}", own.diff))
        .collect();
    let wanted = programs::wanted(&settings, &options.root).into_iter();
    lines.extend(wanted.map(|own| format!("would fetch {}\n", crate::fetch::redacted(&own.url))));
    let glowplug = plan::own_replacement(&options.root);
    lines.extend(glowplug.map(|own| format!("would write {}\n", own.target.display())));
    lines.extend(request.reboots.then(|| "would reboot\n".to_owned()));
    Ok(lines.concat())
}

/// Returns what became of the node.
pub fn run(request: &Request, options: &Options) -> Result<&'static str, Failure> {
    let root = &options.root;
    let open = || {
        ensure!(
            services::has_services(root),
            "an upgrade restarts services, and this system runs no systemd"
        );
        Ok((
            root.lock(options.timeout)?,
            Journal::open(JOURNAL_FOLDER.as_ref())?,
        ))
    };
    let (_lock, mut journal) = open().map_err(Refused)?;
    if !journal.entries.is_empty() {
        warn!("an earlier upgrade did not finish, and is undone first");
        undo(&mut journal, root).map_err(Failed)?;
    }
    let (written, settings, identity) = load(request, options).map_err(Refused)?;
    let desired = Desired::new(&settings, identity, root, options.timeout).map_err(Refused)?;
    let outcome = files::remove_folder(STAGING_FOLDER.as_ref())
        .and_then(|()| Plan::make(&desired, &request.cached, STAGING_FOLDER.as_ref(), options))
        .map_err(Refused)
        .and_then(|plan| {
            Upgrade {
                request,
                options,
                desired: &desired,
                plan: &plan,
            }
            .run(&written, &mut journal)
        });
    let _ = files::remove_folder(STAGING_FOLDER.as_ref());
    outcome
}

/// An etcd that runs keeps its program, since the cluster may have moved to that version for good.
fn undo(journal: &mut Journal, root: &Root) -> Result<()> {
    let etcd_runs = Local::open(root).is_ok_and(|own| own.is_healthy(&own.client_url));
    let is_kept = |path: &Path| etcd_runs && path.to_string_lossy().starts_with(ETCD_PATH);
    let undone = journal.entries.iter().filter(|own| !is_kept(&own.path));
    services::note_restarts(root, undone.filter_map(|own| own.restarts.as_deref()))?;
    if journal
        .entries
        .iter()
        .any(|own| own.path == Path::new(crate::kube::kubelet::ENVIRONMENT_PATH))
    {
        labels::note(root)?;
    }
    journal.undo(|own| !is_kept(&own.path))?;
    services::restart_noted()?;
    journal.close()
}

struct Upgrade<'a> {
    request: &'a Request,
    options: &'a Options,
    desired: &'a Desired<'a>,
    plan: &'a Plan,
}

impl Upgrade<'_> {
    fn run(&self, written: &[u8], journal: &mut Journal) -> Result<&'static str, Failure> {
        let (root, name) = (&self.options.root, &self.desired.identity.name);
        let (
            Request {
                limits, reboots, ..
            },
            plan,
        ) = (self.request, self.plan);
        let is_controller = self.desired.settings.controller.is_some();
        if is_controller && (*reboots || plan.restarts_etcd()) {
            plan::await_spare_member(root).map_err(Refused)?;
        }
        let api = Api::as_kubelet(root).map_err(Refused)?;
        let mut watch = Watch {
            root,
            name,
            is_controller,
            must_be_ready: api
                .node(name)
                .ok()
                .flatten()
                .is_some_and(|own| api::is_ready(&own)),
            since: SystemTime::now(),
        };
        let uncordon = || drain::uncordon(&Api::as_kubelet(root)?, name);
        if (*reboots || plan.changes_kubelet(root)) && !limits.skips_drain {
            info!("draining {name}");
            if let Err(error) =
                drain::drain(&api, name, Duration::from_secs(limits.drain_seconds.into()))
            {
                let _ = uncordon().inspect_err(|error| warn!("{error:#}"));
                return Err(Failed(error));
            }
        }
        if let Err(cause) = self.switch(written, journal, &watch) {
            warn!("{cause:#}; going back");
            let had_changed = !journal.entries.is_empty();
            watch.since = SystemTime::now();
            let mut back = || {
                ensure!(had_changed, "nothing had been changed");
                undo(journal, root).context("going back failed too")?;
                watch
                    .wait(self.timeout())
                    .and_then(|()| uncordon())
                    .context("the node went back, but is not well")
            };
            return Err(Failed(match back() {
                Ok(()) if self.request.path == Path::new(DEFAULT_PATH) => anyhow!(
                    "{cause:#}; the node went back to what it had, but its next boot will follow {DEFAULT_PATH}"
                ),
                Ok(()) => anyhow!("{cause:#}; the node went back to what it had"),
                Err(error) => anyhow!("{cause:#}; {error:#}"),
            }));
        }
        if *reboots {
            systemctl::reboot().map_err(Failed)?;
            return Ok("rebooting; the next upgrade opens the node to pods again");
        }
        uncordon().map(|()| "healthy").map_err(Failed)
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs(self.request.limits.health_seconds.into())
    }

    fn switch(&self, written: &[u8], journal: &mut Journal, watch: &Watch<'_>) -> Result<()> {
        let (plan, root) = (self.plan, &self.options.root);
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
        if watch.is_controller {
            apply::run(root, self.options.timeout)
                .map_err(|(Refused(error) | Failed(error))| error)?;
        }
        // Last, since an etcd that has run may be past going back.
        if plan.replaces(Program::Etcd) {
            plan::await_spare_member(root)?;
            let path = Path::new(snapshot::FOLDER).join("before-upgrade.db");
            files::make_folders(snapshot::FOLDER.as_ref())?;
            snapshot::take(&Local::open(root)?, &path)
                .map_err(|(Refused(error) | Failed(error))| error)?;
        }
        self.install(
            Program::Etcd,
            plan.replaces(Program::Etcd).then_some(units::ETCD.name),
            journal,
        )?;
        if plan.replaces(Program::Etcd) {
            services::restart_noted()?;
            watch.wait(self.timeout())?;
        }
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
        files::refresh(DEFAULT_PATH.as_ref(), written, 0o600)?;
        journal.close()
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
