//! Everything that an upgrade changes in the operating system, fetched and checked before the first
//! change.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tracing::info;

use glowplug_base::fetch::{Fetcher, Route};
use glowplug_base::sys::files;
use glowplug_cluster::turn::{OsRelease, Turn};

use super::accounts::Accounts;
use super::difference::Difference;
use super::effects::Effects;
use super::enablement::Enablement;
use super::kernel_arguments::ArgumentChange;
use super::os::{self, Os, OsUpdate, fedora_coreos, flatcar};
use super::path_state::{Attributes, MAX_FILE_BYTES, PathState};
use super::paths::{ORIGINALS_FOLDER, PathPlanner, Writes};
use super::{configs, derived, network, ssh_keys};
use crate::fetches;
use crate::host::{RunningNode, UpgradeRequest};
use crate::options::Options;
use crate::root::Root;
use crate::upgrade::journal::Journal;
use crate::upgrade::programs;

#[derive(Default)]
pub struct SystemPlan {
    writes: Writes,
    enablement: Enablement,
    pub effects: Effects,
    effects_of_rollback: Effects,
    pub update: Option<OsUpdate>,
    pub changes_network: bool,
    /// Whether a config was given, and it differs in nothing but SSH keys, if at all.
    pub has_only_keys: bool,
}

impl SystemPlan {
    /// The updater's files are downloaded into `staging`. A preview has no such folder.
    pub fn make(
        request: &UpgradeRequest,
        staging: Option<&Path>,
        options: &Options,
    ) -> Result<Self> {
        let (mut plan, turn, root) = (Self::default(), &request.turn, &options.root);
        let mut arguments = ArgumentChange::default();
        if let Some(config) = &turn.ignition {
            arguments = (plan.add_config(config, turn, options)).context("the Ignition config")?;
        }
        if let Some(files) = &request.network_files {
            let mut writes = network::writes(root, Os::running(root)?, files)?;
            plan.changes_network = !writes.is_empty();
            plan.writes.append(&mut writes);
        }
        if plan.changes_network {
            plan.effects.reboot_cause = Some("the network".to_owned());
        }
        let running = os::running_version(root);
        let release = (turn.release.as_ref()).filter(|new| Some(&new.version) != running.as_ref());
        if release.is_some() || !arguments.is_empty() {
            let mut update = OsUpdate {
                os: Os::running(root)?,
                version: release.map(|release| release.version.clone()),
                files: Vec::new(),
                arguments,
            };
            if let Some((release, staging)) = release.zip(staging) {
                fetch_release(&mut update, release, request, staging, options)?;
            }
            plan.add_update(update, root)?;
        }
        plan.has_only_keys &= !plan.effects.reboots();
        Ok(plan)
    }

    fn add_config(&mut self, json: &str, turn: &Turn, options: &Options) -> Result<ArgumentChange> {
        let root = &options.root;
        let fetcher = Fetcher::new(options.timeout, Route::Environment, &[])?;
        let remote = &fetches::remote(&fetcher, MAX_FILE_BYTES);
        let old = configs::present(root, turn.previous_ignition.as_deref(), remote)?;
        let new = configs::resolved(configs::parse(json.as_bytes())?, remote)?;
        ensure!(
            turn.order.is_some() || old.passwd.users.is_empty() || !new.passwd.users.is_empty(),
            "it names no user, so it would remove every SSH key; give the machine's whole config, and not a snippet. To remove the keys, list the user without any"
        );
        let (difference, accounts) = (&Difference::between(&old, &new)?, &Accounts::read(root));
        let planner = PathPlanner {
            root,
            difference,
            accounts,
            remote,
        };
        self.writes = planner.writes()?;
        self.has_only_keys = self.writes.is_empty();
        (self.writes).append(&mut ssh_keys::writes(root, difference, accounts)?);
        let record = configs::lasting_part(difference.applicable.clone()).to_string();
        let record = PathState::File(Attributes::root(0o600), record.into());
        self.writes.push((configs::RECORD_PATH.to_owned(), record));
        self.enablement = Enablement::of(difference);
        self.effects = difference.effects();
        self.effects_of_rollback = difference.effects_of_rollback();
        ArgumentChange::of(difference)
    }

