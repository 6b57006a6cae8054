//! The config that the cluster file asks for on each machine, the config that the machine has, and
//! the drift between them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use glowplug_cluster::identity::{Identity, Names};
use glowplug_cluster::kube::control_plane::Encryption;
use glowplug_cluster::kube::upgrade::NodeFacts;
use glowplug_cluster::protocol::NodeStatus;
use glowplug_cluster::running::{Configuration, Digests, changed_keys};
use glowplug_cluster::settings::{self, ChangeRequires};
use glowplug_cluster::turn::{Network, OsRelease};
use glowplug_provision::machine::SNIPPETS_AT_INSTALL;

/// The key in a setup under which it has the digest of its Ignition config.
pub const IGNITION: &str = "ignition";
const RELEASE_KEYS: [&str; 3] = ["os_version", "os_channel", "os_stream"];

#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub struct DesiredConfig {
    pub identity: Identity,
    /// None in a row of schema 3, until the cluster file is next loaded.
    pub names: Option<Names>,
    pub settings: Digests,
    pub facts: NodeFacts,
    pub glowplug: String,
    /// Digests of the settings that are not in the node's settings file.
    pub setup: Digests,
    /// The network and the release, unless only a reinstall can give them to the machine.
    #[serde(default)]
    pub network: Option<Network>,
    #[serde(default)]
    pub release: Option<OsRelease>,
    /// The version of each stored secret that the machine needs, or `None` for a missing one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<String, Option<String>>,
    /// The kernel arguments that name the partitions which an install keeps.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub keeping: Vec<String>,
    /// The names of those secrets that must hold a login.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub logins: Vec<String>,
    /// The paths of the downloads that the machine fetches from the server's cache.
    pub cached: Vec<String>,
}

#[derive(Clone, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Drift {
    /// The settings and programs that a rollout would change.
    pub behind: Vec<String>,
    /// The keys of the cluster file whose changes only a reinstall would apply.
    pub needs_reinstall: Vec<String>,
    /// The operating system has downloaded an update.
    pub awaits_reboot: bool,
}

/// A machine's desired and actual config. A field about the actual config is None while the machine
/// is assumed to match the desired one.
#[derive(Clone, PartialEq, Eq)]
pub struct StatusRecord {
    pub wanted: DesiredConfig,
    /// The node's latest report about itself.
    pub present: Option<NodeStatus>,
    pub installed_with: Option<Digests>,
    /// The identity and names that the server has assigned. A node's report cannot set these.
    pub(super) assigned: Option<Assigned>,
    /// The previous three fields as they were before a reinstall's installer started. They are kept
    /// until the reinstall ends.
    pub(super) before_install: Option<(Option<NodeStatus>, Option<Digests>, Option<Assigned>)>,
}

pub(super) type Assigned = (Identity, Option<Names>);

impl Drift {
    pub fn has_other_release(&self) -> bool {
        self.behind.iter().any(|key| is_about_release(key))
    }
}

pub fn is_about_release(key: &str) -> bool {
    RELEASE_KEYS.contains(&key)
}

impl DesiredConfig {
    pub fn configuration(&self) -> Configuration {
        Configuration {
            identity: self.identity.clone(),
            names: self.names.clone(),
            facts: self.facts.clone(),
            settings: self.settings.clone(),
        }
    }
}

/// Names these keys of a setup as the cluster file does. The Ignition config is named only if no
/// key explains its change, as after an upgrade of the server.
pub fn setup_names(keys: &[String]) -> Vec<String> {
    let name = |key: &String| match key.as_str() {
        IGNITION if keys.len() > 1 => None,
        SNIPPETS_AT_INSTALL => Some("snippets".to_owned()),
        _ => Some(key.clone()),
    };
    keys.iter().filter_map(name).collect()
}

