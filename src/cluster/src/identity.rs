//! Who a machine is, and the names by which it and the API are known.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::kube::names;

/// Only an install or an approval changes a running machine's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Identity {
    pub domain: String,
    pub is_controller: bool,
    /// Those of its network ports.
    pub macs: Vec<String>,
}

/// A rollout changes these.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Names {
    /// Its `node_ip`.
    pub addresses: Vec<IpAddr>,
    /// Where its kubelet reaches the API.
    pub api_url: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub control_plane: Option<ControlPlaneNames>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct ControlPlaneNames {
    /// The names in the API server's certificate that all controllers share.
    pub api: BTreeSet<String>,
    /// The same for etcd's.
    pub etcd: BTreeSet<String>,
    /// The issuer of the tokens that it signs.
    pub issuer: String,
    /// The other issuers that it accepts, each with the last time that one was known to sign.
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
    pub fn api_host(&self) -> Option<String> {
        names::host_and_port(&self.api_url).map(|(host, _)| host)
    }

    /// The names of a node that has gone from these to `new` by itself. A controller then keeps its
    /// former API names, and goes on accepting its former issuer.
    pub fn followed_by(&self, new: &Self, now: i64) -> Self {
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