    fn add_update(&mut self, update: OsUpdate, root: &Root) -> Result<()> {
        if let Some(version) = &update.version {
            self.effects.reboot_cause = Some(format!("the release {version}"));
        }
        if update.os == Os::Flatcar && !update.arguments.is_empty() {
            self.writes
                .push(flatcar::grub_config(root, &update.arguments)?);
        }
        let needs_updater = update.version.is_some() || update.os == Os::FedoraCoreos;
        self.update = needs_updater.then_some(update);
        Ok(())
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.writes.iter().map(|(path, _)| path.as_str())
    }

    /// Describes the plan for `--dry-run`. A file's contents are not shown, since it may be secret.
    pub fn describe(&self) -> Vec<String> {
        let is_own =
            |path: &str| path == configs::RECORD_PATH || path.starts_with(ORIGINALS_FOLDER);
        let writes = self.writes.iter().filter(|(path, _)| !is_own(path));
        let mut lines = Vec::from_iter(writes.map(|(path, state)| match state {
            PathState::Absent => format!("would remove {path}\n"),
            _ => format!("would write {path}\n"),
        }));
        let has_effects = self.effects != Effects::default();
        lines.extend(has_effects.then(|| format!("would {}\n", self.effects)));
        lines
    }

    /// Writes the files, after saving the old ones in the journal. No unit is restarted.
    pub fn write(
        &self,
        node: Option<&dyn RunningNode>,
        root: &Root,
        journal: &mut Journal,
    ) -> Result<()> {
        if self.writes.is_empty() {
            return Ok(());
        }
        info!("applying the new system config");
        if !self.enablement.is_empty() {
            journal.save_unit_links()?;
        }
        journal.save_exactly(self.paths())?;
        self.enablement.before_writing(root)?;
        for (path, state) in &self.writes {
            state.write(root, path)?;
        }
        self.enablement.after_writing(root)?;
        let Some(node) = node else {
            return Ok(());
        };
        derived::relabel(self.paths().map(Path::new), node, root)?;
        match self.effects.updates_trust_store {
            true => derived::update_trust_store(node, root),
            false => Ok(()),
        }
    }

    /// Records what a rollback must restart. Call this before the first unit is stopped.
    pub fn prepare_rollback(&self, journal: &mut Journal) -> Result<()> {
        journal.save_effects(&self.effects_of_rollback)
    }
}

/// Downloads the updater's files, and finds the release to boot next.
fn fetch_release(
    update: &mut OsUpdate,
    release: &OsRelease,
    request: &UpgradeRequest,
    staging: &Path,
    options: &Options,
) -> Result<()> {
    let fetch = |path: &String| -> Option<Result<PathBuf>> {
        let staged = staging.join(files::name_of(path.as_ref()));
        let fetched = programs::fetch(request.cached.get(path)?, &staged, options);
        Some(fetched.map(|()| staged))
    };
    update.files = release
        .cached
        .iter()
        .filter_map(fetch)
        .collect::<Result<_>>()?;
    ensure!(
        (release.cached.first()).is_none_or(|path| request.cached.contains_key(path)),
        "the server's cache lacks the update to {}; glowplug-server machines says why",
        release.version
    );
    if update.os == Os::FedoraCoreos {
        let location = match update.files.first() {
            Some(path) => glowplug_base::fetch::Location::Path(path.clone()),
            None => {
                let path =
                    fedora_coreos::barriers_path(fedora_coreos::stream_of(&release.version)?);
                format!("{}/{path}", fedora_coreos::BUILDS_URL).parse()?
            }
        };
        let fetcher = Fetcher::new(options.timeout, Route::Environment, &[])?;
        let barriers = fetcher.read(&location, configs::MAX_BYTES)?;
        let running = os::running_version(&options.root).unwrap_or_default();
        update.version = Some(fedora_coreos::next_stop(
            &running,
            &release.version,
            &barriers,
        )?);
    }
    Ok(())
}
