//! What a machine may be signed: what `glowplug node` would ask for there, and nothing else.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result, bail};

use super::csr::Csr;
use crate::kube::names;
use crate::node::{self, Identity};
use crate::pki::leaf::Request;
use crate::pki::settings::Purpose;
use crate::provision::cluster_file::{Cluster, Machine};
use crate::text;

/// Every name that the request asks for, in cfssl's `hosts` or by itself.
pub fn asked_names(csr: &Csr, hosts: &[String]) -> BTreeSet<String> {
    let plain = |host: &String| names::host(host).unwrap_or_else(|_| host.clone());
    hosts
        .iter()
        .map(plain)
        .chain(csr.names.iter().cloned())
        .collect()
}

/// `addresses` are those that may be the machine's.
pub fn grant(
    cluster: &Cluster,
    machine: &Machine,
    addresses: &[IpAddr],
    purpose: Purpose,
    csr: &Csr,
    asked: BTreeSet<String>,
) -> Result<Request> {
    let identity = Identity {
        name: machine.member.domain.clone(),
        // One for each family.
        addresses: [true, false]
            .into_iter()
            .filter_map(|is_ipv4| {
                let mut own = addresses.iter().copied();
                own.find(|own| own.is_ipv4() == is_ipv4 && asked.contains(&own.to_string()))
            })
            .collect(),
        provider_id: None,
    };
    let controller = cluster
        .node
        .controller
        .as_ref()
        .filter(|_| machine.is_controller);
    let has_subject = |request: &Request| {
        csr.common_names == [request.common_name.as_str()]
            && csr.organisations == request.organisation.as_slice()
    };
    let needed = node::requests(controller, &identity, purpose)?
        .into_iter()
        .find(has_subject);
    let needed = needed.with_context(|| {
        let subject = format!(
            "CN={}, O={}",
            csr.common_names.join("+"),
            csr.organisations.join("+")
        );
        format!(
            "{} may not have the subject {}",
            machine.member.name,
            text::excerpt(&subject)
        )
    })?;
    if let Some(extra) = asked.difference(&needed.hosts).next() {
        let is_address = extra.parse::<IpAddr>().is_ok();
        let way_out = if is_address {
            "; if that is its address, give it as node_ip in the cluster file"
        } else {
            ""
        };
        bail!(
            "{} may not have the name {}{way_out}",
            machine.member.name,
            text::excerpt(extra)
        );
    }
    Ok(Request {
        hosts: asked,
        ..needed
    })
}
