//! What a cluster runs now, and what its cluster file asks for. The state includes every machine
//! that may still be running: enrolled, pending, imported, due for a reinstall, or removed from the
//! file.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::etcd_copy::{EtcdCopy, EtcdHealth};
use super::identity::{ControlPlaneNames, Identity, Names};
use super::lifecycle::State;
use super::settings::{self, ChangeRequires};
use crate::kube::balancer;
use crate::kube::upgrade::NodeFacts;

/// How long a former issuer's tokens stay valid. The kubelet renews every pod's token within a day.
const ISSUER_OVERLAP_SECONDS: i64 = 2 * 86_400;

/// Maps each setting's key to a digest of its value.
pub type Digests = BTreeMap<String, String>;

pub struct ClusterState {
    /// The machines that were removed from the file come first, then the others in the file's
    /// order.
    pub machines: Vec<Machine>,
    /// Whether the cluster already had etcd before this server's state tracked its machines.
    pub had_etcd: bool,
    pub has_rollout: bool,
    /// The machines that `reinstall --now` or `remove` is taking out of service.
    pub in_jobs: Vec<String>,
    /// The reason why the server has not loaded the current contents of the cluster file, if any.
    pub file_problem: Option<String>,
    pub now: i64,
}

pub struct Machine {
    pub id: i64,
    pub name: String,
    pub state: State,
    pub etcd: EtcdCopy,
    /// `None` until the node has reported its etcd's health.
    pub etcd_health: Option<EtcdHealth>,
    pub heard_at: Option<i64>,
    /// What the machine runs now. `None` until it has been installed or has asked to enrol.
    pub runs: Option<Configuration>,
    /// What the cluster file asks for. `None` if the machine was removed from the file.
    pub wanted: Option<Configuration>,
    /// Whether a rollout would change the machine's settings or its binaries.
    pub is_behind: bool,
    /// The secrets that the cluster file names for the machine, and that nobody has stored.
    pub missing_secrets: Vec<String>,
    /// Whether the machine is a controller that still has an unfinished step in a rollout.
    pub is_rolling_controller: bool,
    /// Whether its BMC was told to switch it off, and it has not been heard since.
    pub is_switched_off: bool,
}

#[derive(Clone)]
pub struct Configuration {
    pub identity: Identity,
    /// `None` if the server has never had this machine's settings.
    pub names: Option<Names>,
    pub facts: NodeFacts,
    /// Empty if the machine's settings are unknown.
    pub settings: Digests,
}

/// The API names and token issuers that are in use. Controllers must keep them, even if the cluster
/// file no longer lists them.
#[derive(Default)]
pub struct Overlap {
    /// Every host at which a node reaches the API.
    pub api_hosts: BTreeSet<String>,
    /// The issuers whose tokens may still be in use. Each value is the last time that the issuer
    /// was known to sign tokens.
    pub issuers: BTreeMap<String, i64>,
}

/// Returns the keys whose digests differ, and whose change requires at least `minimum`.
pub fn changed_keys(left: &Digests, right: &Digests, minimum: ChangeRequires) -> Vec<String> {
    let keys: BTreeSet<_> = left.keys().chain(right.keys()).collect();
    let differs = |key: &&String| {
        left.get(*key) != right.get(*key) && settings::change_requires(key) >= minimum
    };
    keys.into_iter().filter(differs).cloned().collect()
}

impl Machine {
    /// Returns what the machine may be running now. A retired machine counts as stopped, because
    /// the operator is responsible for switching it off.
    pub fn running(&self) -> Option<&Configuration> {
        let has_stopped = match &self.state {
            State::Retired { .. } => true,
            State::Reinstalling(order) if order.booted_at.is_none() => {
                order.replaces_cluster || matches!(*order.before, State::Retired { .. })
            }
            _ => false,
        };
        self.runs.as_ref().filter(|_| !has_stopped)
    }

    /// Whether the machine is a controller now, or the cluster file makes it one.
    pub fn is_controller(&self) -> bool {
        (self.runs.iter().chain(&self.wanted))
            .any(|configuration| configuration.identity.is_controller)
    }
}

impl ClusterState {
    pub fn running(&self) -> impl Iterator<Item = (&Machine, &Configuration)> {
        (self.machines.iter()).filter_map(|machine| Some((machine, machine.running()?)))
    }

    pub fn running_controllers(&self) -> impl Iterator<Item = (&Machine, &Configuration)> {
        self.running()
            .filter(|(_, runs)| runs.identity.is_controller)
    }

