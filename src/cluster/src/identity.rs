//! A machine's identity, and the names under which the machine and the API are reached.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::kube::{balancer, names};

/// Who a machine is. For a running machine, only an install or an approval changes this.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Identity {
    pub domain: String,
    pub is_controller: bool,
    /// The MAC addresses of the machine's network ports.
    pub macs: Vec<String>,
}

/// A machine's addresses and API names. Unlike its `Identity`, a rollout can change them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Names {
    /// The machine's `node_ip` setting.
    pub addresses: Vec<IpAddr>,
    /// The URL at which the machine's kubelet reaches the API.
    pub api_url: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub control_plane: Option<ControlPlaneNames>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct ControlPlaneNames {
    /// The names in the API server's certificate that all controllers share.
    pub api: BTreeSet<String>,
    /// The names in etcd's certificate that all controllers share.
    pub etcd: BTreeSet<String>,
    /// The issuer of the service-account tokens that this controller signs.
    pub issuer: String,
    /// The other issuers whose tokens this controller accepts. Each value is the last time that the
    /// issuer was known to sign tokens.
    pub accepted_issuers: BTreeMap<String, i64>,
}

impl Identity {
    pub fn role(&self) -> &'static str {
        role_name(self.is_controller)
    }
}

pub fn role_name(is_controller: bool) -> &'static str {
    if is_controller {
        "controller"
    } else {
        "worker"
    }
}

impl Names {
    /// Returns the name that this machine needs in the API's certificate. A machine that uses its
    /// balancer needs none.
    pub fn api_host(&self) -> Option<String> {
        let (host, _) = names::host_and_port(&self.api_url)?;
        (self.api_url != balancer::URL).then_some(host)
    }

    /// Returns the names that a node has after it changes to `new` outside a rollout. A controller
    /// then keeps its former API names, and still accepts its former issuer.
    pub fn after_change_to(&self, new: &Self, now: i64) -> Self {
        let mut next = new.clone();
        if let Some((next, old)) = next.control_plane.as_mut().zip(self.control_plane.as_ref()) {
            next.api.extend(old.api.iter().cloned());
            next.accepted_issuers.extend(old.accepted_issuers.clone());
            next.accepted_issuers.insert(old.issuer.clone(), now);
            next.accepted_issuers.remove(&next.issuer);
        }
        next
    }
}
