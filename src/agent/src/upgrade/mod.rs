//! Upgrades a running node to new settings and programs, and rolls back if that fails.
//!
//! The steps are: plan, drain, switch everything but etcd, wait for health, switch etcd, wait
//! again, and uncordon. The settings are stored last, so that a boot after a crash starts from the
//! old ones. A change that needs a reboot becomes a `trial` instead. Under `--root`, only the files change.

mod archive;
pub(super) mod drain;
pub mod events;
mod health;
mod install;
pub(super) mod journal;
mod plan;
pub(super) mod prefetch;
pub(super) mod programs;
mod reach;
mod switch;
#[cfg(test)]
mod tests;
mod trial;
mod undo;
mod units;
mod workloads;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tracing::{info, warn};

use glowplug_base::failure::Failure::{self, Failed, Refused};
use glowplug_base::sys::files;
use glowplug_cluster::kube::control_plane::Encryption;
use glowplug_cluster::turn::Turn;

use super::desired::Desired;
use super::host::{Host, UpgradeRequest};
use super::identity::Identity;
use super::options::Options;
use super::settings::{self, NodeSettings};
use super::system::plan::SystemPlan;
use super::{machine_key, record, status};
use health::HealthCheck;
use install::Installer;
use journal::Journal;
use plan::UpgradePlan;
pub use switch::Outcome;
use trial::Settled;

/// How long a requested reboot may take to begin.
pub(crate) const REBOOT_TIMEOUT: Duration = Duration::from_secs(600);
const JOURNAL_FOLDER: &str = "/var/lib/glowplug/undo";
const STAGING_FOLDER: &str = "/var/lib/glowplug/staged";
/// How long a node may take to become healthy after an unfinished upgrade is rolled back. The lock
/// is held meanwhile, so this is shorter than the time that other runs wait for the lock.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(45);

/// New settings, which have been checked to be a valid step from the current ones.
struct Target {
    settings: NodeSettings,
    identity: Identity,
    /// Whether the new settings turn the encryption of Secrets from off to on.
    starts_encrypting: bool,
}

impl Target {
    fn load(bytes: &[u8], request: &UpgradeRequest, options: &Options) -> Result<Self> {
        let root = &options.root;
        let settings = record::parse_settings(bytes, root)
            .with_context(|| request.path.display().to_string())?;
        let identity = Identity::find(&settings, options)?;
        let from = match record::read(root)? {
            Some(facts) => facts,
            None => {
                let current = current_settings(request.config.as_deref(), options)?;
                let name = Identity::find(&current, options)?.name;
                current.facts(&name, current.controller.is_some())
            }
        };
        let to = settings.facts(&identity.name, settings.controller.is_some());
        from.check_change(&to)?;
        Ok(Self {
            settings,
            identity,
            starts_encrypting: (from.encryption, to.encryption)
                == (Encryption::Off, Encryption::On),
        })
    }
}

fn current_settings(config: Option<&Path>, options: &Options) -> Result<NodeSettings> {
    record::load_settings(&record::config_path(config, &options.root)?, &options.root)
}

/// Describes what a run would do, as far as that is known without downloading anything.
pub fn preview(host: &dyn Host, request: &UpgradeRequest, options: &Options) -> Result<String> {
    let root = &options.root;
    let settings = Target::load(&record::read_settings(&request.path)?, request, options)?.settings;
    let changes = status::inspect(&settings, options)?.changes;
    let mut lines: Vec<_> = changes
        .iter()
        .map(|change| format!("{change}\n{}", change.diff))
        .collect();
    for unit in units::outdated(root) {
        let diff = unit.diff(root.read(&unit.path).as_deref());
        lines.push(format!("would write {}\n{diff}", unit.path));
    }
    for download in programs::wanted(&settings, root) {
        let url = glowplug_base::fetch::redacted(&download.url);
        lines.push(format!("would fetch {url}\n"));
    }
    if let Some(glowplug) = plan::glowplug_replacement(host, root) {
        lines.push(format!("would write {}\n", glowplug.target.display()));
    }
    lines.append(&mut SystemPlan::make(request, None, options)?.describe());
    let reboots = request.reboots && host.running_node().is_some();
    lines.extend(reboots.then(|| "would reboot\n".to_owned()));
    Ok(lines.concat())
}

