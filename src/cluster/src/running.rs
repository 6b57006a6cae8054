//! What a cluster runs now, beside what its file wants. It counts every machine that may still be
//! running, whether that is enrolled, pending, imported, due for a reinstall or gone from the file.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::etcd_copy::{EtcdCopy, EtcdHealth};
use super::identity::{ControlPlaneNames, Identity, Names};
use super::lifecycle::State;
use super::settings::{self, ChangeTakes};
use crate::kube::upgrade::NodeFacts;

/// The kubelet renews every pod's token within a day.
const ISSUER_OVERLAP_SECONDS: i64 = 2 * 86_400;

/// A digest of each setting's value, by its key.
pub type Digests = BTreeMap<String, String>;

pub struct ClusterState {
    /// In the file's order, after those that have left it.
    pub machines: Vec<Machine>,
    /// The cluster had etcd before this state knew its machines.
    pub had_etcd: bool,
    /// Why the server does not have the cluster file as the operator now sees it.
    pub file_problem: Option<String>,
    pub now: i64,
}

pub struct Machine {
    pub id: i64,
    pub name: String,
    pub state: State,
    pub etcd: EtcdCopy,
    /// None unless its node has said.
    pub etcd_health: Option<EtcdHealth>,
    pub heard_at: Option<i64>,
    /// What it runs, if it has a system or has asked to enrol.
    pub runs: Option<Configuration>,
    /// None if it has left the cluster file.
    pub wanted: Option<Configuration>,
    /// Whether a rollout would change it, which may be for its programs alone.
    pub is_behind: bool,
    /// Whether it is a controller that a rollout has yet to finish with.
    pub is_rolling_controller: bool,
}

#[derive(Clone)]
pub struct Configuration {
    pub identity: Identity,
    /// None for a machine whose settings the server has never had.
    pub names: Option<Names>,
    pub facts: NodeFacts,
    /// Empty if they are not known.
    pub settings: Digests,
}

/// What controllers keep beside the names that the file gives them.
#[derive(Default)]
pub struct Overlap {
    /// The hosts at which some node reaches the API.
    pub api_hosts: BTreeSet<String>,
    /// The issuers of tokens that may be in use, each with the last time that one was known to sign.
    pub issuers: BTreeMap<String, i64>,
}

/// The keys whose digests differ, and that take at least `least`.
pub fn differing(one: &Digests, other: &Digests, least: ChangeTakes) -> Vec<String> {
    let keys: BTreeSet<_> = one.keys().chain(other.keys()).collect();
    let differs = |key: &&String| one.get(*key) != other.get(*key) && settings::takes(key) >= least;
    keys.into_iter().filter(differs).cloned().collect()
}

impl Machine {
    /// What it may be running now. A retired machine is the operator's to switch off.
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

    /// Whether it is a controller now, or is to be one.
    pub fn is_controller(&self) -> bool {
        (self.runs.iter().chain(&self.wanted)).any(|side| side.identity.is_controller)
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

    /// What the file wants of its first controller. All controllers agree on the fixed settings.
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

    /// The controllers that have left the file while it still sends nodes to them for the API.
    pub fn departed_api_hosts(&self) -> Vec<String> {
        let wanted = (self.machines.iter()).filter_map(|machine| machine.wanted.as_ref());
        let hosts: BTreeSet<_> = wanted
            .filter_map(|wanted| wanted.names.as_ref()?.api_host())
            .collect();
        let is_listed = |host: &String| {
            let mut wanted = (self.machines.iter()).filter_map(|machine| machine.wanted.as_ref());
            wanted.any(|wanted| wanted.identity.is_controller && wanted.hosts().contains(host))
        };
        let warning = |(machine, runs): (&Machine, &Configuration)| {
            let mut own_hosts = runs.hosts().into_iter();
            let host = own_hosts.find(|host| hosts.contains(host) && !is_listed(host))?;
            Some(format!(
                "nodes reach the API at {host}, which is {}, and the cluster file no longer has that controller; \
                 change api_servers or master_address, and roll that out before you switch it off",
                machine.name
            ))
        };
        self.running_controllers().filter_map(warning).collect()
    }
}

impl Configuration {
    /// Its domain and its fixed addresses.
    pub fn hosts(&self) -> Vec<String> {
        let addresses = self.names.iter().flat_map(|names| &names.addresses);
        (addresses.map(ToString::to_string))
            .chain([self.identity.domain.clone()])
            .collect()
    }

    pub fn control_plane(&self) -> Option<&ControlPlaneNames> {
        self.names.as_ref()?.control_plane.as_ref()
    }
}

/// What one controller keeps beside the names that the file gives it.
pub struct FormerNames {
    pub api_names: Vec<String>,
    pub issuers: Vec<String>,
}

impl Overlap {
    /// Adds it to a controller's names, and returns what that adds.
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
    /// As the node's settings have it. A served node takes an absent key as an empty list.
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