impl StatusRecord {
    pub(super) fn new(wanted: DesiredConfig) -> Self {
        Self {
            wanted,
            present: None,
            installed_with: None,
            assigned: None,
            before_install: None,
        }
    }

    /// Returns the facts about what the machine runs.
    pub fn facts(&self) -> &NodeFacts {
        let present = self
            .present
            .as_ref()
            .and_then(|report| report.facts.as_ref());
        present.unwrap_or(&self.wanted.facts)
    }

    pub fn identity(&self) -> &Identity {
        (self.assigned.as_ref()).map_or(&self.wanted.identity, |(identity, _)| identity)
    }

    pub fn names(&self) -> Option<&Names> {
        (self.assigned.as_ref()).map_or(self.wanted.names.as_ref(), |(_, names)| names.as_ref())
    }

    pub fn running(&self) -> Configuration {
        let settings = self.present.as_ref().map(|present| &present.settings);
        Configuration {
            identity: self.identity().clone(),
            names: self.names().cloned(),
            facts: self.facts().clone(),
            settings: settings.unwrap_or(&self.wanted.settings).clone(),
        }
    }

    /// Returns the keys in which a node's settings differ from the desired ones. A worker is not
    /// behind merely because it has not yet been told a value that can never change.
    fn changed_settings(&self, present: &NodeStatus) -> Vec<String> {
        let (present, wanted) = (&present.settings, &self.wanted.settings);
        let is_only_untold = |key: &String| {
            !self.identity().is_controller
                && !present.contains_key(key)
                && settings::change_requires(key) == ChangeRequires::Impossible
        };
        let mut keys = changed_keys(present, wanted, ChangeRequires::Rollout);
        keys.retain(|key| !is_only_untold(key));
        keys
    }

    pub fn drift(&self) -> Drift {
        let mut drift = Drift::default();
        if let Some(present) = &self.present {
            drift.behind = self.changed_settings(present);
            // `needs_reinstall` names these as the cluster file does.
            drift
                .behind
                .retain(|key| settings::change_requires(key) != ChangeRequires::Reinstall);
            let glowplug = present.glowplug.as_ref();
            let has_other_binary = glowplug.is_some_and(|digest| *digest != self.wanted.glowplug);
            drift
                .behind
                .extend(has_other_binary.then(|| "glowplug".to_owned()));
            drift.behind.extend(present.programs_behind.iter().cloned());
            for (name, version) in &self.wanted.secrets {
                let is_current = version.is_some() && present.secrets.get(name) == version.as_ref();
                drift
                    .behind
                    .extend((!is_current).then(|| format!("the secret {name}")));
            }
            drift.awaits_reboot = present.awaits_reboot;
        }
        let (identity, wanted) = (self.identity(), &self.wanted.identity);
        let name_digest = |settings: &Digests| settings.get("node_name").cloned();
        let has_other_name = (self.present.as_ref())
            .and_then(|present| name_digest(&present.settings))
            .is_some_and(|digest| Some(digest) != name_digest(&self.wanted.settings));
        let identity_keys = [
            ("domain", identity.domain != wanted.domain || has_other_name),
            ("role", identity.is_controller != wanted.is_controller),
        ];
        let identity_keys = identity_keys.into_iter().filter(|(_, differs)| *differs);
        drift.needs_reinstall = identity_keys.map(|(key, _)| key.to_owned()).collect();
        let (for_rollout, for_reinstall) = self.changed_setup();
        for (keys, list) in [
            (for_rollout, &mut drift.behind),
            (for_reinstall, &mut drift.needs_reinstall),
        ] {
            for key in setup_names(&keys) {
                list.extend((!list.contains(&key)).then_some(key));
            }
        }
        drift
    }