/// Asks the server what else this node's turn in a rollout holds.
pub fn fetch_turn(config: Option<&Path>, options: &Options) -> Result<Turn> {
    let settings = current_settings(config, options)?;
    let name = Identity::find(&settings, options)?.name;
    let server = machine_key::server(&settings, &options.root, &name)?;
    server.map_or(Ok(Turn::default()), |server| server.turn())
}

pub fn run(
    host: &dyn Host,
    request: &UpgradeRequest,
    options: &Options,
) -> Result<Outcome, Failure> {
    let outcome = match trial::settle(host, request.config.as_deref(), options).map_err(Failed)? {
        Settled::Rebooting => Outcome::OnTrial,
        Settled::Failed { order, message } if order.is_some() && order == request.turn.order => {
            return Err(Failed(anyhow!(message)));
        }
        Settled::Failed { message, .. } => {
            warn!("the last upgrade failed: {message}");
            trial::forget(&options.root).map_err(Refused)?;
            run_with_lock(host, request, options)?
        }
        Settled::Closed => run_with_lock(host, request, options)?,
    };
    // `follow` would report this process's end as the end of the turn. The server sends the order
    // again after the boot.
    if outcome == Outcome::OnTrial && request.turn.order.is_some() {
        host.sleep(REBOOT_TIMEOUT);
        return Err(Failed(anyhow!(
            "the machine did not reboot; it tries the upgrade out at its next boot"
        )));
    }
    Ok(outcome)
}

/// Keeps or rolls back the upgrade that this boot tries out. A refusal means that it was not kept.
pub fn confirm(host: &dyn Host, config: Option<&Path>, options: &Options) -> Result<(), Failure> {
    match trial::settle(host, config, options).map_err(Failed)? {
        Settled::Closed => recover(host, config, options).map_err(Failed),
        Settled::Rebooting => Ok(()),
        Settled::Failed { message, .. } => Err(Refused(anyhow!(message))),
    }
}

fn run_with_lock(
    host: &dyn Host,
    request: &UpgradeRequest,
    options: &Options,
) -> Result<Outcome, Failure> {
    let root = &options.root;
    let open = || {
        ensure!(
            (host.running_node()).is_none_or(|node| node.services().is_running()),
            "an upgrade restarts services, but systemd is not running here; --root changes only files"
        );
        Ok((
            root.lock(options.timeout)?,
            Journal::open(root, JOURNAL_FOLDER)?,
        ))
    };
    let (_lock, mut journal) = open().map_err(Refused)?;
    let follows_unfinished = journal.is_open();
    roll_back_unfinished(host, &mut journal, options).map_err(Failed)?;
    match upgrade(host, request, &mut journal, options) {
        Err(Refused(error)) if follows_unfinished => {
            let uncordoned =
                uncordon_when_healthy(host, request.config.as_deref(), &mut journal, options);
            Err(Failed(match uncordoned {
                Ok(()) => anyhow!("{error:#}; only an earlier, unfinished upgrade was cleaned up"),
                Err(uncordon_error) => anyhow!("{error:#}; {uncordon_error:#}"),
            }))
        }
        outcome => outcome,
    }
}

/// Rolls back an interrupted upgrade, if there is one, and uncordons the node.
pub fn recover(host: &dyn Host, config: Option<&Path>, options: &Options) -> Result<()> {
    let root = &options.root;
    if let Settled::Rebooting = trial::settle(host, config, options)? {
        return Ok(());
    }
    if !Journal::open(root, JOURNAL_FOLDER)?.is_open() && !root.path(STAGING_FOLDER)?.exists() {
        return Ok(());
    }
    let _lock = root.lock(options.timeout)?;
    // Open the journal again, because its upgrade may have finished while this run waited for the
    // lock.
    let mut journal = Journal::open(root, JOURNAL_FOLDER)?;
    roll_back_unfinished(host, &mut journal, options)?;
    if journal.is_open() {
        uncordon_when_healthy(host, config, &mut journal, options)?;
    }
    Ok(())
}

