//! Polls glowplug-server for this node's order in a rollout, and runs `glowplug upgrade` to carry
//! it out. The upgrade is a separate process, because it may have to be a newer glowplug.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tracing::{info, warn};

use glowplug_base::sys::files;
use glowplug_base::text;
use glowplug_cluster::etcd_copy::EtcdHealth;
use glowplug_cluster::protocol::{NodeStatus, Poll, PollResponse, Progress, Stage, UpgradeOrder};

use super::host::{ChildEnd, Host, UpgradeRequest};
use super::identity::Identity;
use super::monitor::Monitor;
use super::options::Options;
use super::root::RUNTIME_FOLDER;
use super::settings::NodeSettings;
use super::upgrade::events::UpgradeEvent;
use super::upgrade::{self, REBOOT_TIMEOUT, prefetch, programs};
use super::{node_status, record};
use crate::systemd::units;

/// How often a node reports progress during an upgrade.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
const POLL_RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// The time between attempts to recover from an upgrade that did not finish.
const RECOVERY_RETRY_INTERVAL: Duration = Duration::from_secs(300);
/// The time between health checks of a healthy etcd member. An unhealthy member is checked before
/// every poll.
const ETCD_CHECK_INTERVAL: Duration = Duration::from_secs(20);
const NEWER_GLOWPLUG: &str = "/var/lib/glowplug/newer/glowplug";

/// The node as it was when its settings were last read.
struct Follower<'a> {
    host: &'a dyn Host,
    options: &'a Options,
    monitor: Option<&'a Monitor>,
    config: Option<&'a Path>,
    config_path: PathBuf,
    /// The settings file is parsed again only when it differs from these bytes, so that its
    /// warnings are not repeated.
    config_bytes: Vec<u8>,
    settings: NodeSettings,
    name: String,
    glowplug_digest: Option<String>,
    /// On a controller, the result and time of the last etcd health check.
    etcd: Option<(EtcdHealth, Instant)>,
    prefetched_step: Option<i64>,
}

impl<'a> Follower<'a> {
    fn load(
        host: &'a dyn Host,
        config: Option<&'a Path>,
        options: &'a Options,
        monitor: Option<&'a Monitor>,
    ) -> Result<Self> {
        let config_path = record::config_path(config, &options.root)?;
        let config_bytes = record::read_settings(&config_path)?;
        let settings = record::parse_settings(&config_bytes, &options.root)
            .with_context(|| config_path.display().to_string())?;
        let identity = Identity::find(&settings, options)?;
        monitor.inspect(|monitor| monitor.set_node(&settings, &identity));
        Ok(Self {
            host,
            monitor,
            options,
            config,
            name: identity.name,
            glowplug_digest: node_status::glowplug_digest(&options.root),
            etcd: None,
            prefetched_step: None,
            config_path,
            config_bytes,
            settings,
        })
    }

    fn config_has_changed(&self) -> bool {
        !record::read_settings(&self.config_path).is_ok_and(|bytes| bytes == self.config_bytes)
    }

    /// The server needs etcd's health, because it allows a controller to be reinstalled only while
    /// the other controllers' members are healthy.
    fn refresh_etcd_health(&mut self) {
        let now = self.host.instant();
        let is_fresh = matches!(self.etcd, Some((EtcdHealth::Serving { .. }, at)) if now < at + ETCD_CHECK_INTERVAL);
        if self.settings.controller.is_some() && !is_fresh {
            self.etcd = (self.host.running_node()).map(|node| (node.etcd_health(), now));
        }
    }

    fn poll(&self, progress: Option<Progress>) -> Result<Option<PollResponse>> {
        let (glowplug, root) = (self.glowplug_digest.clone(), &self.options.root);
        let poll = Poll {
            standing: NodeStatus {
                etcd_health: self.etcd.map(|(health, _)| health),
                ..node_status::collect(&self.settings, &self.name, glowplug, root)
            },
            takes_orders: true,
            progress,
            prefetched_step: self.prefetched_step,
            health: self.monitor.map(Monitor::report),
        };
        let response = self.host.poll_server(&self.settings, &self.name, &poll);
        if let Some(monitor) = self.monitor {
            monitor.after_poll(response.as_ref().ok().and_then(Option::as_ref));
        }
        response
    }

    /// Errors are ignored, because the upgrade continues whether or not the server gets the report.
    fn report_progress(&self, order: &UpgradeOrder, message: &str) {
        let _ = self.poll(Some(progress(order, Stage::Working, message)));
    }

    /// Carries out an order, and returns the final report. Returns `None` if the child was killed,
    /// so that the server sends the order again.
    fn carry_out(&self, order: &UpgradeOrder) -> Option<Progress> {
        let boot_id = node_status::boot_id(&self.options.root);
        let reboots =
            self.host.running_node().is_some() && boot_id.is_some() && boot_id == order.reboot_from;
        self.monitor.inspect(|monitor| monitor.set_upgrading(true));
        let ended = self.upgrade(order, reboots);
        self.monitor.inspect(|monitor| monitor.set_upgrading(false));
        if let Ok(download) = self.options.root.path(NEWER_GLOWPLUG) {
            let _ = std::fs::remove_file(download);
        }
        let (stage, message) = match ended {
            Ok((ChildEnd::Succeeded, _)) if reboots => {
                // The server sends the order again after the boot, and the upgrade finishes then.
                self.report_progress(order, "rebooting");
                self.host.sleep(REBOOT_TIMEOUT);
                (Stage::Failed, "the machine did not reboot".to_owned())
            }
            Ok((ChildEnd::Succeeded, message)) => (Stage::Done, message),
            Ok((ChildEnd::Failed, message)) => (Stage::Failed, message),
            Ok((ChildEnd::Killed, message)) => {
                warn!("glowplug upgrade was killed at: {message}");
                self.report_progress(order, &format!("killed at: {message}"));
                return None;
            }
            Err(error) => (Stage::Failed, format!("{error:#}")),
        };
        Some(progress(order, stage, &message))
    }