    /// Returns the changed keys of the setup that a rollout can apply, and those that it cannot.
    pub fn changed_setup(&self) -> (Vec<String>, Vec<String>) {
        let (Some(installed), wanted) = (&self.installed_with, &self.wanted) else {
            return Default::default();
        };
        let mut keys = changed_keys(installed, &wanted.setup, ChangeRequires::Rollout);
        // If the file names no disk, whichever disk holds the install is the right one.
        keys.retain(|key| key != "install_disk" || wanted.setup.contains_key(key));
        let is_same_system = wanted.setup.contains_key(IGNITION)
            && !keys.iter().any(|key| key == "os" || key == "architecture");
        keys.into_iter().partition(|key| match key.as_str() {
            _ if !is_same_system => false,
            SNIPPETS_AT_INSTALL => false,
            "network" => wanted.network.is_some(),
            "os_channel" | "os_stream" => wanted.release.is_some(),
            _ => settings::change_requires(key) < ChangeRequires::Reinstall,
        })
    }

    /// Whether the file has other `kernel_args` than the machine was installed with.
    pub fn has_other_kernel_args(&self) -> bool {
        let digest = |setup: &Digests| setup.get("kernel_args").cloned();
        (self.installed_with.as_ref()).is_some_and(|old| digest(old) != digest(&self.wanted.setup))
    }

    /// Records that the machine has the currently desired config, so that a later edit shows as
    /// drift.
    pub(super) fn pin_current_config(&mut self) {
        let wanted = &self.wanted;
        self.present.get_or_insert_with(|| NodeStatus {
            settings: wanted.settings.clone(),
            facts: Some(wanted.facts.clone()),
            glowplug: Some(wanted.glowplug.clone()),
            secrets: (wanted.secrets.iter())
                .filter_map(|(name, version)| Some((name.clone(), version.clone()?)))
                .collect(),
            ..NodeStatus::default()
        });
        self.installed_with
            .get_or_insert_with(|| wanted.setup.clone());
        (self.assigned).get_or_insert_with(|| (wanted.identity.clone(), wanted.names.clone()));
    }

    /// Assigns the desired names if the machine has the desired settings, however it got them.
    pub(super) fn assign_desired_names(&mut self, now: i64) {
        let has_settings = (self.present.as_ref())
            .is_some_and(|present| self.changed_settings(present).is_empty());
        if has_settings
            && let (Some((_, names)), Some(wanted)) = (&mut self.assigned, &self.wanted.names)
        {
            *names = Some(
                names
                    .as_ref()
                    .map_or(wanted.clone(), |old| old.after_change_to(wanted, now)),
            );
        }
    }

    /// Takes a node's report into this record. Returns whether the node holds etcd's data, if it is
    /// a controller and reports that.
    pub fn accept_report(
        &mut self,
        report: NodeStatus,
        is_in_rollout: bool,
        now: i64,
    ) -> Option<bool> {
        let report = self.sanitised(report);
        let holds_etcd = report.holds_etcd;
        self.present = Some(report);
        if !is_in_rollout {
            self.assign_desired_names(now);
        }
        holds_etcd
    }

    /// Returns the report with the role and name that the server assigned, and with anything
    /// missing or invalid filled in from earlier reports.
    pub fn sanitised(&self, mut report: NodeStatus) -> NodeStatus {
        let identity = self.identity();
        let reported_facts = report.facts.filter(|facts| facts.version().is_ok());
        let mut facts = reported_facts.unwrap_or_else(|| self.facts().clone());
        facts
            .fixed
            .insert("role".to_owned(), identity.role().to_owned());
        facts
            .fixed
            .insert("node_name".to_owned(), identity.domain.clone());
        if !identity.is_controller {
            (facts.encryption, report.holds_etcd) = (Encryption::Off, None);
        }
        report.facts = Some(facts);
        let earlier_health = self
            .present
            .as_ref()
            .and_then(|present| present.etcd_health);
        report.etcd_health = report
            .etcd_health
            .or(earlier_health)
            .filter(|_| identity.is_controller);
        if report.settings.is_empty() {
            report.settings = self.running().settings;
        }
        report
    }
}
