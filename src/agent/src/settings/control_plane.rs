//! The settings that describe the control plane.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;

use glowplug_base::text;
use glowplug_base::yaml::{Field, Fields};
use glowplug_cluster::kube::control_plane::{
    API_PORT, Components, ControlPlane, Encryption, Overlap,
};
use glowplug_cluster::kube::defaults::Baseline;
use glowplug_cluster::kube::etcd::Member;
use glowplug_cluster::kube::flags::ExtraArgs;
use glowplug_cluster::kube::kubelet::Kubelet;
use glowplug_cluster::kube::manifests::flannel;
use glowplug_cluster::kube::names;
use glowplug_cluster::settings::choices;

use super::api_access::ApiAccess;
use super::{audit, extras, network};

/// The settings that every node has and that the control plane also depends on.
pub struct Common<'a> {
    pub api: &'a ApiAccess,
    pub service_cidrs: &'a [IpNet],
    pub kubelet: &'a Kubelet,
    pub has_cloud: bool,
    pub baseline: &'a Baseline,
    pub extra_args: &'a ExtraArgs,
}

pub fn hosts(fields: &mut Fields<'_>, key: &'static str) -> Vec<String> {
    let items = fields.one_or_more(key);
    items
        .iter()
        .filter_map(|item| item.parse(names::host))
        .collect()
}

/// Returns the host names and the port that clients outside the cluster use to reach the API.
fn external_api(fields: &mut Fields<'_>, server: Option<&str>) -> (Vec<String>, u16) {
    let mut api_servers = hosts(fields, "api_servers");
    // The API server's certificate must also include the name that kubelets connect to.
    let (host, port) = server.and_then(names::host_and_port).unzip();
    let default_port = port
        .filter(|_| {
            api_servers
                .first()
                .is_none_or(|first| Some(first) == host.as_ref())
        })
        .unwrap_or(API_PORT);
    api_servers.extend(host.filter(|host| !api_servers.contains(host)));
    let port = fields.parse("external_apiserver_port", |input| {
        let port = input.parse().ok().filter(|&port| port > 0);
        port.context("expected a port from 1 to 65535")
    });
    (api_servers, port.unwrap_or(default_port))
}

pub fn read(
    fields: &mut Fields<'_>,
    members: &[Member],
    etcd_servers: Vec<String>,
    common: &Common<'_>,
) -> Option<ControlPlane> {
    let master_address = common.api.master_address.as_deref();
    let (api_servers, external_port) = external_api(fields, master_address);
    let virtual_addresses = network::addresses(fields, "api_vip");
    let domains = Vec::from_iter(members.iter().map(|member| member.domain.clone()));
    let external_host = api_servers.first().or(domains.first()).cloned();
    let has_balancers =
        !common.api.backends.is_empty() || (master_address.is_none() && !members.is_empty());
    let pods = fields.get("pod_cidr");
    let aggregation = fields.get("enable_aggregation");
    let components = components(fields);
    let mut plane = ControlPlane {
        flannel_interfaces: flannel_interfaces(fields, components),
        baseline: common.baseline.clone(),
        api_servers,
        virtual_addresses,
        has_balancers,
        external_host: external_host.unwrap_or_default(),
        external_port,
        uses_local_etcd: has_balancers && etcd_servers.is_empty() && members.len() > 1,
        etcd_servers: if etcd_servers.is_empty() {
            domains
        } else {
            etcd_servers
        },
        service_cidrs: common.service_cidrs.to_vec(),
        dns_addresses: dns_addresses(fields, common),
        cluster_domain: common.kubelet.cluster_domain.clone(),
        forwards_dns: (fields
            .get("dns_forwarding")
            .and_then(|field| field.boolean()))
        .unwrap_or(true),
        has_cloud: common.has_cloud,
        aggregation: aggregation.and_then(|field| field.boolean()),
        components,
        trusted_certs_dir: fields.parse("trusted_certs_dir", extras::folder),
        images: images(fields.get("container_images"), common.baseline),
        extra_args: common.extra_args.clone(),
        extra_volumes: extras::volumes(fields),
        encryption: fields.parse("encrypt_secrets", encryption).unwrap_or(
            match common.baseline.defaults.encrypts_secrets() {
                true => Encryption::On,
                false => Encryption::Off,
            },
        ),
        audit_policy: (fields.get("audit_policy"))
            .map(|field| audit::policy(&field, &common.baseline.kubernetes_version)),
        token_issuer: fields.parse("service_account_issuer", names::token_issuer),
        signs_for_kubelets: fields.switch("kubelet_bootstrap"),
        former_api_names: overlap(fields, "former_api_names", names::host),
        accepted_issuers: overlap(
            fields,
            "accepted_service_account_issuers",
            names::token_issuer,
        ),
        pod_cidrs: network::pod_cidrs(
            fields,
            pods,
            common.service_cidrs,
            components.flannel,
            common.extra_args,
        )?,
    };
    if plane.api_servers.is_empty() {
        plane.external_port = plane.api_port();
    }
    if let Some(field) = fields.get("api_vip") {
        field.check(check_virtual_addresses(&plane, members));
    }
    (!plane.external_host.is_empty()).then_some(plane)
}

