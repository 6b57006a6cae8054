//! What every installed machine is given, whichever OS carries it.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::kube::etcd;
use crate::node::settings::{self, DEFAULT_PATH};
use crate::os::provisioner::{Fetch, Payload};
use crate::provision::cluster_file::downloads::{Download, Program, Proof};
use crate::provision::cluster_file::{Cluster, Machine};
use crate::systemd::units;
use crate::yaml;

/// glowplug itself, as `mirror` places it.
pub fn own_binary(cluster: &Cluster) -> Fetch<'static> {
    Fetch {
        url: format!("{}/assets/glowplug/glowplug", cluster.endpoint),
        hash: None,
        path: units::BINARY_LINK,
        mode: 0o755,
    }
}

pub fn of<'a>(cluster: &'a Cluster, machine: &Machine) -> Result<Payload<'a>> {
    let settings = node_settings(cluster, machine);
    settings::check_name(&settings).context("its domain")?;
    let files = [
        (DEFAULT_PATH, 0o600, yaml::render(&settings)?),
        (
            "/etc/modules-load.d/kubernetes.conf",
            0o644,
            "overlay\nbr_netfilter\n".to_owned(),
        ),
        (
            "/etc/sysctl.d/kubernetes.conf",
            0o644,
            "net.ipv4.ip_forward = 1\n".to_owned(),
        ),
    ];
    let mut payload = Payload {
        files: files
            .map(|(path, mode, text)| (path.to_owned(), mode, text))
            .into(),
        fetches: Vec::new(),
        units: vec![units::KUBELET],
        etcd_environment: None,
    };
    for download in &cluster.downloads {
        if machine.is_controller || download.program != Program::Etcd {
            payload.fetches.push(fetch(cluster, machine, download));
            payload.units.extend(download.program.destination().1);
        }
    }
    Ok(payload)
}

/// Adds what glowplug's installer would have, for a system that installs itself.
pub fn add_agent(payload: &mut Payload<'_>, cluster: &Cluster, machine: &Machine) {
    payload.fetches.push(own_binary(cluster));
    payload.units.extend(units::NODE);
    if let Some(controller) = &cluster.node.controller
        && machine.is_controller
    {
        payload.etcd_environment = Some(etcd::environment(
            &machine.member,
            &controller.members,
            controller.joins_existing,
        ));
    }
}

fn fetch<'a>(cluster: &Cluster, machine: &Machine, download: &'a Download) -> Fetch<'a> {
    let (path, unpacker) = download.program.destination();
    Fetch {
        url: if machine.provisioning.os.is_cached {
            format!("{}/assets/{}", cluster.endpoint, download.cache_path)
        } else {
            download.url.to_string()
        },
        hash: match &download.proof {
            Proof::Hash(hash) => Some(hash),
            Proof::Published(_) => None,
        },
        path,
        mode: if unpacker.is_some() { 0o644 } else { 0o755 },
    }
}

pub fn node_settings(cluster: &Cluster, machine: &Machine) -> Value {
    let mut settings = cluster.shared_settings.clone();
    settings
        .entry("kubelet_config")
        .and_modify(|typed| *typed = cluster.node.kubelet.overrides.clone().into());
    settings.extend(machine.settings.clone());
    if let Some(served) = &cluster.served {
        settings.insert("server".into(), served.node_section());
    }
    settings.insert("node_name".into(), machine.member.domain.as_str().into());
    settings.insert(
        "cluster_dns".into(),
        json!(cluster.node.kubelet.cluster_dns),
    );
    match &cluster.node.controller {
        Some(controller) if machine.is_controller => {
            settings.insert("role".into(), "controller".into());
            settings.extend(cluster.controller_settings.clone());
            if let Some(folder) = machine.provisioning.os.provisioner.trusted_certs_dir() {
                settings.entry("trusted_certs_dir").or_insert(folder.into());
            }
            settings.insert(
                "controllers".into(),
                controller
                    .members
                    .iter()
                    .map(|member| json!({ "name": member.name, "domain": member.domain }))
                    .collect(),
            );
        }
        Some(controller) => drop(
            settings.entry("master_address").or_insert(
                controller
                    .plane
                    .external_url()
                    .trim_start_matches("https://")
                    .into(),
            ),
        ),
        None => {}
    }
    settings.into()
}