    /// Runs the child. Returns how it ended, and the message to report.
    fn upgrade(&self, order: &UpgradeOrder, reboots: bool) -> Result<(ChildEnd, String)> {
        let root = &self.options.root;
        let mut program = self.host.running_program();
        if (self.glowplug_digest.as_ref()).is_some_and(|digest| *digest != order.glowplug.hash) {
            self.report_progress(order, "fetching the new glowplug");
            program = root.path(NEWER_GLOWPLUG)?;
            programs::fetch(&order.glowplug, &program, self.options).context("the new glowplug")?;
        }
        let request = UpgradeRequest {
            path: root.path(format!("{RUNTIME_FOLDER}/rollout/node.yaml"))?,
            config: self.config.map(Path::to_owned),
            cached: order.cached.clone(),
            limits: order.limits,
            reboots,
            ..UpgradeRequest::default()
        };
        files::replace(&request.path, order.settings.as_bytes(), 0o600)?;
        let mut activity = "starting".to_owned();
        let (mut result, mut reported_at) = (None, self.host.instant());
        let end = self.host.run_upgrade(&program, &request, &mut |event| {
            match event {
                Some(UpgradeEvent::Progress { message }) => activity = message,
                Some(event) => result = Some(event),
                None => {}
            }
            if self.host.instant() >= reported_at + PROGRESS_INTERVAL {
                self.report_progress(order, &activity);
                reported_at = self.host.instant();
            }
        })?;
        let message = match (end, result) {
            (ChildEnd::Succeeded, Some(UpgradeEvent::Succeeded { message })) => {
                info!("{message}");
                message
            }
            (ChildEnd::Failed, Some(UpgradeEvent::Failed { message })) => message,
            (ChildEnd::Killed, _) => activity,
            // An older glowplug reports no events, so only its exit status is known.
            (ChildEnd::Succeeded, _) => "upgraded".to_owned(),
            (ChildEnd::Failed, _) => format!(
                "glowplug upgrade failed; see journalctl -u {} on the node for the cause",
                units::FOLLOW.name
            ),
        };
        Ok((end, message))
    }
}

fn progress(order: &UpgradeOrder, stage: Stage, message: &str) -> Progress {
    Progress {
        order: order.id.clone(),
        stage,
        text: text::shorten_lines(message, 1000),
    }
}

/// Follows rollouts until glowplug itself has been replaced, and then returns so that systemd
/// starts the new one. It also ends if it cannot read the settings that a newer glowplug stored.
/// The newer glowplug then gets the order again.
pub fn run(
    host: &dyn Host,
    config: Option<&Path>,
    options: &Options,
    monitor: Option<&Monitor>,
) -> Result<()> {
    let mut node = Follower::load(host, config, options, monitor)?;
    let running_digest = node.glowplug_digest.clone();
    let (mut unreported, mut last_error) = (None, String::new());
    // Recovery is due at the start and after every order, because an upgrade may have been
    // interrupted.
    let mut recovery_due = Some(host.instant());
    while unreported.is_some() || node.glowplug_digest == running_digest {
        node.refresh_etcd_health();
        let (order, pause) = match node.poll(unreported.clone()) {
            Ok(None) => bail!(
                "{} names no server, so there is no rollout to follow",
                node.config_path.display()
            ),
            Ok(Some(response)) => {
                last_error.clear();
                if unreported.take().is_some() {
                    continue;
                }
                if let Some(upcoming) = response.upcoming {
                    node.prefetched_step = Some(upcoming.step);
                    prefetch::start(upcoming, options.clone());
                }
                let pause = Duration::from_secs(response.ask_again_seconds.min(600));
                (response.order, pause)
            }
            Err(error) => {
                let error = format!("asking the server: {error:#}");
                if error != last_error {
                    warn!("{error}");
                }
                last_error = error;
                (None, POLL_RETRY_INTERVAL.mul_f64(0.5 + fastrand::f64()))
            }
        };
        let recovers = recovery_due.is_some_and(|due| host.instant() >= due);
        let may_have_changed = order.is_some() || recovers;
        if let Some(order) = order {
            unreported = node.carry_out(&order);
            recovery_due = Some(host.instant());
        } else {
            if recovers {
                recovery_due = None;
                if let Err(error) = upgrade::recover(host, config, options) {
                    warn!("{error:#}");
                    recovery_due = Some(host.instant() + RECOVERY_RETRY_INTERVAL);
                }
            }
            host.sleep(pause);
        }
        let glowplug_has_changed =
            || node_status::glowplug_digest(&options.root) != node.glowplug_digest;
        if node.config_has_changed() || (may_have_changed && glowplug_has_changed()) {
            node = Follower::load(host, config, options, monitor)?;
        }
    }
    Ok(())
}