fn roll_back_unfinished(host: &dyn Host, journal: &mut Journal, options: &Options) -> Result<()> {
    files::remove_folder(&options.root.path(STAGING_FOLDER)?)?;
    if !journal.entries.is_empty() {
        warn!("an earlier upgrade did not finish; rolling it back first");
        let rollback = undo::run(host, journal, &options.root)
            .context("rolling back the unfinished upgrade")?;
        info!("{rollback}");
    }
    Ok(())
}

/// Uncordons the node once it is healthy with its current settings.
fn uncordon_when_healthy(
    host: &dyn Host,
    config: Option<&Path>,
    journal: &mut Journal,
    options: &Options,
) -> Result<()> {
    if let Some(node) = host.running_node() {
        let settings = current_settings(config, options)?;
        let health_check = HealthCheck {
            host,
            node,
            root: &options.root,
            name: &Identity::find(&settings, options)?.name,
            is_controller: settings.controller.is_some(),
            must_be_ready: journal.must_be_ready(),
            since: host.time(),
        };
        health_check.wait(RECOVERY_TIMEOUT).context(
            "the node is unhealthy after an earlier, unfinished upgrade, so it is not uncordoned",
        )?;
        drain::uncordon(host, node, health_check.name)?;
    }
    journal.close()
}

fn upgrade(
    host: &dyn Host,
    request: &UpgradeRequest,
    journal: &mut Journal,
    options: &Options,
) -> Result<Outcome, Failure> {
    let bytes = record::read_settings(&request.path).map_err(Refused)?;
    let target = Target::load(&bytes, request, options).map_err(Refused)?;
    if !target.starts_encrypting {
        return step(host, request, &target, &bytes, journal, options);
    }
    // A rollback must never take the key away from an API server that has encrypted with it. So a
    // first step only lets the API server read with the key, and a second step starts encrypting.
    let reading = settings::with_encryption_read_only(&bytes).map_err(Refused)?;
    let first_target = Target::load(reading.as_bytes(), request, options).map_err(Refused)?;
    let first_request = UpgradeRequest {
        reboots: false,
        turn: Turn {
            order: request.turn.order.clone(),
            ..Turn::default()
        },
        network_files: None,
        ..request.clone()
    };
    step(
        host,
        &first_request,
        &first_target,
        reading.as_bytes(),
        journal,
        options,
    )?;
    step(host, request, &target, &bytes, journal, options)
        .map_err(|failure| Failed(failure.into_error()))
}

/// Upgrades the node to `target`. `bytes` is the contents of the target's settings file.
fn step(
    host: &dyn Host,
    request: &UpgradeRequest,
    target: &Target,
    bytes: &[u8],
    journal: &mut Journal,
    options: &Options,
) -> Result<Outcome, Failure> {
    let (root, config) = (&options.root, request.config.as_deref());
    let staging = root.path(STAGING_FOLDER).map_err(Refused)?;
    let config_path = record::config_path(config, root).map_err(Refused)?;
    let is_in_place = std::path::absolute(&request.path).is_ok_and(|path| path == config_path);
    let desired = Desired::new(
        &target.settings,
        target.identity.clone(),
        root,
        options.timeout,
    )
    .map_err(Refused)?;
    let make_plan = || {
        // Current settings that cannot be read are treated as different from the new ones.
        let current = current_settings(config, options).ok();
        reach::check_signers(&desired, current.as_ref(), options)?;
        let plan = UpgradePlan::make(host, &desired, request, &staging, options)?;
        reach::check_api(host, &desired, &plan.change.trusts, root)?;
        if !plan.changes_only_ssh_keys() {
            prefetch::pull_images(&request.turn.images, root);
        }
        Ok(plan)
    };
    let outcome = make_plan().map_err(Refused).and_then(|plan| {
        let installer = Installer {
            host,
            desired: &desired,
            plan: &plan,
            options,
            config,
            new_settings: (!is_in_place).then_some(bytes),
        };
        switch::run(&installer, request, journal)
    });
    let _ = files::remove_folder(&staging);
    if outcome
        .as_ref()
        .is_ok_and(|outcome| *outcome != Outcome::OnTrial)
    {
        let _ = prefetch::clear(root);
    }
    outcome.map_err(|failure| match failure {
        Failed(error) if is_in_place => Failed(anyhow!(
            "{error:#}; the node's next boot will still apply {}",
            config_path.display()
        )),
        other => other,
    })
}
