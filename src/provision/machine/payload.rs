//! What every installed machine is given, whichever OS carries it.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use crate::kube::etcd;
use crate::node::settings::downloads::{Download, INSTALLED_PATH, Program, Proof};
use crate::node::settings::{self, DEFAULT_PATH, MAX_SETTINGS_BYTES};
use crate::os::provisioner::{Fetch, Payload};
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
    let settings = yaml::render(&settings)?;
    ensure!(
        settings.len() as u64 <= MAX_SETTINGS_BYTES,
        "its settings are over the limit of {}; give large extra_manifests as {{url, hash}}",
        crate::text::size(MAX_SETTINGS_BYTES)
    );
    let downloads = || {
        cluster
            .node
            .downloads
            .iter()
            .filter(|own| own.is_for(machine.is_controller))
    };
    let installed: Value = downloads()
        .map(|own| (own.program.key(), &*own.cache_path))
        .collect();
    let files = [
        (DEFAULT_PATH, 0o600, settings),
        (INSTALLED_PATH, 0o644, installed.to_string()),
        (
            "/etc/modules-load.d/kubernetes.conf",
            0o644,
            "overlay\nbr_netfilter\n".to_owned(),
        ),
        (
            "/etc/sysctl.d/kubernetes.conf",
            0o644,
            sysctl_settings(cluster),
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
    for download in downloads() {
        payload.fetches.push(fetch(cluster, machine, download));
        payload.units.extend(download.program.destination().1);
    }
    Ok(payload)
}

fn sysctl_settings(cluster: &Cluster) -> String {
    let mut settings = "net.ipv4.ip_forward = 1\n".to_owned();
    // systemd turns the filter on for each new port, which drops the packets of Cilium's pods.
    if cluster
        .node
        .controller
        .iter()
        .any(|own| own.plane.components.cilium)
    {
        settings += "net.ipv4.conf.lxc*.rp_filter = 0\nnet.ipv4.conf.cilium_*.rp_filter = 0\n";
    }
    settings
}

/// Adds what glowplug's installer would have, for a system that installs itself.
pub fn add_agent(payload: &mut Payload<'_>, cluster: &Cluster, machine: &Machine) {
    payload.fetches.push(own_binary(cluster));
    payload.units.extend(units::NODE);
    if let Some(controller) = &cluster.node.controller
        && machine.is_controller
    {
        payload.etcd_environment = Some(etcd::environment(
            &controller.plane,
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

/// So that a change to it alone leaves workers as they are.
fn leave_out_control_plane(settings: &mut Map<String, Value>) {
    let mut keep = |key: &str, is_kept: &dyn Fn(&str) -> bool| {
        if let Some(Value::Object(parts)) = settings.get_mut(key) {
            parts.retain(|name, _| is_kept(name));
            if parts.is_empty() {
                settings.shift_remove(key);
            }
        }
    };
    keep("extra_args", &|name| name == "kubelet");
    keep("downloads", &|name| name != Program::Etcd.key());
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
    // Written out, so that whichever glowplug the node runs gives it the same.
    let baseline = &cluster.node.baseline;
    settings.insert("defaults".into(), baseline.defaults.name().into());
    settings.insert(
        "kubernetes_version".into(),
        baseline.kubernetes_version.as_str().into(),
    );
    if !machine.is_controller {
        leave_out_control_plane(&mut settings);
    }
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