fn check_virtual_addresses(plane: &ControlPlane, members: &[Member]) -> Result<()> {
    for address in &plane.virtual_addresses {
        ensure!(
            !members.is_empty(),
            "only a controller can hold {address}, and this file lists none; remove this key"
        );
        ensure!(
            !address.is_loopback() && *address != IpAddr::from([255; 4]),
            "{address} cannot move between machines; choose a free address in the controllers' subnet"
        );
        ensure!(
            address.is_ipv4() || !flannel::may_take_virtual_ipv6_address(plane),
            "this flannel could take {address} for a controller's own address; set defaults: 2 or later, or a newer flannel in container_images"
        );
        for (key, ranges) in [
            ("pod_cidr", &plane.pod_cidrs),
            ("service_cidr", &plane.service_cidrs),
        ] {
            if let Some(range) = ranges.iter().find(|range| range.contains(address)) {
                bail!(
                    "{key} {range} contains {address}; choose a free address in the controllers' subnet"
                );
            }
        }
    }
    Ok(())
}

/// Reads a list of former values that must stay valid. If the key is absent, the controller uses
/// the values that it remembers. An empty list drops those values.
fn overlap(
    fields: &mut Fields<'_>,
    key: &'static str,
    parse: fn(&str) -> Result<String>,
) -> Overlap {
    if fields.get(key).is_none() {
        return Overlap::Remembered(Default::default());
    }
    let items = fields.one_or_more(key);
    Overlap::Listed(items.iter().filter_map(|item| item.parse(parse)).collect())
}

fn encryption(input: &str) -> Result<Encryption> {
    match text::boolean(input) {
        Some(true) => Ok(Encryption::On),
        Some(false) => Ok(Encryption::Off),
        None if input.eq_ignore_ascii_case("read") => Ok(Encryption::Read),
        None => bail!("expected true, false or read"),
    }
}

fn components(fields: &mut Fields<'_>) -> Components {
    let networking = fields.choice("networking", choices("networking"));
    let networking = networking.unwrap_or("flannel");
    let is_enabled = |field: Option<Field<'_>>| {
        let switch = match field {
            Some(field) if field.is_map() => field.fields(|fields| fields.get("enable")),
            other => other,
        };
        switch.and_then(|field| field.boolean()).unwrap_or(true)
    };
    let switches = fields.get("components").map(|field| {
        field.fields(|fields| {
            ["enable", "coredns", "kube_proxy", "flannel", "cilium"]
                .map(|key| is_enabled(fields.get(key)))
        })
    });
    let [are_components_enabled, coredns, kube_proxy, flannel, cilium] =
        switches.unwrap_or([true; 5]);
    Components {
        coredns: are_components_enabled && coredns,
        kube_proxy: are_components_enabled && kube_proxy && networking != "cilium",
        flannel: are_components_enabled && flannel && networking == "flannel",
        cilium: are_components_enabled && cilium && networking == "cilium",
    }
}

fn flannel_interfaces(fields: &mut Fields<'_>, components: Components) -> Vec<String> {
    let items = fields.one_or_more("flannel_interface");
    let interface_name = |input: &str| {
        ensure!(
            components.flannel,
            "glowplug does not run flannel in this cluster; remove this key"
        );
        ensure!(
            input.parse::<IpAddr>().is_err(),
            "an address belongs to one node only; give an interface's name, or set each node's node_ip"
        );
        let is_allowed =
            |character: char| character.is_ascii_alphanumeric() || "._-".contains(character);
        ensure!(
            (1..=15).contains(&input.len()) && input.chars().all(is_allowed),
            "expected an interface's name of up to 15 characters, such as eth1 or bond0.20"
        );
        Ok(input.to_owned())
    };
    items
        .iter()
        .filter_map(|item| item.parse(interface_name))
        .collect()
}

/// Returns the addresses of the DNS Service. A `cluster_dns` address outside the Service range is
/// skipped, because it belongs to something else, such as a DNS cache on each node.
fn dns_addresses(fields: &mut Fields<'_>, common: &Common<'_>) -> Vec<IpAddr> {
    let mut addresses = Vec::new();
    for &cidr in common.service_cidrs {
        let mut cluster_dns = common.kubelet.cluster_dns.iter().copied();
        let configured = cluster_dns.find(|address| cidr.contains(address));
        let is_reserved = [0, 1]
            .iter()
            .any(|&index| configured == Some(names::host_in(cidr, index)));
        if let Some(field) = fields.get("cluster_dns").filter(|_| is_reserved) {
            field.reject(format_args!(
                "the first two addresses of {cidr} are reserved for the network and the API's Service; choose another"
            ));
        }
        addresses.extend(configured.or(addresses.is_empty().then(|| names::host_in(cidr, 10))));
    }
    addresses
}

fn images(field: Option<Field<'_>>, baseline: &Baseline) -> BTreeMap<&'static str, String> {
    let mut images = baseline.images();
    let reference = |input: &str| {
        ensure!(
            input
                .chars()
                .all(|character| character.is_ascii_alphanumeric() || "._-/:@".contains(character)),
            "{:?} is not a valid image name",
            text::excerpt(input)
        );
        Ok(input.to_owned())
    };
    let hyperkube = |_: &str| -> Result<()> {
        bail!(
            "there is no hyperkube after Kubernetes 1.18; set kubernetes_version, or \
             kube_apiserver, kube_controller_manager, kube_scheduler and kube_proxy"
        )
    };
    if let Some(field) = field {
        field.fields(|fields| {
            for (key, image) in &mut images {
                *image = fields.parse(key, reference).unwrap_or(image.clone());
            }
            fields.parse("hyperkube", hyperkube);
        });
    }
    images
}