    /// Returns what the file asks of its first controller. Any controller would do, because they
    /// all have the same fixed settings.
    pub fn wanted_control_plane(&self) -> Option<&Configuration> {
        let mut wanted = (self.machines.iter()).filter_map(|machine| machine.wanted.as_ref());
        wanted.find(|wanted| wanted.identity.is_controller)
    }

    pub fn overlap(&self) -> Overlap {
        let mut overlap = Overlap::default();
        for (_, runs) in self.running() {
            let Some(names) = &runs.names else {
                continue;
            };
            overlap.api_hosts.extend(names.api_host());
            let Some(plane) = &names.control_plane else {
                continue;
            };
            let accepted = plane.accepted_issuers.iter();
            for (issuer, &at) in accepted.chain([(&plane.issuer, &self.now)]) {
                if self.now - at < ISSUER_OVERLAP_SECONDS {
                    let latest = overlap.issuers.entry(issuer.clone()).or_insert(at);
                    *latest = at.max(*latest);
                }
            }
        }
        overlap
    }

    /// Returns a warning for each controller that was removed from the cluster file while the file
    /// still uses its address for the API.
    pub fn departed_api_hosts(&self) -> Vec<String> {
        let wanted = (self.machines.iter()).filter_map(|machine| machine.wanted.as_ref());
        let names = wanted.filter_map(|wanted| wanted.names.as_ref());
        let hosts: BTreeSet<_> = names
            .flat_map(|names| {
                let of_plane = names
                    .control_plane
                    .iter()
                    .flat_map(|plane| plane.api.clone());
                of_plane.chain(names.api_host())
            })
            .collect();
        let is_listed = |host: &String| {
            let mut wanted = (self.machines.iter()).filter_map(|machine| machine.wanted.as_ref());
            wanted.any(|wanted| wanted.identity.is_controller && wanted.hosts().contains(host))
        };
        let warning = |(machine, runs): (&Machine, &Configuration)| {
            let mut controller_hosts = runs.hosts().into_iter();
            let host = controller_hosts.find(|host| hosts.contains(host) && !is_listed(host))?;
            Some(format!(
                "clients reach the API at {host}, which is the controller {}, but that is no longer in the cluster file; \
                 change api_servers or master_address, and roll out the change before you switch the controller off",
                machine.name
            ))
        };
        self.running_controllers().filter_map(warning).collect()
    }
}

impl Configuration {
    /// Returns the machine's static addresses and its domain.
    pub fn hosts(&self) -> Vec<String> {
        let addresses = self.names.iter().flat_map(|names| &names.addresses);
        (addresses.map(ToString::to_string))
            .chain([self.identity.domain.clone()])
            .collect()
    }

    pub fn has_balancer(&self) -> bool {
        self.settings.contains_key(balancer::BACKENDS_KEY)
    }

    pub fn control_plane(&self) -> Option<&ControlPlaneNames> {
        self.names.as_ref()?.control_plane.as_ref()
    }
}

/// The API names and issuers that one controller keeps in addition to those in the cluster file.
pub struct FormerNames {
    pub api_names: Vec<String>,
    pub issuers: Vec<String>,
}

impl Overlap {
    /// Adds the names and issuers that are in use to a controller's names. Returns the ones that it
    /// keeps in addition to the cluster file's.
    pub fn add_to(&self, plane: &mut ControlPlaneNames) -> FormerNames {
        let api_names: Vec<_> = self.api_hosts.difference(&plane.api).cloned().collect();
        plane.api.extend(api_names.iter().cloned());
        plane.accepted_issuers.extend(self.issuers.clone());
        plane.accepted_issuers.remove(&plane.issuer);
        FormerNames {
            api_names,
            issuers: plane.accepted_issuers.keys().cloned().collect(),
        }
    }
}

impl FormerNames {
    /// Returns the lists as keys of the node's settings. Empty lists are left out, because a node
    /// that the server manages treats a missing key as an empty list.
    pub fn overrides(&self) -> Vec<(&'static str, Value)> {
        let lists = [
            ("former_api_names", &self.api_names),
            ("accepted_service_account_issuers", &self.issuers),
        ];
        let in_use = lists.into_iter().filter(|(_, list)| !list.is_empty());
        in_use
            .map(|(key, list)| (key, list.clone().into()))
            .collect()
    }
}
